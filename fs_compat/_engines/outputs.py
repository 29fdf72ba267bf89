"""Find the tensors at which a unit's backward starts."""

from typing import Any

import torch

from fs_compat._containers import reachable_tensors
from fs_compat._torch.autograd import hook_point


def backward_starts(result: Any, numbers: range) -> tuple[torch.Tensor, ...]:
    """The tensors computed by the nodes with these `numbers`, in containers or in the attributes of any object."""
    if isinstance(result, torch.Tensor):
        point = hook_point(result, numbers)
        return () if point is None else (point,)
    points: dict[int, torch.Tensor] = {}
    for tensor in reachable_tensors(result):
        if (point := hook_point(tensor, numbers)) is not None:
            points[id(point)] = point
    return tuple(points.values())
