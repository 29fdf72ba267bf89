"""Look into, and change copies of, a tree: the nested dicts and lists that a user saved."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fs_compat._containers import children
from fs_compat._shards.pieces import same_bits

KeyPath = tuple[Any, ...]  # the keys and indices that lead to a value
ABSENT: Any = object()


def show(path: KeyPath) -> str:
    """A path as the user writes it: "state.model"."""
    return ".".join(map(str, path))


def find(tree: object, wanted: Callable[[Any], bool], path: KeyPath = ()) -> Iterator[KeyPath]:
    """Where the outermost wanted values are."""
    if wanted(tree):
        yield path
        return
    for key, child in children(tree).items():
        yield from find(child, wanted, (*path, key))


def get(tree: object, path: KeyPath) -> Any:
    """The value at `path`, or `ABSENT`."""
    for key in path:
        if not isinstance(tree, Mapping):  # A mapping is not copied, since it may make its tensors on demand.
            tree = children(tree)
        tree = tree.get(key, ABSENT)
    return tree


def without(tree: object, paths: Iterable[KeyPath]) -> Any:
    return replaced(tree, dict.fromkeys(paths, ABSENT))


def replaced(tree: Any, changes: Mapping[KeyPath, object]) -> Any:
    """A copy with other values at some paths. `ABSENT` removes an entry, and a container that it leaves empty."""
    if () in changes:
        return changes[()]
    changes_under: dict[object, dict[KeyPath, object]] = {}
    for path, value in changes.items():
        changes_under.setdefault(path[0], {})[path[1:]] = value
    items = children(tree)
    for key, inner_changes in changes_under.items():
        items[key] = replaced(items.get(key), inner_changes)

    if items and all(value is ABSENT for value in items.values()):
        return ABSENT
    if not isinstance(tree, Mapping):  # None fills the gap, so that the other items keep their indices.
        return type(tree)(None if value is ABSENT else value for value in items.values())
    result = copy.copy(tree) if isinstance(tree, dict) else dict(tree)
    for key, value in items.items():
        if value is ABSENT:
            result.pop(key, None)
        else:
            result[key] = value
    return result


def all_same(values: Sequence[object]) -> bool:
    return all(same_value(values[0], value) for value in values[1:])


def same_value(first: Any, second: Any) -> bool:
    """False only where two ranks' entries are seen to differ: objects of other classes count as equal."""
    are_mappings = isinstance(first, Mapping) and isinstance(second, Mapping)
    if type(first) is not type(second) and not are_mappings:
        return False
    if isinstance(first, torch.Tensor):
        return first.layout != torch.strided or same_bits(first, second)
    if isinstance(first, Mapping | list | tuple):
        left, right = children(first), children(second)
        return left.keys() == right.keys() and all(same_value(left[key], right[key]) for key in left)
    if hasattr(first, "tobytes"):  # numpy's arrays and scalars
        return bool(first.tobytes() == second.tobytes())
    if isinstance(first, str | bytes | int | float):
        return repr(first) == repr(second)  # So that NaN equals NaN.
    return True
