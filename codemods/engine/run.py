"""The state of one pass through a program, and its record of how each object was used."""

from __future__ import annotations

import abc
import ast
import collections
import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from codemods.engine import syntax, vocabulary
from codemods.engine.project import Project
from codemods.engine.values import (
    UNKNOWN,
    Arguments,
    Class,
    Condition,
    Const,
    Container,
    Frame,
    Function,
    Key,
    Keyword,
    Legacy,
    Object,
    Outside,
    Partial,
    Store,
    Unit,
    Value,
    Values,
    paths,
)

_Made = TypeVar("_Made")
_MOST_NAMES = 32  # A loop may build ever longer strings and paths.


class BudgetSpentError(Exception):
    """The program is too much to follow."""


class Action(enum.Enum):
    CALL = enum.auto()  # subject(...)
    METHOD = enum.auto()  # subject.name(...), where the project defines no such method
    READ = enum.auto()  # subject.name
    WRITE = enum.auto()  # subject.name = ...
    PASS = enum.auto()  # name(subject), where `name` is outside the project. Operators count as such functions.
    ARRANGE = enum.auto()  # name(subject) for a container whose items are followed, such as `enumerate`


class Loop(NamedTuple):
    node: ast.AST
    items: frozenset[Value]


class Moment(NamedTuple):
    """What is going on while a piece of code runs."""

    frame: Frame
    calls: tuple[tuple[ast.AST, Frame], ...] = ()
    conditions: tuple[Condition, ...] = ()
    loops: tuple[Loop, ...] = ()
    contexts: tuple[Value, ...] = ()
    units: tuple[Unit, ...] = ()  # Those whose forward it is part of.

    @property
    def has_gradients(self) -> bool:
        for context in reversed(self.contexts):
            if context == Outside("torch.enable_grad()"):
                return True
            if paths([context]) & vocabulary.WITHOUT_GRADIENTS:
                return False
        return True


class Use(NamedTuple):
    action: Action
    subject: Value
    name: str
    node: ast.AST
    arguments: Arguments | None  # For a WRITE, the value comes first. For a READ, the result does.
    moment: Moment
    time: int

    def given(self, position: int, name: str = "") -> Values:
        return self.arguments.get(position, name) if self.arguments else set()


