"""The trees of modules that the project builds, and the code that runs in their forward."""

import ast
import functools
from collections.abc import Iterable, Iterator

from codemods.analysis import syntax
from codemods.analysis.flow import vocabulary
from codemods.analysis.flow.evaluator import Flow
from codemods.analysis.flow.values import (
    UNKNOWN,
    External,
    Func,
    Instance,
    Legacy,
    Made,
    Part,
    Partial,
    Value,
    Values,
    Wrapped,
    core,
    only,
)  # fmt: skip
from codemods.analysis.order import Order
from codemods.analysis.review import quote


class Models:
    def __init__(self, flow: Flow, dead: set[ast.AST]) -> None:
        """`dead` holds the functions that could never have worked."""
        self.flow, self.order, self._dead = flow, Order(flow), dead
        self._trees: dict[Value, Values] = {}

    def runs(self, node: ast.AST) -> bool:
        return not self._dead or self._dead.isdisjoint(syntax.ancestors(node))

    def every(self, kind: type[syntax.Node]) -> list[syntax.Node]:
        return [node for node in self.flow.every(kind) if self.runs(node)]

    @functools.cached_property
    def calls(self) -> list[ast.Call]:
        return self.every(ast.Call)

    def calls_of(self, *names: str) -> list[ast.Call]:
        """The calls of a legacy name, directly or through `partial`."""
        return [call for call in self.calls if any(name in names for name, _ in self.legacy_callees(call.func))]

    def legacy_callees(
        self, node: ast.expr, via: tuple[ast.Call, ...] = ()
    ) -> Iterator[tuple[str, tuple[ast.Call, ...]]]:
        """Each legacy name that an expression may call, with the `partial` calls round it, innermost first."""
        for value in self.flow.of(node):
            if isinstance(value, Legacy):
                yield value.name, via
            elif isinstance(value, Partial) and value.site not in via and value.site.args:
                yield from self.legacy_callees(value.site.args[0], (value.site, *via))

    def wrapped_by(self, site: ast.Call) -> Values:
        return self.flow.read(("wraps", site))

    def is_network(self, value: Value) -> bool:
        return self.flow.is_module(value) or (isinstance(value, Made) and vocabulary.is_parallel_wrapper(value.path))

    def fields(self, value: Value) -> Values:
        if not isinstance(value, Instance | Made):
            return set()
        return set(self.flow.unboxed(self.flow.get(self.flow.store_of(value))))

    def children(self, value: Value) -> Values:
        if isinstance(value, Wrapped | Part):
            return {value.inner if isinstance(value, Wrapped) else value.owner}
        return {field for field in self.fields(value) if self.is_network(field)}

    def tree(self, root: Value) -> Values:
        """A module and all that it may hold. The tree of a `Part` is that of its owner."""
        if root not in self._trees:
            queue = list(found := {root})
            for value in queue:
                queue += (fresh := self.children(value) - found)
                found |= fresh
            self._trees[root] = found
        return self._trees[root]

    def forest(self, roots: Iterable[Value]) -> Values:
        return set().union(*map(self.tree, roots))

    def classes(self, modules: Values) -> set[ast.ClassDef]:
        return {cls for instance in only(Instance, modules) for cls in self.flow.lineage(instance.cls)}

    def forwards(self, modules: Values) -> set[ast.AST]:
        found = (self.flow.defined(instance.cls, "forward") for instance in only(Instance, modules))
        return {method.node for methods in found for method in only(Func, methods)}

    def nodes_in(self, functions: Iterable[ast.AST]) -> Iterator[ast.AST]:
        return (
            node for function in functions for node in syntax.walk(function) if syntax.function_of(node) is function
        )

    def forward_nodes(self, modules: Values) -> list[ast.AST]:
        return list(self.nodes_in(self.order.reached_from(self.forwards(modules))))

    def layer_paths(self, modules: Values) -> Iterator[tuple[str, ast.AST]]:
        """The external classes of the modules, each with a place to point at."""
        for value in modules:
            if isinstance(value, Made):
                yield value.path, value.trail[0]
            elif isinstance(value, Instance):
                yield from ((base, value.cls) for base in self.flow.outside_bases(value.cls))

    def has_parameters(self, value: Value) -> bool:
        if isinstance(value, Made) and vocabulary.is_parameter(value.path):
            return True
        parts = self.tree(value) if self.flow.is_module(value) else set()
        layers = [path for path, _ in self.layer_paths(parts) if vocabulary.torch_layer(path) != "Module"]
        layers = [path for path in layers if vocabulary.torch_layer(path) not in vocabulary.MODULE_CONTAINERS]
        fields: Values = set().union(*map(self.fields, parts))
        has_own = any(vocabulary.is_parameter(made.path) for made in only(Made, fields))
        return has_own or not all(map(vocabulary.has_no_parameters, layers))

    def unseen(self, site: ast.Call) -> Iterator[tuple[ast.AST, str]]:
        """The modules wrapped at `site`, or run by them, whose code the project does not hold."""
        wrapped = self.wrapped_by(site)
        modules = self.forest(wrapped)
        if not wrapped or any(not self.is_network(core(value)) for value in modules):
            yield site, "the module that is wrapped here cannot be traced to its class"
        for value in modules:
            if isinstance(value, Instance | Made) and self.is_network(value):
                place = value.cls if isinstance(value, Instance) else value.trail[0]
                if any(self._is_foreign(item) for item in self.flow.items(value)) and self._is_container(value):
                    yield place, "this holds a module that cannot be traced to its class"
        for node in self.forward_nodes(modules):
            if isinstance(node, ast.Call) and _may_be_submodule(node.func):
                callees = self.flow.of(node.func)
                if any(self._is_foreign(core(callee)) for callee in callees):
                    yield node, f"{quote(node.func)} cannot be traced to its class"

    def _is_container(self, value: Instance | Made) -> bool:
        return isinstance(value, Made) or not self.flow.defined(value.cls, "forward")

    def _is_foreign(self, value: Value) -> bool:
        if isinstance(value, Made):
            return not self.is_network(value) and not vocabulary.is_parameter(value.path)
        return value is UNKNOWN

    def is_external(self, node: ast.AST, *paths: str) -> bool:
        return any(External(path) in self.flow.of(node) for path in paths)


def _may_be_submodule(callee: ast.expr) -> bool:
    """`self.layer(x)`, `layer(x)` or `self.layers[i](x)`, unlike a tensor's method."""
    return not isinstance(callee, ast.Attribute) or syntax.dotted(callee.value) == "self"
