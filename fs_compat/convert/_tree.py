"""Look into, and change copies of, the nested dicts and lists that users save."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fs_compat._containers import children
from fs_compat._shards.pieces import same_bits

KeyPath = tuple[Any, ...]
ABSENT: Any = object()


def show(path: KeyPath) -> str:
    return ".".join(str(key) for key in path)


def find(tree: Any, wanted: Callable[[Any], bool], path: KeyPath = ()) -> Iterator[KeyPath]:
    """Where the outermost wanted values are."""
    if wanted(tree):
        yield path
    else:
        for key, child in children(tree).items():
            yield from find(child, wanted, (*path, key))


def get(tree: Any, path: KeyPath) -> Any:
    for key in path:
        tree = tree.get(key, ABSENT) if isinstance(tree, Mapping) else children(tree).get(key, ABSENT)
    return tree


def replaced(tree: Any, changes: Mapping[KeyPath, Any]) -> Any:
    """A copy with other values at some paths. `ABSENT` removes an entry, and a container that it leaves empty."""
    if () in changes:
        return changes[()]
    items = children(tree)
    for key in dict.fromkeys(path[0] for path in changes):
        items[key] = replaced(items.get(key), {path[1:]: new for path, new in changes.items() if path[0] == key})
    if items and all(value is ABSENT for value in items.values()):
        return ABSENT
    if not isinstance(tree, Mapping):
        return type(tree)(None if value is ABSENT else value for value in items.values())
    result = copy.copy(tree) if isinstance(tree, dict) else dict(tree)
    for key, value in items.items():
        if value is ABSENT:
            result.pop(key, None)
        else:
            result[key] = value
    return result


def same_value(first: Any, second: Any) -> bool:
    """False only where two ranks' entries are seen to differ: objects of other classes count as equal."""
    if type(first) is not type(second) and not (isinstance(first, Mapping) and isinstance(second, Mapping)):
        return False
    if isinstance(first, torch.Tensor):
        return first.layout != torch.strided or same_bits(first, second)
    if isinstance(first, Mapping | list | tuple):
        left, right = children(first), children(second)
        return left.keys() == right.keys() and all(same_value(left[key], right[key]) for key in left)
    if hasattr(first, "tobytes"):
        return bool(first.tobytes() == second.tobytes())
    return not isinstance(first, str | bytes | int | float) or repr(first) == repr(second)
