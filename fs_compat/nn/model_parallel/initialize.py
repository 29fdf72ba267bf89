"""Arrange the ranks in a grid of data, pipeline and model parallelism, with model-parallel ranks next to each other."""

import logging
from typing import TypeVar

import torch
import torch.distributed as dist

from fs_compat.nn.model_parallel.utils import ensure_divisibility as ensure_divisibility

# Other projects assign these from outside, so they keep fairscale's names and are read afresh on every call.
_MODEL_PARALLEL_GROUP: dist.ProcessGroup | None = None
_DATA_PARALLEL_GROUP: dist.ProcessGroup | None = None
_PIPELINE_PARALLEL_GROUP: dist.ProcessGroup | None = None
_PIPELINE_PARALLEL_RANKS: list[int] | None = None

_Value = TypeVar("_Value")


def initialize_model_parallel(
    model_parallel_size_: int,
    pipeline_length: int = 1,
    *,
    model_parallel_backend: str | None = None,
    pipeline_backend: str | None = None,
    ddp_backend: str | None = None,
) -> None:
    """Create the groups; call it on every rank. As in fairscale, a size above the number of ranks means all of them."""
    global _MODEL_PARALLEL_GROUP, _DATA_PARALLEL_GROUP, _PIPELINE_PARALLEL_GROUP, _PIPELINE_PARALLEL_RANKS
    if not dist.is_initialized():
        raise AssertionError("Call torch.distributed.init_process_group before initialize_model_parallel.")
    if any(group is not None for group in (_MODEL_PARALLEL_GROUP, _DATA_PARALLEL_GROUP, _PIPELINE_PARALLEL_GROUP)):
        raise AssertionError("Model parallelism is already initialized. Call destroy_model_parallel first.")
    ranks = dist.get_world_size()
    width = int(min(model_parallel_size_, ranks))
    ensure_divisibility(ranks, width)
    ensure_divisibility(ranks, width * pipeline_length)
    grid = torch.arange(ranks, device="cpu").view(-1, pipeline_length, width)
    logging.getLogger(__name__).info("Ranks: %d data x %d pipeline x %d model parallel", *grid.shape)

    def group_along(axis: int, backend: str | None) -> dist.ProcessGroup:
        lines = grid.movedim(axis, -1).flatten(0, 1).tolist()
        mine: dist.ProcessGroup = dist.new_subgroups_by_enumeration(lines, backend=backend)[0]
        return mine

    _DATA_PARALLEL_GROUP = group_along(0, ddp_backend)
    _MODEL_PARALLEL_GROUP = group_along(2, model_parallel_backend)
    _PIPELINE_PARALLEL_GROUP = group_along(1, pipeline_backend)
    _PIPELINE_PARALLEL_RANKS = dist.get_process_group_ranks(_PIPELINE_PARALLEL_GROUP)


def model_parallel_is_initialized() -> bool:
    return all(group is not None for group in (_MODEL_PARALLEL_GROUP, _DATA_PARALLEL_GROUP, _PIPELINE_PARALLEL_GROUP))


def destroy_model_parallel() -> None:
    """Forget the groups. They stay usable by whoever holds them."""
    global _MODEL_PARALLEL_GROUP, _DATA_PARALLEL_GROUP, _PIPELINE_PARALLEL_GROUP, _PIPELINE_PARALLEL_RANKS
    _MODEL_PARALLEL_GROUP = _DATA_PARALLEL_GROUP = _PIPELINE_PARALLEL_GROUP = _PIPELINE_PARALLEL_RANKS = None


def _required(value: _Value | None, kind: str) -> _Value:
    if value is None:
        raise AssertionError(f"The {kind} parallel group is not initialized. Call initialize_model_parallel first.")
    return value


def get_model_parallel_group() -> dist.ProcessGroup:
    return _required(_MODEL_PARALLEL_GROUP, "model")


def get_data_parallel_group() -> dist.ProcessGroup:
    return _required(_DATA_PARALLEL_GROUP, "data")


def get_pipeline_parallel_group() -> dist.ProcessGroup:
    return _required(_PIPELINE_PARALLEL_GROUP, "pipeline")


def get_pipeline_parallel_ranks() -> list[int]:
    return _required(_PIPELINE_PARALLEL_RANKS, "pipeline")


def get_model_parallel_world_size() -> int:
    return get_model_parallel_group().size()


def get_model_parallel_rank() -> int:
    return get_model_parallel_group().rank()


def get_model_parallel_src_rank() -> int:
    """The global rank of the first member of this rank's model-parallel group."""
    return dist.get_rank() - dist.get_rank() % get_model_parallel_world_size()


def get_data_parallel_world_size() -> int:
    return get_data_parallel_group().size()


def get_data_parallel_rank() -> int:
    return get_data_parallel_group().rank()
