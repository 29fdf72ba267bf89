"""What may run before what, judged by the call graph and by the order of statements."""

import ast
import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Set

from codemods.analysis import reaching, syntax
from codemods.analysis.flow.evaluator import Flow
from codemods.analysis.flow.values import Instance

Routes = dict[ast.AST, set[ast.AST]]  # Function -> the places in it from which a node is reached.


class Order:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._routes: dict[tuple[ast.AST, bool], Routes] = {}

    def _module_methods(self, *names: str) -> set[ast.AST]:
        classes = (cls for cls in self._flow.every(ast.ClassDef) if self._flow.is_module(Instance(cls, ())))
        methods = (item for cls in classes for item in cls.body if isinstance(item, ast.FunctionDef))
        return {method for method in methods if not names or method.name in names}

    def _reached_only_from(self, entries: set[ast.AST]) -> set[ast.AST]:
        found = self.reached_from(entries)
        while outside := {
            function
            for function in found - entries
            if any(syntax.function_of(site) not in found for site in self._flow.callers[function])
        }:
            found -= outside
        return found

    @functools.cached_property
    def forward_code(self) -> set[ast.AST]:
        """The functions that run only as part of a module's forward."""
        return self._reached_only_from(self._module_methods("forward") | self.dormant) - self.dormant

    @functools.cached_property
    def constructor_code(self) -> set[ast.AST]:
        return self._reached_only_from(self._module_methods("__init__") | self.dormant) - self.dormant

    @functools.cached_property
    def dormant(self) -> set[ast.AST]:
        """Modules' methods that nothing calls. They cannot run unless the module leaves the project."""
        unused = self._flow.uncalled & self._module_methods()
        return self._reached_only_from(unused - self._module_methods("forward", "train"))

    def reached_from(self, functions: Iterable[ast.AST]) -> set[ast.AST]:
        queue = list(found := set(functions))
        for function in queue:
            queue += (fresh := self._flow.callees.get(function, set()) - found)
            found |= fresh
        return found

    def routes(self, node: ast.AST, *, within_constructors: bool = False) -> Routes:
        if (node, within_constructors) not in self._routes:
            routes: Routes = collections.defaultdict(set)
            queue = [node]
            for place in queue:
                function = syntax.function_of(place)
                is_limit = within_constructors and getattr(function, "name", "") == "__init__"
                if function not in routes and not is_limit:
                    queue += self._flow.callers.get(function, ())
                routes[function].add(place)
            self._routes[node, within_constructors] = dict(routes)
        return self._routes[node, within_constructors]

    def places(self, nodes: Iterable[ast.AST]) -> set[ast.AST]:
        """The nodes, and every call through which one of them is reached."""
        return {place for node in nodes for places in self.routes(node).values() for place in places}

    def may_precede(self, first: ast.AST, second: ast.AST, unless_between: ast.AST | None = None) -> bool:
        """`unless_between` makes a new object: what ran before it concerned another one."""
        inside = syntax.function_of(second) in self.constructor_code
        earlier, later = (self.routes(node, within_constructors=inside) for node in (first, second))
        renewals = self.routes(unless_between) if unless_between else {}
        shared = earlier.keys() & later.keys()
        return (not shared and not inside and not self._is_built_first(second)) or any(
            runs_before(one, other, renewals.get(function, set()))
            for function in shared
            for one in earlier[function]
            for other in later[function]
        )

    def _is_built_first(self, node: ast.AST) -> bool:
        return getattr(syntax.function_of(node), "name", "") == "__init__"


def runs_before(first: ast.AST, second: ast.AST, renewals: Set[ast.AST] = frozenset()) -> bool:
    """For two places in one function."""

    def before(one: ast.AST, other: ast.AST) -> bool:
        return syntax.end(one) < syntax.end(other) and not reaching.exclusive(one, other)

    renewed_in_time = {each for each in renewals if each is second or before(each, second)}
    if before(first, second) and not any(before(first, each) for each in renewed_in_time):
        return True
    loops = set(loops_round(first)) & set(loops_round(second))
    return any(all(loop not in loops_round(each) for each in renewed_in_time) for loop in loops)


def loops_round(node: ast.AST) -> Iterator[ast.AST]:
    for child, above in syntax.steps_up(node):
        if isinstance(above, syntax.Loop | syntax.Comprehension) and child is not getattr(above, "iter", None):
            yield above


def statements_before(node: ast.AST) -> Iterator[ast.stmt]:
    """Backwards from `node`, up to the start of its loop or function."""
    for child, above in syntax.steps_up(node):
        if isinstance(child, ast.stmt):
            block = syntax.block_of(child)
            yield from reversed(block[: block.index(child)])
        if isinstance(above, syntax.Loop):
            return


def holds(statement: ast.AST, wanted: Callable[[ast.AST], bool]) -> bool:
    return any(map(wanted, ast.walk(statement)))
