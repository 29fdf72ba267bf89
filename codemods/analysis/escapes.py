"""Where a value leaves the code that the analysis can read."""

import ast
import re
from collections.abc import Callable, Iterator

from codemods.analysis import syntax
from codemods.analysis.flow import library, vocabulary
from codemods.analysis.flow.values import (
    UNKNOWN,
    Box,
    Class,
    Const,
    External,
    Func,
    Instance,
    Legacy,
    Made,
    Method,
    Partial,
    Super,
    Value,
    Values,
)  # fmt: skip
from codemods.analysis.models import Models
from codemods.analysis.review import quote

_SHOWS = re.compile(r"p?print|format|debug|info|warn(ing)?|error|log|write|set_postfix|set_description|add_scalar")
_MODULE_METHODS = {"add_module", "register_module", "set_submodule", "append", "extend", "insert", "update", "__init__"}


def only_shows(call: ast.Call) -> bool:
    """Whether the call prints or logs its arguments."""
    return bool(_SHOWS.fullmatch(syntax.last_name(call.func)))


class Escapes:
    def __init__(self, models: Models) -> None:
        self._models, self._flow = models, models.flow
        self._contents: dict[Value, Values] = {}

    def contents(self, value: Value) -> Values:
        """The value, and what it holds if it is a container or an object other than a module."""
        if not isinstance(value, Box | Instance | Made) or self._models.is_network(value):
            return {value}
        if value not in self._contents:
            found: Values = {value}
            queue = list(found)
            for each in queue:
                if not self._models.is_network(each):
                    held = self._flow.get(each) if isinstance(each, Box) else self._models.fields(each)
                    queue += (fresh := held - found)
                    found |= fresh
            self._contents[value] = found
        return self._contents[value]

    def held_by(self, node: ast.AST) -> Values:
        return set().union(*map(self.contents, self._flow.of(node)))

    def of(
        self, is_tracked: Callable[[Value, ast.AST], bool], may_take: Callable[[Value, Value], bool]
    ) -> Iterator[tuple[ast.AST, Value, str]]:
        """Each place where a tracked value gets away, the value, and how. `may_take(callee, value)` allows a call."""
        for node, reason, callees in self._exits():
            for value in self.held_by(node):
                if is_tracked(value, node) and not (callees and all(may_take(callee, value) for callee in callees)):
                    yield node, value, reason
        for cls, instances in self._flow.instances.items():
            for instance in instances:
                is_open = instance.trail[0] is cls or self._flow.foreign_bases(cls)
                held = self.contents(instance) if is_open and not self._flow.is_module(instance) else ()
                reason = f"is kept in a `{cls.name}`, which code outside the project builds or extends"
                yield from ((cls, value, reason) for value in held if is_tracked(value, cls))

    def _exits(self) -> Iterator[tuple[ast.AST, str, Values]]:
        for call in self._models.calls:
            callees = {callee for callee in self._callees(call.func) if not self._is_followed(callee)}
            if callees and not only_shows(call):
                for argument in [*call.args, *(keyword.value for keyword in call.keywords)]:
                    yield argument, f"is passed to {quote(call.func)}", callees
            if self._models.is_external(call.func, "locals", "globals", "eval", "exec"):
                names = (
                    node for node in self._models.nodes_in([syntax.function_of(call)]) if isinstance(node, ast.Name)
                )
                yield from ((name, f"can be reached through {quote(call.func)}", set()) for name in names)
        for function in self._flow.passed_out:
            if isinstance(function, ast.Lambda):
                yield function.body, "is returned to code outside the project", set()
        for statement in self._models.every(ast.Return):
            function = syntax.function_of(statement)
            is_open = function in self._flow.uncalled or function in self._flow.passed_out
            if statement.value and is_open and function not in self._models.order.dormant:
                name = getattr(function, "name", "")
                yield statement.value, f"is returned by `{name}` to code outside the project", set()
        for assignment in self._models.every(ast.Assign):
            for target in assignment.targets:
                owners = self._flow.of(target.value) if isinstance(target, ast.Attribute | ast.Subscript) else set()
                is_item = isinstance(target, ast.Subscript)
                if any(self._is_opaque(owner, is_item) for owner in owners):
                    yield assignment.value, f"is stored in {quote(target)}", set()

    def _is_opaque(self, owner: Value, is_item: bool) -> bool:
        if is_item:
            return not isinstance(owner, Box | Const) and not self._flow.is_module(owner)
        return owner is UNKNOWN or isinstance(owner, External | Func)

    def _callees(self, node: ast.expr, depth: int = 0) -> Iterator[Value]:
        for callee in self._flow.of(node):
            if isinstance(callee, Partial) and callee.site.args and depth < 5:
                yield from self._callees(callee.site.args[0], depth + 1)
            else:
                yield callee

    def _is_followed(self, callee: Value) -> bool:
        if isinstance(callee, Class):
            return bool(self._flow.defined(callee.node, "__init__")) or not self._flow.foreign_bases(callee.node)
        if isinstance(callee, External):
            is_builder = bool(vocabulary.torch_layer(callee.path)) or library.is_launcher(callee.path)
            return is_builder or callee.path in library.FOLLOWED or callee.path in ("getattr", "setattr", "callable")
        if isinstance(callee, Method):
            owner = callee.receiver.receiver if isinstance(callee.receiver, Super) else callee.receiver
            if isinstance(owner, Instance) and callee.name == "__init__" and not self._flow.foreign_bases(owner.cls):
                return True
            return isinstance(owner, Box) or (self._flow.is_module(owner) and callee.name in _MODULE_METHODS)
        if isinstance(callee, Legacy):
            return callee.name in (*library.SHARDING_CALLS, "enable_wrap", "checkpoint_wrapper")
        return isinstance(callee, Func | Const) or self._models.is_network(callee)
