"""The sharded units, their roots, and which expressions may be a sharded model or a piece of one."""

import ast
import functools

from codemods.analysis import syntax
from codemods.analysis.flow import library
from codemods.analysis.flow.values import (
    Box,
    Instance,
    Legacy,
    Made,
    Param,
    Part,
    Sharded,
    Value,
    Values,
    core,
    is_sharded,
    layers,
    only,
)  # fmt: skip
from codemods.analysis.models import Models

_ONLY_ON_FSDP = ("clip_grad_norm_", "summon_full_params", "local_state_dict")


class Units:
    def __init__(self, models: Models) -> None:
        self.models, self.flow, self.order = models, models.flow, models.order
        self.sites = models.calls_of(*library.SHARDING_CALLS)
        self.contexts = models.calls_of("enable_wrap")
        networks = {value for _, values in self.flow.evaluated() for value in values if models.is_network(value)}
        everything = models.forest(networks)
        self.all = [unit for unit in only(Sharded, everything) if unit.site in self.sites]
        holders = (value for value in everything if isinstance(value, Instance | Made))
        held = {layer for value in holders for child in models.children(value) for layer in layers(child)}
        held |= {layer for unit in self.all for layer in layers(unit.inner)}
        # A value that a function returns again has a longer trail, and is the same unit.
        identities = {_identity(unit) for unit in only(Sharded, held)}
        self.inner = [unit for unit in self.all if _identity(unit) in identities]
        self.roots = [unit for unit in self.all if _identity(unit) not in identities]
        self.members = models.forest(self.all)
        self._live: dict[tuple[Value, ast.AST], bool] = {}

    def kind_of(self, site: ast.Call) -> set[str]:
        return {name for name, _ in self.models.legacy_callees(site.func)}

    def roots_in(self, node: ast.AST) -> list[Sharded]:
        return [unit for value in self.flow.of(node) for unit in only(Sharded, layers(value)) if unit in self.roots]

    @functools.cached_property
    def forwards(self) -> list[ast.Call]:
        """The calls of a root."""
        by_name = (c for c in self.models.calls if isinstance(c.func, ast.Attribute) and c.func.attr == "forward")
        named = [call for call in by_name if isinstance(call.func, ast.Attribute) and self.roots_in(call.func.value)]
        return named + [call for call in self.models.calls if self.roots_in(call.func)]

    @functools.cached_property
    def forward_places(self) -> set[ast.AST]:
        return self.order.places(self.forwards)

    def is_live(self, node: ast.AST) -> bool:
        """Whether an expression may be a module that is sharded, or lies in or round a unit, when it is evaluated."""
        values = [value for value in self.flow.of(node) if self.models.is_network(value)]
        if not values or syntax.function_of(node) in self.order.dormant or self.is_ruled_out(node):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript) and any(map(is_sharded, self.flow.of(node.value))):
            return True
        return any(self.is_live_value(value, node) for value in values)

    def is_live_value(self, value: Value, node: ast.AST) -> bool:
        if (value, node) not in self._live:
            self._live[value, node] = self._is_live_value(value, node)
        return self._live[value, node]

    def _is_live_value(self, value: Value, node: ast.AST) -> bool:
        if isinstance(value, Param):
            source = _receiver(value.site)
            if syntax.function_of(value.site) in self.order.dormant or (source and self.is_ruled_out(source)):
                return False
            return bool(source and self.is_live(source)) or self.is_live_value(value.owner, node)
        if is_sharded(value):
            return True
        inner = core(value)
        if isinstance(inner, Part):
            return self.is_live_value(inner.owner, node)
        if not isinstance(inner, Instance | Made) or not self.models.is_network(inner):
            return False
        if syntax.function_of(node) in self.order.forward_code:
            return False
        sites = {unit.site for unit in self.all if inner in self.models.tree(unit)}
        return any(self.order.may_precede(site, node, inner.trail[-1]) for site in sites) or any(
            self.order.may_precede(site, node, inner.trail[-1] if _comes_later(site, inner) else None)
            for site in self.sites_below(inner)
        )

    def is_inside_unit(self, node: ast.AST) -> bool:
        """Unlike `is_live`, false for a module that only holds units."""
        return any(
            is_sharded(value)
            or any(
                self.order.may_precede(unit.site, node, inner.trail[-1])
                for unit in self.all
                if isinstance(inner := core(value), Instance | Made)
                and not isinstance(core(unit), Part)
                and inner in self.models.tree(unit)
            )
            for value in self.flow.of(node)
        )

    def sites_below(self, module: Instance | Made) -> set[ast.Call]:
        sites = {unit.site for unit in only(Sharded, self.models.tree(module))}
        return {site for site in sites if site in self.sites and not self._does_nothing(site, module)}

    def _does_nothing(self, site: ast.Call, module: Instance | Made) -> bool:
        """Whether `site` is a `wrap` that ran while the module was being built, outside every `enable_wrap`."""
        if library.FSDP in self.kind_of(site) or self.context_round(site):
            return False
        is_part_of_building = not self.order.places([site]).isdisjoint(module.trail)
        return is_part_of_building and not any(
            map(self.context_round, [*module.trail, *self.order.places(module.trail[-1:])])
        )

    def context_round(self, node: ast.AST) -> list[ast.Call]:
        """The `enable_wrap` calls that the `with` statements round a node may enter."""
        items = (item for _, above in syntax.steps_up(node) if isinstance(above, ast.With) for item in above.items)
        return [call for item in items for call in self._contexts_in(self.flow.of(item.context_expr))]

    def _contexts_in(self, values: Values) -> list[ast.Call]:
        direct = {made.trail[0] for made in only(Made, values)}
        managers = self.order.reached_from(box.site for box in only(Box, values))
        return [call for call in self.contexts if call in direct or syntax.function_of(call) in managers]

    def is_ruled_out(self, node: ast.AST) -> bool:
        return self._is_known_sharded(node) is False

    def values_of(self, node: ast.AST) -> Values:
        """Without those that an enclosing test excludes."""
        values = self.flow.of(node)
        return set(filter(is_sharded, values)) if self._is_known_sharded(node) else values

    def _is_known_sharded(self, node: ast.AST) -> bool | None:
        """By standing in an arm of a test that it is sharded, or of the test that shards it."""
        for child, above in syntax.steps_up(node):
            if isinstance(above, ast.If | ast.IfExp) and child is not above.test:
                test, is_true = above.test, syntax.is_in_body(child, above)
                if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
                    test, is_true = test.operand, not is_true
                if self.asks_if_sharded(test) == syntax.text_of(node):
                    return is_true
                # The setting says nothing about the module on its way into the wrapper.
                if self._switches_sharding(test) and (not is_true or self.roots_in(node)):
                    return is_true
        return None

    def asks_if_sharded(self, test: ast.AST) -> str:
        """The text of `x` in `isinstance(x, FSDP)` or `hasattr(x, "clip_grad_norm_")`."""
        if not isinstance(test, ast.Call) or len(test.args) != 2:
            return ""
        asked = test.args[1]
        by_class = self.models.is_external(test.func, "isinstance") and Legacy(library.FSDP) in self.flow.of(asked)
        by_member = self.models.is_external(test.func, "hasattr") and getattr(asked, "value", None) in _ONLY_ON_FSDP
        return syntax.text_of(test.args[0]) if by_class or by_member else ""

    def _switches_sharding(self, test: ast.expr) -> bool:
        """Whether the test is a setting, such as `args.fsdp`, under which alone any unit is made."""
        name = syntax.dotted(test)
        if "." not in name and not name.isupper():
            return False
        direct = [site for site in self.sites if library.FSDP in self.kind_of(site)]
        return all(_stands_under(call, name) for call in [*direct, *self.contexts])


def _identity(unit: Sharded) -> tuple[ast.AST, object]:
    inner = core(unit)
    return unit.site, inner.trail[:1] if isinstance(inner, Instance) else inner.trail if isinstance(
        inner, Made
    ) else inner


def _comes_later(site: ast.Call, module: Instance | Made) -> bool:
    """Whether `site` adds a unit to a finished module, so that a newer module has none yet."""
    call = module.trail[-1]
    return syntax.function_of(call) is syntax.function_of(site) and syntax.end(call) < syntax.end(site)


def _receiver(site: ast.AST) -> ast.expr | None:
    attribute = site.func if isinstance(site, ast.Call) else site
    return attribute.value if isinstance(attribute, ast.Attribute) else None


def _stands_under(node: ast.AST, setting: str) -> bool:
    return any(
        syntax.dotted(above.test) == setting and syntax.is_in_body(child, above)
        for child, above in syntax.steps_up(node)
        if isinstance(above, ast.If | ast.IfExp)
    )
