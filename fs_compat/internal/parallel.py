"""Helpers for process groups and shards."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def chunk_and_pad(tensor: torch.Tensor, num_chunks: int) -> list[torch.Tensor]:
    """Cut the flattened tensor into `num_chunks` equal pieces. Whole pieces are views; zeros fill the others."""
    flat = tensor.flatten()
    size = math.ceil(flat.numel() / num_chunks)
    pieces = (flat[index * size : (index + 1) * size] for index in range(num_chunks))
    return [piece if len(piece) == size else torch.cat([piece, flat.new_zeros(size - len(piece))]) for piece in pieces]


def validate_process_group(device: torch.device, process_group: Any) -> None:
    """Check that the group can communicate on a GPU. The CPU and stand-in groups pass unchecked."""
    if not isinstance(process_group, dist.ProcessGroup) or torch.device(device).type != "cuda":
        return
    answers = torch.ones(1, device=device)
    dist.all_reduce(answers, group=process_group)
    if answers.item() != process_group.size():
        raise AssertionError(
            f"{answers.item():.0f} of {process_group.size()} ranks answered. Call torch.cuda.set_device on each rank."
        )


def enable_pytorch_sync_bn(module: torch.nn.Module) -> None:
    """Do nothing, as fairscale's does on today's torch, whose SyncBatchNorm works outside DDP."""


class ProcessGroupName(str, enum.Enum):
    default = "default"
    reduce_scatter = "reduce_scatter"


# The key starts with the world group, so that groups from before a `destroy_process_group` are not reused.
_groups: dict[tuple[object, str, frozenset[int]], dist.ProcessGroup] = {}


def get_process_group_cached(
    name: ProcessGroupName = ProcessGroupName.default, ranks: Sequence[int] | None = None
) -> dist.ProcessGroup:
    """Return one group for each name and set of ranks. Every rank must make the first call for it."""
    if not dist.is_initialized():
        raise RuntimeError("There is no process group yet. Call torch.distributed.init_process_group first.")
    members = frozenset(range(dist.get_world_size()) if ranks is None else ranks)
    key = (dist.group.WORLD, name, members)
    if key not in _groups:
        _groups[key] = dist.new_group(sorted(members))
    return _groups[key]
