"""What an expression may evaluate to."""

from __future__ import annotations

import ast
import dataclasses
import enum
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from codemods.engine import syntax

Key = str | int | None  # None stands for any key.


class Opaque(enum.Enum):
    UNKNOWN = enum.auto()  # Never a sharded model, since handing one to unknown code is a use.
    RANK = enum.auto()  # Computed from this process's rank.
    SIZE = enum.auto()  # Computed from the size of a shard.


UNKNOWN, RANK, SIZE = Opaque.UNKNOWN, Opaque.RANK, Opaque.SIZE


@dataclasses.dataclass(frozen=True, slots=True)
class Const:
    value: object  # A string, a truth value, None or an index.


NONE = Const(None)


@dataclasses.dataclass(frozen=True, slots=True)
class Outside:
    """Something from outside the project: `len`, `torch.float16`, or a result such as `logging.getLogger()`."""

    path: str


@dataclasses.dataclass(frozen=True, slots=True)
class Legacy:
    """A name of fairscale or fs_compat."""

    name: str


@dataclasses.dataclass(frozen=True, slots=True)
class Imported:
    """One of the project's Python modules."""

    alias: ast.alias
    attributes: tuple[str, ...] = ()


@dataclasses.dataclass(eq=False)
class Frame:
    """A file's top level, or a function as one chain of calls reaches it."""

    node: ast.AST
    outer: Frame | None  # Where the function was defined.
    variables: dict[ast.AST, Values] = dataclasses.field(default_factory=dict)  # By the node that binds them.
    made: dict[object, object] = dataclasses.field(default_factory=dict)  # A loop's next round gets the same objects.
    result: Values = dataclasses.field(default_factory=set)
    is_recursive: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class Function:
    node: syntax.Function
    frame: Frame
    receiver: Value | None = None
    decorators: tuple[str, ...] = ()  # The known ones, such as `property`, which leave it the same function.


@dataclasses.dataclass(eq=False)
class Store:
    site: ast.AST
    fields: dict[Key, Values] = dataclasses.field(default_factory=dict)

    def get(self, key: Key = None) -> Values:
        if key is None:
            return set().union(*self.fields.values())
        return self.fields.get(key, set()) | self.fields.get(None, set())


class Keyword(NamedTuple):
    """One place where a key is written down."""

    name: str
    place: ast.AST  # A call, a dict display or an item assignment.
    value: ast.expr | None  # None for a dataclass's field that `asdict` passes on.


@dataclasses.dataclass(eq=False)
class Container(Store):
    kind: str = "list"  # Or "dict", "set" or "tuple".
    keywords: dict[str, set[Keyword]] = dataclasses.field(default_factory=dict)
    optional: set[Key] = dataclasses.field(default_factory=set)  # Keys that were added later, and may be absent.
    contexts: tuple[Value, ...] = ()  # For a generator, the contexts that are entered while it yields.


@dataclasses.dataclass(eq=False)
class Class(Store):
    bases: list[Value] = dataclasses.field(default_factory=list)
    declared: list[str] = dataclasses.field(default_factory=list)  # The fields of a dataclass or a named tuple.


@dataclasses.dataclass(eq=False)
class Object(Store):
    """An instance of one of the project's classes, or of an outside class that `vocabulary.py` knows."""

    path: str = ""  # The outside class, or the nearest outside base.
    cls: Class | None = None
    loop_depth: int = 0
    is_checkpointed: bool = False
    original: Object | None = None  # What it is a copy of.
    # The time at which each unit took it. None stands for a new object, made by a loop's next round.
    history: list[tuple[int, Unit | None]] = dataclasses.field(default_factory=list)

    def units_at(self, time: int) -> list[Unit]:
        units: list[Unit] = []
        for when, unit in self.history:
            if when > time:
                break
            if unit is None:
                units.clear()
            else:
                units.append(unit)
        return units

    @property
    def units(self) -> set[Unit]:
        return {unit for _, unit in self.history if unit}


@dataclasses.dataclass(frozen=True, slots=True)
class Super:
    cls: Class
    receiver: Value


@dataclasses.dataclass
class Arguments:
    named: Container
    positional: list[Values] = dataclasses.field(default_factory=list)
    rest: Values = dataclasses.field(default_factory=set)  # From `*items`, at positions that are not known.

    def get(self, position: int, name: str = "") -> Values:
        if position < len(self.positional):
            return self.positional[position]
        return self.named.get(name) | self.rest

    @property
    def places(self) -> frozenset[Keyword]:
        """What tells apart the dicts that one `**options` may be."""
        return frozenset().union(*self.named.keywords.values())

    def everything(self) -> Values:
        return self.rest.union(self.named.get(), *self.positional)

    def after(self, *first: Values) -> Arguments:
        return Arguments(self.named, [*first, *self.positional], self.rest)


@dataclasses.dataclass(eq=False)
class Partial:
    site: ast.AST
    callees: Values
    arguments: Arguments
    was_called: bool = False


class Condition(NamedTuple):
    """The arm of a test in which some code stands."""

    test: ast.expr
    outcome: bool
    frame: Frame
    setting: object  # Equal for tests that come out the same way.
    subject: ast.expr | None = None  # What the test is about,
    excluded: frozenset[Value] = frozenset()  # and the values of it that take the other arm.


@dataclasses.dataclass(eq=False)
class Unit:
    """What FSDP made of a module."""

    site: ast.AST
    module: Value
    options: Container
    conditions: tuple[Condition, ...]
    time: int = 0
    parents: set[Unit] = dataclasses.field(default_factory=set)
    is_picked: bool = False  # From several modules, of which the others may stay as they are.
    is_optional: bool = False  # In some runs the module itself stands where this value does.
    is_automatic: bool = False  # A policy may have picked it.
    is_superseded: bool = False  # A later wrap takes the module in its place.
    is_checkpointed: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class Shard:
    """Any parameter that `unit.parameters()` gives, or its gradient."""

    unit: Unit
    is_detached: bool = False  # As `.data`, `.grad` and `.detach()` are.


@dataclasses.dataclass(frozen=True, slots=True)
class Input:
    """An argument of a unit's forward, or something inside one."""

    unit: Unit


Value = (
    Opaque | Const | Outside | Legacy | Imported | Function | Class | Container | Object | Super | Partial | Unit
    | Shard | Input
)  # fmt: skip
Values = set[Value]
_Kind = TypeVar("_Kind")


def only(kind: type[_Kind], values: Iterable[Value]) -> list[_Kind]:
    return [value for value in values if isinstance(value, kind)]


def bare(value: Value) -> Value:
    """The module inside a unit."""
    while isinstance(value, Unit):
        value = value.module
    return value


def paths(values: Iterable[Value]) -> set[str]:
    return {value.path for value in only(Outside, values)}


def key_of(values: Values) -> Key:
    """The one string that the values are, if they are one."""
    for value in values:
        if len(values) == 1 and isinstance(value, Const) and isinstance(value.value, str):
            return value.value
    return None


def arguments_of(site: ast.AST, *positional: Values) -> Arguments:
    return Arguments(Container(site, kind="dict"), list(positional))


def unknown_arguments(site: ast.AST) -> Arguments:
    return Arguments(Container(site, {None: {UNKNOWN}}, kind="dict"), rest={UNKNOWN})
