"""Arrange the ranks in a grid of data, pipeline and model parallelism, with model-parallel ranks next to each other."""

from __future__ import annotations

import logging
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fs_compat.nn.model_parallel.utils import ensure_divisibility as ensure_divisibility

# Projects assign these from outside, so they are read afresh on every call.
_MODEL_PARALLEL_GROUP: dist.ProcessGroup | None = None
_DATA_PARALLEL_GROUP: dist.ProcessGroup | None = None
_PIPELINE_PARALLEL_GROUP: dist.ProcessGroup | None = None
_PIPELINE_PARALLEL_RANKS: list[int] | None = None
_INITIALIZED_ALONE = False


def _is_alone() -> bool:
    """With no process group there is one rank, which holds every weight."""
    return not (dist.is_available() and dist.is_initialized())


def initialize_model_parallel(
    model_parallel_size_: int,
    pipeline_length: int = 1,
    *,
    model_parallel_backend: str | None = None,
    pipeline_backend: str | None = None,
    ddp_backend: str | None = None,
    timeout: timedelta | None = None,
) -> None:
    """Create the groups; call it on every rank.

    A size above the number of ranks means all of them.
    """
    global _MODEL_PARALLEL_GROUP, _DATA_PARALLEL_GROUP, _INITIALIZED_ALONE
    global _PIPELINE_PARALLEL_GROUP, _PIPELINE_PARALLEL_RANKS
    if _is_alone():
        if model_parallel_size_ != 1 or pipeline_length != 1:
            raise AssertionError("Several ranks need init_process_group first")
        _INITIALIZED_ALONE = True
        return
    if any(group is not None for group in _groups()):
        raise AssertionError("Model parallelism is already initialized.")
    ranks = dist.get_world_size()
    width = int(min(model_parallel_size_, ranks))
    ensure_divisibility(ranks, width)
    ensure_divisibility(ranks, width * pipeline_length)
    grid = torch.arange(ranks, device="cpu").view(-1, pipeline_length, width)
    message = "Ranks: %d data x %d pipeline x %d model parallel"
    logging.getLogger(__name__).info(message, *grid.shape)

    def group_along(axis: int, backend: str | None) -> tuple[Any, list[int]]:
        options: dict[str, Any] = {"backend": backend}
        if timeout is not None:  # An old torch takes no None for it.
            options["timeout"] = timeout
        lines = grid.movedim(axis, -1).flatten(0, 1).tolist()
        # Every rank takes part in creating every group.
        made = [(dist.new_group(at, **options), at) for at in lines]
        return next(each for each in made if dist.get_rank() in each[1])

    _DATA_PARALLEL_GROUP, _ = group_along(0, ddp_backend)
    _MODEL_PARALLEL_GROUP, _ = group_along(2, model_parallel_backend)
    _PIPELINE_PARALLEL_GROUP, members = group_along(1, pipeline_backend)
    _PIPELINE_PARALLEL_RANKS = members


def _groups() -> list[dist.ProcessGroup | None]:
    return [
        _DATA_PARALLEL_GROUP,
        _PIPELINE_PARALLEL_GROUP,
        _MODEL_PARALLEL_GROUP,
    ]


def model_parallel_is_initialized() -> bool:
    if _INITIALIZED_ALONE and _is_alone():
        return True
    return all(group is not None for group in _groups())


def destroy_model_parallel() -> None:
    """Forget the groups. They stay usable by whoever holds them."""
    global _MODEL_PARALLEL_GROUP, _DATA_PARALLEL_GROUP, _INITIALIZED_ALONE
    global _PIPELINE_PARALLEL_GROUP, _PIPELINE_PARALLEL_RANKS
    _MODEL_PARALLEL_GROUP = _DATA_PARALLEL_GROUP = None
    _PIPELINE_PARALLEL_GROUP = _PIPELINE_PARALLEL_RANKS = None
    _INITIALIZED_ALONE = False


def _not_initialized(kind: str) -> AssertionError:
    cure = "Call init_process_group, and then initialize_model_parallel."
    return AssertionError(f"The {kind} group is not initialized. {cure}")


def get_model_parallel_group() -> dist.ProcessGroup:
    if _MODEL_PARALLEL_GROUP is None:
        raise _not_initialized("model parallel")
    return _MODEL_PARALLEL_GROUP


def get_data_parallel_group() -> dist.ProcessGroup:
    if _DATA_PARALLEL_GROUP is None:
        raise _not_initialized("data parallel")
    return _DATA_PARALLEL_GROUP


def get_pipeline_parallel_group() -> dist.ProcessGroup:
    if _PIPELINE_PARALLEL_GROUP is None:
        raise _not_initialized("pipeline parallel")
    return _PIPELINE_PARALLEL_GROUP


def get_pipeline_parallel_ranks() -> list[int]:
    if _PIPELINE_PARALLEL_RANKS is not None:
        return _PIPELINE_PARALLEL_RANKS
    if _is_alone():
        return [0]
    raise _not_initialized("pipeline parallel")


def get_model_parallel_world_size() -> int:
    if _MODEL_PARALLEL_GROUP is None and _is_alone():
        return 1
    return get_model_parallel_group().size()


def get_model_parallel_rank() -> int:
    if _MODEL_PARALLEL_GROUP is None and _is_alone():
        return 0
    return get_model_parallel_group().rank()


def get_model_parallel_src_rank() -> int:
    """The global rank of the first member of this rank's group."""
    rank = 0 if _is_alone() else dist.get_rank()
    return rank - rank % get_model_parallel_world_size()


def get_data_parallel_world_size() -> int:
    if _DATA_PARALLEL_GROUP is None and _is_alone():
        return 1
    return get_data_parallel_group().size()


def get_data_parallel_rank() -> int:
    if _DATA_PARALLEL_GROUP is None and _is_alone():
        return 0
    return get_data_parallel_group().rank()
