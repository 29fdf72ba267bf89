"""Find the tensors at which a unit's backward starts."""

import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fs_compat._torch.autograd import hook_point

_OPAQUE = (type(None), int, float, str, bytes, type, types.ModuleType, types.FunctionType, nn.Module)


def backward_starts(result: Any, numbers: range) -> tuple[torch.Tensor, ...]:
    """The tensors computed by the nodes with these `numbers`, in containers or in the attributes of any object."""
    if isinstance(result, torch.Tensor):
        point = hook_point(result, numbers)
        return () if point is None else (point,)
    points: dict[int, torch.Tensor] = {}
    seen: dict[int, Any] = {}
    waiting = [result]
    while waiting:
        value = waiting.pop()
        if isinstance(value, torch.Tensor):
            if (point := hook_point(value, numbers)) is not None:
                points[id(point)] = point
        elif not isinstance(value, _OPAQUE) and id(value) not in seen:
            seen[id(value)] = value
            waiting += _parts(value)
    return tuple(points.values())


def _parts(value: Any) -> list[Any]:
    parts = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, Mapping):
        return [*parts, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return [*parts, *value]
    for owner in type(value).__mro__:
        if "__slots__" in vars(owner):
            slots = [name for name, member in vars(owner).items() if isinstance(member, types.MemberDescriptorType)]
            parts += [getattr(value, name, None) for name in slots]
    return parts
