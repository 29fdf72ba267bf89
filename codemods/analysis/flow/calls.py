"""Calls of the project's own functions and classes, and the record of who calls whom."""

import ast
import collections
import dataclasses

from codemods.analysis import syntax
from codemods.analysis.flow.objects import Objects, decorators
from codemods.analysis.flow.values import (
    UNKNOWN,
    Arguments,
    Box,
    Func,
    Instance,
    Made,
    Value,
    Values,
    core,
    only,
    with_core,
)  # fmt: skip
from codemods.analysis.syntax import Function

_LONGEST_TRAIL = 4


class Calls(Objects):
    def __init__(self) -> None:
        super().__init__()
        self.callers: dict[ast.AST, set[ast.AST]] = collections.defaultdict(set)
        self.callees: dict[ast.AST, set[ast.AST]] = collections.defaultdict(set)  # By calling function.
        self.instances: dict[ast.ClassDef, set[Instance]] = collections.defaultdict(set)
        self.passed_out: set[ast.AST] = set()  # Functions that code outside the project may call.

    def run(self, function: Func, arguments: Arguments, site: ast.AST) -> Values:
        node = function.node
        self.callers[node].add(site)
        self.callees[syntax.function_of(site)].add(node)
        if function.receiver is not None:
            arguments = dataclasses.replace(arguments, positional=[{function.receiver}, *arguments.positional])
        self.bind_parameters(node, arguments, site)
        returned = self.read(("return", node))
        if not _keeps_things(node):
            # A helper that wraps and returns gives each caller its own module, not those of the other callers.
            received = {core(v) for parameter in parameters(node) for v in self.read(parameter)}
            strangers = received - {core(value) for value in arguments.everything()}
            returned = {v for v in returned if not (self.is_module(v) and core(v) in strangers)}
        return {self._returned_by(value, node, site) for value in returned}

    def _returned_by(self, value: Value, function: Function, site: ast.AST) -> Value:
        inner = core(value)
        if not isinstance(inner, Instance | Made) or len(inner.trail) >= _LONGEST_TRAIL or site in inner.trail:
            return value
        if syntax.function_of(inner.trail[-1]) is not function or not self.is_module(inner) or _keeps_things(function):
            return value
        return with_core(value, dataclasses.replace(inner, trail=(*inner.trail, site)))

    def bind_parameters(self, node: Function, arguments: Arguments, site: ast.AST) -> None:
        spec = node.args
        ordered = [*spec.posonlyargs, *spec.args]
        for index, parameter in enumerate([*ordered, *spec.kwonlyargs]):
            by_position = index < len(ordered)
            if by_position and index < len(arguments.positional):
                self.write(parameter, arguments.positional[index])
                continue
            unsure = arguments.more_named | (arguments.more_positional if by_position else set())
            self.write(parameter, arguments.named.get(parameter.arg, unsure))
            if parameter.arg not in arguments.named or _unpacks_keywords(site):
                self.write(parameter, self.read(("default", parameter)))
        if spec.vararg:
            rest = arguments.more_positional.union(*arguments.positional[len(ordered) :])
            self.write(spec.vararg, [self.box(spec.vararg, rest)])
        if spec.kwarg:
            box = Box(spec.kwarg, "dict")
            self.write(spec.kwarg, [box])
            for name in arguments.named.keys() - {parameter.arg for parameter in parameters(node)}:
                self.put(box, name, arguments.named[name])
            if arguments.more_named:
                self.put(box, None, arguments.more_named)

    def construct(self, cls: ast.ClassDef, arguments: Arguments, site: ast.AST) -> Instance:
        instance = Instance(cls, (site,))
        self.instances[cls].add(instance)
        self.run_method(instance, "__init__", arguments, site)
        for index, name in enumerate(self.dataclass_fields(cls)):
            self.put(cls, name, arguments.get(index, name) | arguments.more_named)
        self.run_method(instance, "__post_init__", Arguments(), site)
        if not self.defined(cls, "__init__") and self.is_module(instance):
            self.adopt(instance, {value for value in self.unboxed(arguments.everything()) if self.is_module(value)})
        return instance

    def run_method(self, instance: Instance, name: str, arguments: Arguments, site: ast.AST) -> Values:
        methods = only(Func, self.defined(instance.cls, name))
        return set().union(*(self.run(Func(method.node, instance), arguments, site) for method in methods))

    def pass_out(self, function: Func, site: ast.AST) -> None:
        self.passed_out.add(function.node)
        self.run(function, anything(), site)

    def read_attribute(self, value: Value, name: str, node: ast.AST) -> Values:
        found = self.attribute(value, name, node)
        for getter in only(Func, found):
            if getter.receiver and decorators(getter.node) & {"property", "cached_property", "setter"}:
                found = (found - {getter}) | self.run(getter, Arguments(), node)
        return found


def anything() -> Arguments:
    return Arguments(more_positional={UNKNOWN}, more_named={UNKNOWN})


def parameters(node: Function) -> list[ast.arg]:
    return [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]


def _unpacks_keywords(site: ast.AST) -> bool:
    """A key of a `**dict` may be absent, so that the default applies too."""
    return isinstance(site, ast.Call) and syntax.has_unpacking(site)


def _keeps_things(node: Function) -> bool:
    """Whether the function stores something where a later call, or other code, can find it."""
    if "_keeps" not in vars(node):
        own = syntax.inner_scope(node)
        stores = (n for n in ast.walk(node) if isinstance(n, ast.Attribute | ast.Subscript))
        heads = {_head(store) for store in stores if isinstance(store.ctx, ast.Store)}
        vars(node)["_keeps"] = bool(own.declared) or any(name == "self" or name not in own.bindings for name in heads)
    return bool(vars(node)["_keeps"])


def _head(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return syntax.last_name(node)
