"""Which uses concern a sharded model, and what their subject is to it at that time."""

import ast
import enum
from collections.abc import Iterator

from codemods.engine import modules, vocabulary, wrapping
from codemods.engine.conditions import FSDP
from codemods.engine.run import Action, Run, Use, is_ruled_out
from codemods.engine.values import SIZE, Container, Input, Legacy, Object, Partial, Shard, Unit, Value, only


class Role(enum.Enum):
    """The values are what a finding calls the subject."""

    UNIT = "the sharded model"
    HOLDER = "a module that holds sharded ones"
    EARLY_MODULE = "a module that is sharded later"
    INNER_MODULE = "a part of the sharded model"
    RUNNING_MODULE = "a part of the sharded model, in its forward"
    EARLY_PARAMETER = "a parameter that is sharded later"
    PARAMETER = "a parameter of the sharded model"
    RUNNING_PARAMETER = "a parameter of the sharded model, in its forward"
    SHARD = "a shard"
    PARAMETER_LIST = "a list of the sharded model's parameters"
    SIZE = "the size of a shard"
    INPUT = "an input of a unit"
    OPTIMIZER = "the sharded model's optimizer"
    STATE = "a state dict of shards"
    LEGACY = "a name of fairscale's"
    CONTEXT = "the context of `enable_wrap`"
    OSS = "the sharded optimizer"
    SCALER = "the sharded scaler"


_BY_PATH = {
    vocabulary.STATE: Role.STATE,
    wrapping.CONTEXT: Role.CONTEXT,
    wrapping.OSS: Role.OSS,
    wrapping.SCALER: Role.SCALER,
}


class Roles:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._contents: dict[Value, list[Value]] = {}
        self._first_unit_below: dict[Value, float] = {}
        self._first_use: dict[tuple[ast.AST, Value], int] = {}
        self.wraps: dict[Unit, Use] = {}  # The use that first made each unit.
        for use in run.uses:
            self._first_use.setdefault((use.node, use.subject), use.time)
            if use.action is Action.PASS and use.name == FSDP:
                for unit in only(Unit, use.given(0)):
                    self.wraps.setdefault(unit, use)

    def uses(self) -> Iterator[tuple[Role, Use]]:
        """To hand over a list or an object is to hand over all that it holds."""
        for use in self._run.uses:
            if role := self.of(use.subject, use):
                yield role, use
            elif _hands_over(use):
                for held in self._held_by(use.subject):
                    if role := self.of(held, use):
                        yield role, use._replace(action=Action.PASS, subject=held)

    def of(self, value: Value, use: Use) -> Role | None:
        if isinstance(value, Unit):
            return Role.UNIT
        if isinstance(value, Shard):
            return Role.SHARD
        if isinstance(value, Input):
            return Role.INPUT
        if isinstance(value, Legacy):
            return Role.LEGACY
        if isinstance(value, Container) and use.action is Action.ARRANGE and value.kind in ("list", "set"):
            items = [item for item in columns_of(value) if _is_weight(item)]
            is_sharded = any(self.of(item, use) not in (None, Role.EARLY_PARAMETER) for item in items)
            return Role.PARAMETER_LIST if is_sharded else None
        if isinstance(value, Object):
            return _BY_PATH.get(value.path) or self._of_object(value, use)
        return Role.SIZE if value is SIZE else None

    def _of_object(self, value: Object, use: Use) -> Role | None:
        if "param_groups" in value.fields:
            is_concerned = any(isinstance(held, Shard) or _is_taken(held) for held in self._held_by(value))
            return Role.OPTIMIZER if is_concerned else None
        is_parameter = modules.is_parameter(value)
        if not is_parameter and not modules.is_module(value):
            return None
        units = self.units_of(value, use)
        if any(unit in use.moment.units for unit in units):
            return Role.RUNNING_PARAMETER if is_parameter else Role.RUNNING_MODULE
        if units:
            return Role.PARAMETER if is_parameter else Role.INNER_MODULE
        if self._time_of_first_unit(value) < use.time:
            return Role.HOLDER
        if any(not is_ruled_out(unit, use.moment.conditions) for unit in value.units):
            return Role.EARLY_PARAMETER if is_parameter else Role.EARLY_MODULE
        return None

    def units_of(self, part: Object, use: Use) -> list[Unit]:
        """Those that may own a module or a parameter at the time of a use."""
        found = []
        for unit in dict.fromkeys(part.units_at(use.time)):
            if not is_ruled_out(unit, use.moment.conditions) and not self._is_from_earlier_round(unit, use):
                found.append(unit)
        return found

    def _is_from_earlier_round(self, unit: Unit, use: Use) -> bool:
        """A loop that wraps a model's layers meets each of them once, though one object here stands for them all."""
        wrap = self.wraps[unit]
        if not wrap.moment.loops or not isinstance(unit.module, Object):
            return False
        is_same_loop = any(loop.node is wrap.moment.loops[-1].node for loop in use.moment.loops)
        is_older = unit.module.loop_depth < len(wrap.moment.loops) or unit.module in wrap.moment.loops[-1].items
        return is_same_loop and is_older and self._first_use.get((use.node, use.subject), use.time) <= wrap.time

    def _time_of_first_unit(self, module: Object) -> float:
        if module not in self._first_unit_below:
            first = self._first_unit_below[module] = float("inf")  # A module may refer back to its parent.
            for part in modules.parts_of(module):
                below = self.wraps[part].time if isinstance(part, Unit) else self._time_of_first_unit(part)
                first = min(first, below)
            self._first_unit_below[module] = first
        return self._first_unit_below[module]

    def _held_by(self, carrier: Value) -> list[Value]:
        """All that can be reached from a value, short of the insides of what has a role of its own."""
        if carrier not in self._contents:
            found, seen = [carrier], {carrier}
            for value in found:
                inside: set[Value] = set()
                if isinstance(value, Partial):
                    inside = value.callees | value.arguments.everything()
                elif isinstance(value, Container | Object) and (value is carrier or not self._has_role(value)):
                    inside = value.get()
                found += inside - seen
                seen |= inside
            self._contents[carrier] = found[1:]
        return self._contents[carrier]

    def _has_role(self, value: Container | Object) -> bool:
        if not isinstance(value, Object):
            return False
        return "param_groups" in value.fields or _is_taken(value) or self._time_of_first_unit(value) < float("inf")


def columns_of(container: Container) -> set[Value]:
    """A list's items, and those of its rows."""
    found = container.get()
    for row in only(Container, container.get()):
        if row.kind == "tuple":
            found |= row.get()
    return found


def _is_taken(value: Value) -> bool:
    return isinstance(value, Object) and bool(value.units)


def _is_weight(value: Value) -> bool:
    return isinstance(value, Shard) or modules.is_parameter(value)


def _hands_over(use: Use) -> bool:
    if not isinstance(use.subject, Container | Object | Partial):
        return False
    if use.action is Action.PASS:
        return use.name != "bool"
    if use.action is Action.READ:
        return use.name == "__dict__"
    # A method that the project does not define, such as a named tuple's `_asdict`.
    is_followed = use.name in ("__init__", "__iter__", "__getitem__") or modules.is_module(use.subject)
    is_scheduler = isinstance(use.subject, Object) and use.subject.path == vocabulary.SCHEDULER
    return use.action is Action.METHOD and not is_followed and not is_scheduler