class Run(abc.ABC):
    now: Moment

    def __init__(self, project: Project, legacy: dict[ast.AST, str], budget: float) -> None:
        """`legacy` has the expressions that name something of fairscale's."""
        self.project, self.legacy, self.budget = project, legacy, budget
        self.uses: list[Use] = []
        self.units: list[Unit] = []
        self.seen: dict[ast.AST, Values] = collections.defaultdict(set)  # All that each expression has been.
        self.files: dict[syntax.Module, Frame] = {}
        self.functions: dict[ast.AST, Function] = {}
        self.results: dict[ast.AST, Values] = collections.defaultdict(set)  # For each function that was called.
        self.project_calls: set[ast.AST] = set()  # The calls that ran one of the project's functions.
        self.instances: dict[Class, list[Object]] = {}
        self.partials: list[Partial] = []
        self.callbacks: dict[Value, ast.AST] = {}  # Code outside the project may call them at any later time.
        self.outside_fields: dict[str, Values] = {}
        self.flags: dict[str, Values] = {}  # What argparse may give.
        self.writers: dict[str, set[ast.AST]] = collections.defaultdict(set)  # By the attribute that they set.
        self.opened: set[Store] = set()
        self.read_keywords: dict[Keyword, ast.AST] = {}
        self.growth = 0  # A loop goes round until this stands still.

    @abc.abstractmethod
    def evaluate(self, node: ast.expr) -> Values: ...

    @abc.abstractmethod
    def execute(self, statements: list[ast.stmt]) -> None: ...

    @abc.abstractmethod
    def call(self, callees: Values, arguments: Arguments, site: ast.AST) -> Values: ...

    @abc.abstractmethod
    def call_method(self, receivers: Values, name: str, arguments: Arguments, site: ast.AST) -> Values: ...

    @property
    def time(self) -> int:
        return len(self.uses)

    def spend(self, steps: int) -> None:
        self.budget -= steps
        if self.budget < 0:
            raise BudgetSpentError

    def note(
        self, action: Action, subjects: Iterable[Value], name: str, node: ast.AST, arguments: Arguments | None = None
    ) -> None:
        for subject in subjects:
            if not isinstance(subject, Const) and (subject is not UNKNOWN or action in (Action.METHOD, Action.CALL)):
                self.uses.append(Use(action, subject, name, node, arguments, self.now, len(self.uses)))

    def give_away(self, values: Values, taker: str, node: ast.AST, arguments: Arguments | None = None) -> None:
        """Code outside the project gets these values. It may look into them, keep them and call them."""
        self.note(Action.PASS, [value for value in values if not isinstance(value, Outside)], taker, node, arguments)
        for value in self.unpacked(values):
            if isinstance(value, Container):
                self.look_into(value, node)
            elif isinstance(value, Function | Partial | Class) and value not in self.callbacks:
                self.callbacks[value] = node
                self.call_back(value)

    @abc.abstractmethod
    def call_back(self, callback: Value) -> None: ...

    def look_into(self, container: Container, node: ast.AST) -> None:
        self.opened.add(container)
        for keywords in container.keywords.values():
            for keyword in keywords:
                self.read_keywords.setdefault(keyword, node)

    def unpacked(self, values: Values) -> list[Value]:
        """The values, and all that their containers hold."""
        found, seen = list(values), set(values)
        for value in found:
            if isinstance(value, Container):
                fresh = value.get() - seen
                found += fresh
                seen |= fresh
        self.spend(len(found) // 8)
        return found

    def grow(self, held: Values, values: Iterable[Value]) -> None:
        size = len(held)
        for value in values:
            is_name = isinstance(value, Outside) or (isinstance(value, Const) and isinstance(value.value, str))
            held.add(UNKNOWN if is_name and size > _MOST_NAMES and value not in held else value)
        self.growth += len(held) - size

    def put(self, store: Store, key: Key, values: Iterable[Value]) -> None:
        self.grow(store.fields.setdefault(key, set()), values)

    def make(self, key: object, build: Callable[[], _Made]) -> _Made:
        """Build something once for each frame."""
        made = self.now.frame.made
        if key not in made:
            made[key] = build()
            self.growth += 1
        return cast(_Made, made[key])

    def container(self, site: ast.AST, kind: str, items: Values | None = None, tag: object = None) -> Container:
        container = self.make((site, kind, tag), lambda: Container(site, kind=kind))
        if items:
            self.put(container, None, items)
        return container

    def new_object(self, site: ast.AST, path: str, cls: Class | None = None, tag: object = None) -> Object:
        made = self.make((site, path, cls, tag), lambda: Object(site, {}, path, cls, len(self.now.loops)))
        made.history.append((self.time, None))
        return made

    @contextlib.contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        before = self.now
        self.now = before._replace(**changes)
        try:
            yield
        finally:
            self.now = before

    def repeat(self, node: ast.AST, items: Values, body: Callable[[], object]) -> None:
        with self.within(loops=(*self.now.loops, Loop(node, frozenset(items)))):
            growth = None
            while growth != self.growth:
                growth = self.growth
                body()

    def calls_of(self, *names: str) -> list[Use]:
        """Every call of a legacy name."""
        wanted = set(map(Legacy, names))
        return [use for use in self.uses if use.action is Action.CALL and use.subject in wanted]


def is_ruled_out(unit: Unit, conditions: tuple[Condition, ...]) -> bool:
    """Whether the unit was made in the other arm of one of these tests."""
    for made_under in unit.conditions:
        for condition in conditions:
            if made_under.setting == condition.setting and made_under.outcome != condition.outcome:
                return True
    return False


def without_replaced(values: Values, units: Iterable[Unit]) -> Values:
    """After `if sharded: model = FSDP(model)`, the unit stands for the plain module too. Every edit suits both."""
    for unit in units:
        if unit.module in values and not unit.is_picked:
            unit.is_optional = True
            values = values - {unit.module}
    return values
