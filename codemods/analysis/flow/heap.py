"""Sets of values that only grow, and the functions to evaluate again when they do."""

import ast
import collections
from collections.abc import Hashable, Iterable

from codemods.analysis.flow.values import PLAIN, Box, Const, Value, Values

Key = str | int | None  # None stands for any key.
_MOST_STRINGS = 12
_MOST_STEPS = 3_000_000  # Values read, which bounds the time at a few seconds.


class TooTangledError(Exception):
    """The values cannot be followed within the limit."""


class Heap:
    def __init__(self) -> None:
        self._steps_left = _MOST_STEPS
        self.current: ast.AST | None = None
        self.pending: dict[ast.AST, None] = {}
        self._cells: dict[Hashable, Values] = collections.defaultdict(set)
        self._readers: dict[Hashable, dict[ast.AST, None]] = collections.defaultdict(dict)
        self._keys: dict[Hashable, dict[Key, None]] = collections.defaultdict(dict)

    def read(self, cell: Hashable) -> Values:
        if self.current is not None:
            self._readers[cell][self.current] = None
        held = self._cells.get(cell, ())
        if self.current is not None:
            self._steps_left -= 1 + len(held)
            if self._steps_left < 0:
                raise TooTangledError
        return set(held)

    def write(self, cell: Hashable, values: Iterable[Value]) -> None:
        held = self._cells[cell]
        fresh = set(values) - held
        if len(held) + len(fresh) > _MOST_STRINGS:
            fresh = {PLAIN if isinstance(v, Const) and isinstance(v.value, str) else v for v in fresh} - held
        if fresh:
            held |= fresh
            self.wake(cell)

    def wake(self, cell: Hashable) -> None:
        self.pending.update(self._readers.get(cell, {}))

    def put(self, owner: Hashable, key: Key, values: Iterable[Value]) -> None:
        """Store an item of a container, or a field of an object."""
        if key not in self._keys[owner]:
            self._keys[owner][key] = None
            self.wake((owner,))
        self.write((owner, key), values)

    def keys(self, owner: Hashable) -> list[Key]:
        self.read((owner,))
        return list(self._keys.get(owner, ()))

    def get(self, owner: Hashable, key: Key = None) -> Values:
        keys = self.keys(owner) if key is None else [key, None]
        return set().union(*(self.read((owner, each)) for each in keys))

    def box(self, site: ast.AST, items: Iterable[Value], kind: str = "list") -> Box:
        box = Box(site, kind)
        self.put(box, None, items)
        return box

    def pairs(self, site: ast.AST, *columns: Values) -> Box:
        """An iterator over tuples."""
        pair = Box(site, "pair")
        for index, column in enumerate(columns):
            self.put(pair, index, column)
        return self.box(site, [pair])
