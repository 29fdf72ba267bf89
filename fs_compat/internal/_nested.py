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


def take_tensors(value: Any) -> tuple[list[torch.Tensor], Any]:
    """Return each tensor in `value` once, and a copy of its containers that refers to none of them."""
    found: dict[int, tuple[_Slot, torch.Tensor]] = {}

    def take(tensor: torch.Tensor) -> _Slot:
        return found.setdefault(id(tensor), (_Slot(len(found)), tensor))[0]

    outline = _replace(value, torch.Tensor, take, ())
    return [tensor for _, tensor in found.values()], outline


def put_tensors(tensors: Sequence[torch.Tensor], outline: Any) -> Any:
    """Undo `take_tensors`."""
    return _replace(outline, _Slot, tensors.__getitem__, ())


def _replace(value: Any, kind: type, change: Callable[[Any], Any], parents: tuple[int, ...]) -> Any:
    cls = type(value)
    if cls in _ATOMS:
        return value
    if isinstance(value, kind):
        return change(value)
    if id(value) in parents:
        return value
    parents = (*parents, id(value))
    if cls is tuple or cls is list:
        return cls([_replace(item, kind, change, parents) for item in value])
    if cls is dict:
        return {key: _replace(item, kind, change, parents) for key, item in value.items()}

    # Other containers are copied only if they hold a tensor, since a copy may not be what their owner expects.
    changed = False

    def change_and_note(leaf: Any) -> Any:
        nonlocal changed
        changed = True
        return change(leaf)

    parts = {key: _replace(part, kind, change_and_note, parents) for key, part in _parts_of(value, kind).items()}
    return _with_parts(value, parts) if changed else value


def _parts_of(value: Any, kind: type) -> dict[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict | collections.UserDict):
        return dict(value)
    if callable(value) or isinstance(value, types.ModuleType):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    attributes = getattr(value, "__dict__", {})
    is_record = isinstance(value, types.SimpleNamespace) or any(isinstance(item, kind) for item in attributes.values())
    return attributes if is_record else {}


def _with_parts(value: Any, parts: dict[Any, Any]) -> Any:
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
