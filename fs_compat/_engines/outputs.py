"""Find the tensors at which a unit's backward starts."""

import torch

from fs_compat._containers import reachable_tensors
from fs_compat._torch.autograd import hook_point


def backward_starts(result: object, numbers: range) -> tuple[torch.Tensor, ...]:
    """The tensors computed by the nodes with these `numbers`, in containers or in the attributes of any object."""
    points: dict[int, torch.Tensor] = {}  # Several outputs may be views of one tensor.
    for tensor in reachable_tensors(result):
        point = hook_point(tensor, numbers)
        if point is not None:
            points[id(point)] = point
    return tuple(points.values())
