"""Go through the code that leads to and from each wrap, and record what it does."""

import ast
from collections.abc import Collection

from codemods.engine import attributes, calls, classes, expressions, modules, statements, syntax, variables
from codemods.engine.project import Project
from codemods.engine.reach import Reach
from codemods.engine.run import BudgetSpentError, Moment, Run
from codemods.engine.values import (
    Arguments,
    Class,
    Const,
    Container,
    Frame,
    Function,
    Legacy,
    Object,
    Opaque,
    Outside,
    Partial,
    Shard,
    Store,
    Unit,
    Value,
    Values,
    only,
    unknown_arguments,
)

_STEPS = 150_000
_STEPS_FOR_EACH_CHARACTER = 4  # Of the files that hold a wrap.


class Follower(Run):
    def __init__(self, reach: Reach, legacy: dict[ast.AST, str], budget: float, dead: Collection[ast.AST]) -> None:
        super().__init__(reach.project, legacy, budget)
        self.reach, self.is_complete = reach, False
        self._dead = dead
        self._entries: dict[Value, None] = {}

    def evaluate(self, node: ast.expr) -> Values:
        values: Values = {Legacy(self.legacy[node])} if node in self.legacy else expressions.evaluate(self, node)
        self.spend(1 + len(values) // 16)
        self.seen[node] |= values
        return values

    def execute(self, block: list[ast.stmt]) -> None:
        statements.execute(self, block)

    def call(self, callees: Values, arguments: Arguments, site: ast.AST) -> Values:
        return calls.call(self, callees, arguments, site)

    def call_method(self, receivers: Values, name: str, arguments: Arguments, site: ast.AST) -> Values:
        return attributes.call_method(self, receivers, name, arguments, site)

    def call_back(self, callback: Value) -> None:
        if isinstance(callback, Class) and callback.site not in self.reach.holders:
            return
        site = self.callbacks[callback]
        self.give_away(self.call({callback}, unknown_arguments(site), site), "return", site)

    @staticmethod
    def _is_method(function: Function) -> bool:
        is_static = "staticmethod" in function.decorators
        return (
            isinstance(function.frame.node, ast.ClassDef)
            and isinstance(function.node, ast.FunctionDef)
            and not is_static
        )

    def run_program(self) -> None:
        self.now = Moment(Frame(ast.Pass(), None))
        for module in self.reach.modules:
            variables.file_frame(self, module)
        # What nothing here calls, code outside the project may call, in any order.
        growth = None
        while growth != self.growth:
            growth = self.growth
            for entry in list(self._entries):
                self._enter(entry)
            while entries := self._next_entries():
                for entry in entries:
                    self._enter(entry)
            for callback in list(self.callbacks):
                self.call_back(callback)
        self.is_complete = True

    def _enter(self, entry: Value) -> None:
        self._entries[entry] = None
        site = _node_of(entry)
        result = self.call({entry}, unknown_arguments(site), site)
        if not isinstance(entry, Function) or entry.receiver is None:
            self.give_away(result, "return", site)

    def _next_entries(self) -> list[Value]:
        """Those that nothing names come first, so that what they call gets their arguments and no others."""
        found: list[Value] = []
        for node, function in self.functions.items():
            is_wanted = node in self.reach.holders and node not in self.results and node not in self._dead
            if is_wanted and not self._is_method(function):
                found.append(function)
        for cls, instances in self.instances.items():
            has_heirs = any(cls in other.bases for other in self.instances) if not instances else True
            if cls.site in self.reach.holders and not has_heirs:
                found.append(cls)
        found = [entry for entry in found if entry not in self._entries]
        unnamed = [entry for entry in found if not self._is_named(entry)]
        return unnamed or found[:1] or self._uncalled_methods() or self._uncalled_partials()

    def _is_named(self, entry: Value) -> bool:
        name = getattr(_node_of(entry), "name", "")
        return not name or any(name in module.reads or name in module.attributes for module in self.files)

    def _uncalled_methods(self) -> list[Value]:
        """A trainer's `save` must be rewritten even if nothing calls it yet. A module's own methods cannot be."""
        found: list[Value] = []
        for cls, instances in list(self.instances.items()):
            methods = [each for base in classes.lineage(cls) for each in only(Function, base.get())]
            methods = [each for each in methods if each.node not in self.results and each.node not in self._dead]
            if not methods:
                continue
            for instance in instances:
                is_concerned = not modules.is_module(instance) and leads_to_unit(instance)
                for method in methods:
                    if is_concerned or method.node in self.reach.holders:
                        found += classes.bound({method}, instance)
        return [method for method in found if method not in self._entries]

    def _uncalled_partials(self) -> list[Value]:
        idle = [partial for partial in self.partials if not partial.was_called]
        return [partial for partial in idle if only(Legacy, partial.callees)]


def _node_of(entry: Value) -> ast.AST:
    assert isinstance(entry, Function | Class | Partial)
    return entry.node if isinstance(entry, Function) else entry.site


def contents(value: Value) -> list[Value]:
    """A value, and all that can be reached from it."""
    found, seen = [value], {value}
    for each in found:
        inside: Values = set()
        if isinstance(each, Container | Object):
            inside = each.get()
        elif isinstance(each, Partial):
            inside = each.callees | each.arguments.everything()
        found += inside - seen
        seen |= inside
    return found


def leads_to_unit(value: Value) -> bool:
    for each in contents(value):
        if isinstance(each, Unit | Shard | Legacy):
            return True
        if isinstance(each, Object) and (each.units or each.path.startswith("fairscale.")):
            return True
    return False


def follow(
    project: Project, legacy: dict[ast.AST, str], seeds: list[ast.AST], dead: Collection[ast.AST], effort: int
) -> Follower:
    """`dead` are functions that could never have worked. `effort` multiplies the budget."""
    reach = Reach(project, seeds)
    size = sum(len(module.source.text) for module in {syntax.module_of(seed) for seed in seeds})
    budget: float = effort * (_STEPS + _STEPS_FOR_EACH_CHARACTER * size)
    while True:
        run = Follower(reach, legacy, budget, dead)
        try:
            run.run_program()
        except (BudgetSpentError, RecursionError):
            return run
        # Other code may fill a global that this code reads, or read one that it fills.
        missed = False
        for module, name in _shared_globals(run):
            for node in reach.add_name(module, name):
                missed |= syntax.module_of(node) not in run.files or not _has_run(run, node)
        if not missed:
            return run
        budget = run.budget


def _has_run(run: Follower, node: ast.AST) -> bool:
    function = syntax.function_of(node)
    return function in run.results or isinstance(function, ast.Module)


def _shared_globals(run: Follower) -> list[tuple[syntax.Module, str]]:
    options = {keyword for unit in run.units for keywords in unit.options.keywords.values() for keyword in keywords}

    def matters(value: Value) -> bool:
        if isinstance(value, Class):
            return any(matters(each) for each in value.get() if isinstance(each, Container | Object))
        if not isinstance(value, Store | Unit | Partial | Legacy):
            return False
        for each in contents(value):
            if isinstance(each, Container) and each in run.opened:
                is_options = any(not options.isdisjoint(keywords) for keywords in each.keywords.values())
                if is_options or not all(isinstance(item, Const | Opaque | Outside) for item in each.get() or [each]):
                    return True
        return leads_to_unit(value)

    found = []
    for module, frame in list(run.files.items()):
        for name, bindings in module.scope.bindings.items():
            is_rebound = any(syntax.scope_of(binding.node) is not module.scope for binding in bindings)
            is_read = is_rebound and any(read in run.seen for read in module.reads.get(name, []))
            values = [value for binding in bindings for value in frame.variables.get(binding.node, ())]
            if is_read or any(map(matters, values)):
                found.append((module, name))
    return found
