"""What an expression may evaluate to. Objects are told apart by the calls that made them."""

from __future__ import annotations

import ast
import dataclasses
import enum
from collections.abc import Iterable, Iterator
from typing import TypeVar

from codemods.analysis.syntax import Function


class Opaque(enum.Enum):
    UNKNOWN = enum.auto()
    PLAIN = enum.auto()  # A number, a string or a truth value.
    ACTIVATION = enum.auto()  # Computed from a module's output, so it may carry a gradient.


UNKNOWN, PLAIN, ACTIVATION = Opaque.UNKNOWN, Opaque.PLAIN, Opaque.ACTIVATION


@dataclasses.dataclass(frozen=True, slots=True)
class Const:
    value: object  # A string, a truth value or None.


@dataclasses.dataclass(frozen=True, slots=True)
class External:
    """A name from outside the project, by its dotted path. Builtins have no prefix."""

    path: str


@dataclasses.dataclass(frozen=True, slots=True)
class Legacy:
    """A name of fairscale or fs_compat."""

    name: str


@dataclasses.dataclass(frozen=True, slots=True)
class Imported:
    """One of the project's modules."""

    alias: ast.alias
    attributes: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, slots=True)
class Func:
    node: Function
    receiver: Value | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class Class:
    node: ast.ClassDef


@dataclasses.dataclass(frozen=True, slots=True)
class Instance:
    """`trail` is the constructor call, then the calls that returned the new object."""

    cls: ast.ClassDef
    trail: tuple[ast.AST, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Made:
    """What a call of an external name returned."""

    path: str
    trail: tuple[ast.AST, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Super:
    cls: ast.ClassDef
    receiver: Instance


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    """A container. `kind` is "dict", "set", "list", or "pair" for the tuples that an iterator gives."""

    site: ast.AST
    kind: str = "list"


@dataclasses.dataclass(frozen=True, slots=True)
class Partial:
    site: ast.Call


@dataclasses.dataclass(frozen=True, slots=True)
class Method:
    """An attribute that the project does not define, such as `state_dict` or `append`."""

    receiver: Value
    name: str


@dataclasses.dataclass(frozen=True, slots=True)
class Wrapped:
    site: ast.Call
    inner: Value


@dataclasses.dataclass(frozen=True, slots=True)
class Sharded(Wrapped): ...


@dataclasses.dataclass(frozen=True, slots=True)
class Checkpointed(Wrapped): ...


@dataclasses.dataclass(frozen=True, slots=True)
class Part:
    """Any submodule of `owner`."""

    owner: Value


@dataclasses.dataclass(frozen=True, slots=True)
class Param:
    """A parameter of `owner`, as `site` gave it."""

    owner: Value
    site: ast.AST


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    """What a method of a model or an optimizer returned, where its later use matters."""

    method: str
    site: ast.Call


Value = (
    Opaque | Const | External | Legacy | Imported | Func | Class | Instance | Made | Super | Box | Partial | Method
    | Wrapped | Part | Param | Result
)  # fmt: skip
Values = set[Value]
_Kind = TypeVar("_Kind")


def only(kind: type[_Kind], values: Iterable[Value]) -> list[_Kind]:
    return [value for value in values if isinstance(value, kind)]


def layers(value: Value) -> Iterator[Wrapped]:
    """The wrappers round a module, outermost first."""
    while isinstance(value, Wrapped):
        yield value
        value = value.inner


def core(value: Value) -> Value:
    while isinstance(value, Wrapped):
        value = value.inner
    return value


def is_sharded(value: Value) -> bool:
    return any(isinstance(layer, Sharded) for layer in layers(value))


def with_core(value: Value, new: Value) -> Value:
    return dataclasses.replace(value, inner=with_core(value.inner, new)) if isinstance(value, Wrapped) else new


@dataclasses.dataclass
class Arguments:
    positional: list[Values] = dataclasses.field(default_factory=list)
    named: dict[str, Values] = dataclasses.field(default_factory=dict)
    more_positional: Values = dataclasses.field(default_factory=set)  # From `*items`.
    more_named: Values = dataclasses.field(default_factory=set)  # From `**items`, under keys that are not known.

    def get(self, position: int, name: str = "") -> Values:
        if position < len(self.positional):
            return self.positional[position]
        return self.named.get(name, set()) | self.more_positional

    def everything(self) -> Values:
        return self.more_positional.union(self.more_named, *self.positional, *self.named.values())
