"""Take the tensors out of arguments or results, and put others back.

torch's checkpoint and its offload hooks see only the tensors that are passed by position.
"""

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

_ATOMS = frozenset([type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device])


class _Slot(int):
    """Stands for the tensor at this position."""


def take_tensors(value: Any, open_objects: bool = True) -> tuple[list[torch.Tensor], Any]:
    """Return each tensor in `value` once, and a copy of its containers that refers to none of them.

    With `open_objects`, any object with a tensor for an attribute counts as a container.
    """
    found: dict[int, tuple[_Slot, torch.Tensor]] = {}

    def take(tensor: torch.Tensor) -> _Slot:
        return found.setdefault(id(tensor), (_Slot(len(found)), tensor))[0]

    outline = _Replacement(torch.Tensor, take, open_objects).apply(value)
    return [tensor for _, tensor in found.values()], outline


def put_tensors(tensors: Sequence[torch.Tensor], outline: Any) -> Any:
    """Undo `take_tensors`."""
    return _Replacement(_Slot, tensors.__getitem__, open_objects=True).apply(outline)


def has_changed(value: Any, tensors: Sequence[torch.Tensor], outline: Any) -> bool:
    """Whether `value` now differs from what `put_tensors` would give, for what `take_tensors` made of it earlier."""
    if isinstance(outline, _Slot):
        return value is not tensors[outline]
    if value is outline:
        return False
    now, then = _parts_of(value), _parts_of(outline)
    if not then:
        return bool(now) or not isinstance(outline, tuple | list | dict)
    return now.keys() != then.keys() or any(has_changed(now[key], tensors, then[key]) for key in then)


class _Replacement:
    def __init__(self, kind: type, change: Callable[[Any], Any], open_objects: bool) -> None:
        self._kind, self._change = kind, change
        self._opened_by = kind if open_objects else None
        self._changes = 0

    def apply(self, value: Any, parents: tuple[int, ...] = ()) -> Any:
        cls = type(value)
        if cls in _ATOMS or id(value) in parents:
            return value
        if isinstance(value, self._kind):
            self._changes += 1
            return self._change(value)
        parents = (*parents, id(value))
        if cls is tuple or cls is list:
            return cls([self.apply(item, parents) for item in value])
        if cls is dict:
            return {key: self.apply(item, parents) for key, item in value.items()}

        # Other containers are copied only if they hold a tensor, since a copy may not be what their owner expects.
        changes = self._changes
        parts = {key: self.apply(part, parents) for key, part in _parts_of(value, self._opened_by).items()}
        if self._changes == changes:
            return value
        try:
            return with_parts(value, parts)
        except Exception:  # It refuses to be copied or changed, so it stays whole, as every container did in fairscale.
            return value


def _parts_of(value: Any, opened_by: type | None = None) -> dict[Any, Any]:
    """A container's parts. Another object has parts only if one of its attributes is of the type `opened_by`."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict | collections.UserDict):
        return dict(value)
    if callable(value) or isinstance(value, types.ModuleType):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    attributes = getattr(value, "__dict__", {})
    return attributes if opened_by and any(isinstance(item, opened_by) for item in attributes.values()) else {}


def with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    """A copy of the container, with these values at its indices, keys or attributes."""
    if isinstance(value, tuple):
        # A named tuple's constructor may check its fields, as PackedSequence's does.
        return tuple.__new__(type(value), parts.values()) if hasattr(value, "_fields") else type(value)(parts.values())
    twin = copy.copy(value)
    for key, part in parts.items():
        if isinstance(twin, list | dict | collections.UserDict):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)  # The dataclass may be frozen.
    return twin
