"""Helpers for parameters, their gradients and their ranks."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from fs_compat._containers import map_leaves


@dataclasses.dataclass
class Workhandle:
    """A collective that is under way, and what to call when it has ended."""

    handle: Any
    callback: Callable[..., Any] | None = None


def get_global_rank(group: Any, rank: int) -> int:
    """Translate a rank within `group` to a rank of the whole job."""
    return rank if group is dist.group.WORLD else dist.get_global_rank(group, rank)


def recursive_copy_to_device(value: Any, non_blocking: bool, device: torch.device) -> Any:
    """Rebuild nested lists, tuples and mappings with their tensors on `device`."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        for base in (list, tuple):
            if isinstance(leaf, base):  # As in fairscale, a subclass such as a named tuple comes back plain.
                return map_leaves(move, base(leaf))
        return leaf

    return map_leaves(move, value)


def calc_grad_norm(parameters: torch.Tensor | Iterable[torch.Tensor], p: float) -> torch.Tensor:
    """Return the norm of all the gradients as one vector, summed in fp32 and in fairscale's order."""
    listed = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    gradients = [parameter.grad.detach() for parameter in listed if parameter.grad is not None]
    if not gradients:
        return torch.tensor(0.0)
    if float(p) == math.inf:
        return torch.stack([gradient.abs().max() for gradient in gradients]).max()
    norms = [
        torch.linalg.vector_norm(gradient, float(p), dtype=torch.promote_types(gradient.dtype, torch.float32))
        for gradient in gradients
    ]
    total: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms), float(p))
    return total.to(gradients[0].dtype)
