"""What the checks of one sharded project share."""

import ast
import dataclasses
from collections.abc import Callable

from codemods.analysis import reaching, syntax
from codemods.analysis.escapes import Escapes
from codemods.analysis.flow.values import Made, Value, only
from codemods.analysis.order import holds, statements_before
from codemods.analysis.outcomes import Target
from codemods.analysis.review import Review
from codemods.analysis.sharding.options import Options
from codemods.analysis.sharding.units import Units


@dataclasses.dataclass
class Context:
    units: Units
    options: Options
    target: Target
    review: Review

    def __post_init__(self) -> None:
        self.models, self.flow = self.units.models, self.units.flow
        self.escapes = Escapes(self.models)
        self.is_fsdp2 = self.target is Target.FSDP2
        # FSDP1 then shows the same flat shards as fairscale did.
        self.has_flat_shards = not self.is_fsdp2 and not self.options.may_be("flatten_parameters", False)

    def is_optimizer(self, value: Value) -> bool:
        """Whether the value is a torch optimizer of a sharded model's parameters."""
        if not isinstance(value, Made):
            return False
        return any(self.units.is_live_value(each, value.trail[0]) for each in self.flow.parameters_of(value))

    def optimizers_in(self, node: ast.AST) -> list[Made]:
        return [value for value in only(Made, self.flow.of(node)) if self.is_optimizer(value)]

    def at_hand(self, place: ast.AST, is_wanted: Callable[[ast.expr], bool]) -> str:
        """The text of a variable or a field of `self` that is wanted, and that can be read at `place` too."""
        function = syntax.function_of(place)
        scopes = [function, *(above for above in syntax.ancestors(function) if isinstance(above, ast.ClassDef))]
        for node in (node for scope in scopes for node in ast.walk(scope)):
            text = syntax.dotted(node)
            if (
                text
                and isinstance(node, ast.Name | ast.Attribute)
                and isinstance(node.ctx, ast.Load)
                and is_wanted(node)
            ):
                if text.startswith("self.") and syntax.scope_of(place).owner_of("self"):
                    return text
                if isinstance(node, ast.Name) and syntax.function_of(node) is function and _is_set_at(node, place):
                    return text
        return ""

    def forward_ran_since(self, node: ast.AST, *methods: str) -> bool | None:
        """Whether a forward comes between the last call of one of `methods` and `node`; None if that is unknown."""
        for statement in statements_before(node):
            if holds(statement, lambda inner: syntax.last_name(getattr(inner, "func", inner)) in methods):
                return False
            if holds(statement, self.units.forward_places.__contains__):
                return True
        return None if any(self.units.order.may_precede(call, node) for call in self.units.forwards) else False


def _is_set_at(name: ast.Name, place: ast.AST) -> bool:
    """Whether the bindings that `name` reads are in force at `place`, with none after them."""
    owner = syntax.scope_of(name).owner_of(name.id)
    bindings = reaching.bindings_for(name)
    if owner is None or isinstance(owner.node, syntax.Comprehension):
        return False
    if owner.node is not syntax.function_of(place):
        return True
    earlier = [b for b in owner.bindings[name.id] if syntax.start(b.node) < syntax.start(syntax.statement_of(place))]
    return bool(earlier) and earlier[-1] in bindings
