"""What counts as a container of tensors, how to look into one, and how to rebuild it.

| To                                                | Use                              |
|---------------------------------------------------|----------------------------------|
| read or replace one level                         | `children`, `with_children`      |
| copy plain data with other leaves                 | `map_leaves`                     |
| take a call's tensors out, and put others back    | `take_tensors`, `put_tensors`    |
| find tensors in any object, with nothing rebuilt  | `reachable_tensors`              |
"""

import collections
import copy
import dataclasses
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

_ATOMS = frozenset([type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device])
_NEVER_SEARCHED = (type(None), int, float, str, bytes, type, types.ModuleType, types.FunctionType, nn.Module)
# Tuples, because the compiler of torch 2.9 cannot trace `isinstance` with a union.
_SEQUENCES = (list, tuple)
_DICTS = (dict, collections.UserDict)


def is_plain_container(value: object) -> bool:
    """Any mapping, or just a list or tuple. Their subclasses, such as `torch.Size`, are values in their own right."""
    return isinstance(value, Mapping) or type(value) in _SEQUENCES


def children(value: Any) -> dict[Any, Any]:
    """A plain container's items, by key or index. Anything else has none."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if type(value) in _SEQUENCES:
        return dict(enumerate(value))
    return {}


def last_values(value: object, count: int) -> Iterable[Any]:
    """The end of a list, tuple or dict, at a cost that does not grow with it. Anything else stands for itself."""
    if isinstance(value, _SEQUENCES):
        return value[-count:]
    if isinstance(value, dict):
        return itertools.islice(reversed(dict.values(value)), count)
    return (value,)


def with_children(container: Any, new_children: Mapping[Any, Any]) -> Any:
    """A copy of the container, of the same class, with these values at its indices, keys or attributes."""
    if isinstance(container, tuple):
        if hasattr(container, "_fields"):
            # A named tuple's constructor may check its fields, as PackedSequence's does.
            return tuple.__new__(type(container), new_children.values())
        return type(container)(new_children.values())
    result = copy.copy(container)
    for key, child in new_children.items():
        if isinstance(result, (list, *_DICTS)):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # The dataclass may be frozen.
    return result


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside nested plain containers."""
    if not is_plain_container(value):
        yield value
        return
    for child in children(value).values():
        yield from leaves(child)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested plain containers, with every leaf changed. Mappings become dicts."""
    if not is_plain_container(value):
        return change(value)
    changed = {key: map_leaves(change, child) for key, child in children(value).items()}
    if isinstance(value, Mapping):
        return changed
    return type(value)(changed.values())


def reachable_tensors(root: object) -> Iterator[torch.Tensor]:
    """The tensors in containers and in the attributes of any object but a module. One may come twice."""
    seen: dict[int, object] = {}  # It holds the objects, so that no id is used again.
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if isinstance(value, torch.Tensor):
            yield value
        elif not isinstance(value, _NEVER_SEARCHED) and id(value) not in seen:
            seen[id(value)] = value
            waiting += _referents(value)


def _referents(value: object) -> list[object]:
    found = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, Mapping):
        return [*found, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return [*found, *value]
    for cls in type(value).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for name, member in vars(cls).items():
            if isinstance(member, types.MemberDescriptorType):
                found.append(getattr(value, name, None))
    return found


class _Placeholder(int):
    """Stands for the tensor at this position."""


def take_tensors(value: Any, open_objects: bool = True) -> tuple[list[torch.Tensor], Any]:
    """Return each tensor in `value` once, and an outline: a copy of its containers that refers to none of them.

    With `open_objects`, any object with a tensor for an attribute counts as a container.
    """
    tensors: list[torch.Tensor] = []
    placeholders: dict[int, _Placeholder] = {}

    def take(tensor: torch.Tensor) -> _Placeholder:
        if id(tensor) not in placeholders:
            placeholders[id(tensor)] = _Placeholder(len(tensors))
            tensors.append(tensor)
        return placeholders[id(tensor)]

    outline = _Replacement(torch.Tensor, take, open_objects).apply(value)
    return tensors, outline


def put_tensors(tensors: Sequence[torch.Tensor], outline: Any) -> Any:
    """Undo `take_tensors`."""
    return _Replacement(_Placeholder, tensors.__getitem__, open_objects=True).apply(outline)


def has_changed(value: Any, tensors: Sequence[torch.Tensor], outline: Any) -> bool:
    """Whether `value` was changed in place since `take_tensors` made `tensors` and `outline` of it."""
    if isinstance(outline, _Placeholder):
        return value is not tensors[outline]
    if value is outline:
        return False
    now, before = _replaceable_children(value), _replaceable_children(outline)
    if now.keys() != before.keys():
        return True
    if not before:  # An empty container is copied into the outline. Anything else would be the same object.
        return not isinstance(outline, tuple | list | dict)
    return any(has_changed(now[key], tensors, before[key]) for key in before)


class _Replacement:
    """Copies containers, with `change(item)` in place of each item of the class `target`."""

    def __init__(self, target: type, change: Callable[[Any], Any], open_objects: bool) -> None:
        self._target = target
        self._change = change
        self._open_objects = open_objects
        self._count = 0

    def apply(self, value: Any, parents: tuple[int, ...] = ()) -> Any:
        cls = type(value)
        if cls in _ATOMS or id(value) in parents:
            return value
        if isinstance(value, self._target):
            self._count += 1
            return self._change(value)
        parents = (*parents, id(value))
        if cls is tuple or cls is list:
            return cls([self.apply(item, parents) for item in value])
        if cls is dict:
            return {key: self.apply(item, parents) for key, item in value.items()}
        return self._apply_to_object(value, parents)

    def _apply_to_object(self, value: object, parents: tuple[int, ...]) -> object:
        count_before = self._count
        new_children = {}
        for key, child in _replaceable_children(value, self._is_worth_opening).items():
            new_children[key] = self.apply(child, parents)
        if self._count == count_before:  # A copy may not be what its owner expects, so none is made without need.
            return value
        try:
            return with_children(value, new_children)
        except Exception:  # It refuses to be copied or changed, so it stays whole, as every container did in fairscale.
            return value

    def _is_worth_opening(self, attributes: Mapping[str, object]) -> bool:
        return self._open_objects and any(isinstance(item, self._target) for item in attributes.values())


def _replaceable_children(value: Any, opens: Callable[[Mapping[str, object]], bool] | None = None) -> dict[Any, Any]:
    """What `with_children` can replace. An object of any other class has children if `opens` accepts its attributes."""
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, _DICTS):
        return dict(value)
    if callable(value) or isinstance(value, types.ModuleType):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    attributes: dict[str, object] = getattr(value, "__dict__", {})
    if isinstance(value, types.SimpleNamespace) or (opens and opens(attributes)):
        return attributes
    return {}
