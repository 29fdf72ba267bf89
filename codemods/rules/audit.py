"""What a rule may ask about the program, and how it gives its verdict."""

import ast
import collections
import dataclasses
import functools
import re

from codemods.analysis.changes import NeedOption, Respell
from codemods.analysis.outcomes import Target
from codemods.analysis.references import Reference
from codemods.analysis.review import Remark, Review, quote
from codemods.engine import modules, syntax
from codemods.engine.follow import Follower
from codemods.engine.roles import Role, Roles
from codemods.engine.run import Action, Use
from codemods.engine.values import NONE, Const, Object, Unit, Values, only, paths
from codemods.report.catalog import held_back
from fs_compat._tables.options import BY_NAME

OFF: Values = {Const(False), NONE}
SHARDED_MODULES = (Role.UNIT, Role.HOLDER, Role.INNER_MODULE, Role.RUNNING_MODULE)


@dataclasses.dataclass
class Audit(Review):
    run: Follower = dataclasses.field(kw_only=True)
    roles: Roles = dataclasses.field(kw_only=True)
    uses: list[tuple[Role, Use]] = dataclasses.field(kw_only=True)
    references: list[Reference] = dataclasses.field(kw_only=True)
    target: Target = dataclasses.field(kw_only=True)
    has_reentrant_checkpoints: bool = dataclasses.field(kw_only=True)
    mistakes: list[Remark] = dataclasses.field(default_factory=list)  # They are reported wherever the code goes.
    minimum_torch: tuple[int, int] = (2, 8)
    _spellings: dict[ast.AST, tuple[str, str]] = dataclasses.field(default_factory=dict)
    _needs: set[str] = dataclasses.field(default_factory=set)

    def respell(self, node: ast.AST, template: str, other: str = "") -> None:
        """One place may run with several objects, and all must agree on its new spelling."""
        is_member = isinstance(node.func if isinstance(node, ast.Call) else node, ast.Attribute)
        if node not in self._spellings and (is_member or "$self" not in template):
            self._spellings[node] = template, other
            self.changes.append(Respell(node, template, other))
        elif self._spellings.get(node) != (template, other):
            self.refuse(held_back.MEMBER, node, f"{quote(node)} has no single spelling in torch")

    def need(self, part: str) -> None:
        """Keep an optional part of the helpers."""
        if part not in self._needs:
            self._needs.add(part)
            self.changes.append(NeedOption(self.references[0].node, part))

    @property
    def is_fsdp2(self) -> bool:
        return self.target is Target.FSDP2

    @functools.cached_property
    def units(self) -> list[Unit]:
        return [unit for unit in self.run.units if not unit.is_superseded]

    @functools.cached_property
    def members(self) -> list[Object]:
        """Every module and parameter that some unit takes."""
        found: dict[Object, None] = {}
        for unit in self.units:
            found.update(dict.fromkeys(only(Object, modules.tree(unit.module, into_units=False))))
        return list(found)

    def may_be(self, option: str, wanted: bool, unit: Unit | None = None) -> bool:
        """Whether an option may be on, or off, for one unit or for any."""
        if unit is None:
            return (option, wanted) in self._possible_settings
        given = unit.options.fields.get(option, set())
        if not given or option in unit.options.optional:
            given = given | {Const(bool(BY_NAME[option].default))}
        return not given <= (OFF if wanted else {Const(True)})

    @functools.cached_property
    def _possible_settings(self) -> set[tuple[str, bool]]:
        settings = [(option, wanted) for option in BY_NAME for wanted in (True, False)]
        return {setting for setting in settings if any(self.may_be(*setting, unit) for unit in self.units)}

    @property
    def may_offload(self) -> bool:
        return self.may_be("move_params_to_cpu", True) or self.may_be("cpu_offload", True)

    @property
    def has_own_group(self) -> bool:
        groups = paths(value for unit in self.units for value in unit.options.get("process_group"))
        return not all(path.endswith(".WORLD") for path in groups)

    @property
    def has_same_shards(self) -> bool:
        """FSDP1 shows the same flat shards as fairscale did."""
        return not self.is_fsdp2 and not self.may_be("flatten_parameters", False)

    def uses_of(self, *roles: Role) -> list[Use]:
        return [use for role, use in self.uses if role in roles]

    def calls_named(self, name: str) -> list[Use]:
        """The calls of any object's method of this name, and of the outside function with this path."""
        return self._calls[name]

    @functools.cached_property
    def _calls(self) -> dict[str, list[Use]]:
        found = collections.defaultdict(list)
        for use in self.run.uses:
            if use.action in (Action.METHOD, Action.CALL):
                found[use.name].append(use)
        return found

    @functools.cached_property
    def forwards(self) -> dict[Unit, list[Use]]:
        """The uses that run each unit."""
        found = collections.defaultdict(list)
        for use in self.uses_of(Role.UNIT):
            if use.action is Action.READ and use.name == "__result__" and isinstance(use.subject, Unit):
                found[use.subject].append(use)
        return found

    @functools.cached_property
    def steps(self) -> list[Use]:
        """Those of a sharded model's optimizer, also through a scaler."""
        return [use for use in self.uses_of(Role.OPTIMIZER) if use.name.rpartition(".")[2] == "step"]

    def may_be_gathered(self, use: Use) -> bool:
        """After a forward with no backward, `fully_shard` shows whole parameters in place of the shards."""
        units = only(Unit, modules.tree(use.subject))
        return self.is_fsdp2 and any(run.time < use.time for unit in units for run in self.forwards[unit][:1])

    def receivers(self, node: ast.AST) -> Values:
        """All that the receiver of a method call, or the owner of an attribute, has ever been."""
        attribute = node.func if isinstance(node, ast.Call) else node
        return self.run.seen[attribute.value] - {NONE} if isinstance(attribute, ast.Attribute) else set()


def is_root(unit: object) -> bool:
    return isinstance(unit, Unit) and not unit.parents


def is_method(use: Use, *names: str) -> bool:
    return use.action is Action.METHOD and use.name in names


def made_by(use: Use) -> str:
    """The method that gave a state dict."""
    site = use.subject.site if isinstance(use.subject, Object) else use.node
    return syntax.last_name(site.func) if isinstance(site, ast.Call) else ""


def place_of(use: Use) -> ast.AST:
    """The code to show in a finding."""
    if isinstance(use.node, ast.For | ast.comprehension):
        return use.node.iter
    return use.node.context_expr if isinstance(use.node, ast.withitem) else use.node


def is_in_place(use: Use) -> bool:
    """By torch's own convention, as in `add_`."""
    return is_method(use, "__setitem__") or (use.action is Action.METHOD and bool(re.search("[^_]_$", use.name)))
