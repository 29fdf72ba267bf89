"""Whether a step may leave parameters without a gradient. When in doubt, it may."""

import ast

from codemods.analysis import reaching, syntax
from codemods.analysis.flow import vocabulary
from codemods.analysis.flow.objects import decorators
from codemods.analysis.flow.values import (
    Box,
    Func,
    Instance,
    Made,
    Part,
    Sharded,
    Value,
    core,
    is_sharded,
    only,
)
from codemods.analysis.sharding.units import Units

_DROP_GRADIENT = {
    *("detach", "data", "no_grad", "inference_mode", "item", "argmax", "argmin", "argsort", "topk", "multinomial"),
    *("long", "int", "bool", "append", "max", "min", "sort"),
}
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.While, ast.With, ast.Match, ast.Lambda, ast.Subscript)


class Unused:
    def __init__(self, units: Units) -> None:
        self.parameters = False  # Some of a unit's parameters may go unused.
        self.units: list[ast.AST] = []  # Classes in which a whole unit may.
        self._units, self._models, self._flow = units, units.models, units.flow
        self._has_anonymous_units = any(isinstance(core(unit), Part) for unit in units.inner)
        for cls in {instance.cls for instance in only(Instance, units.members)}:
            self._examine(Instance(cls, ()))
        if any(made.path.startswith("torchvision.") for made in only(Made, units.members)):
            self.parameters = True

    def _examine(self, module: Instance) -> None:
        forwards = [method.node for method in only(Func, self._flow.defined(module.cls, "forward"))]
        if not forwards:
            return
        nodes = list(self._models.nodes_in(self._always_run(forwards)))
        has_several_outputs = any(isinstance(node, ast.Return) and self._is_several(node.value) for node in nodes)
        is_cut = any(map(_may_drop_gradient, nodes)) or any(
            decorators(function) & _DROP_GRADIENT for function in self._always_run(forwards)
        )
        for name in self._flow.keys(module.cls):
            held = set(self._flow.unboxed(self._flow.read((module.cls, name))))
            if not any(map(self._models.has_parameters, held)):
                continue
            uses = [n for n in nodes if (syntax.dotted(n) == f"self.{name}" if name else _is_iterated_self(n))]
            is_used = any(map(_is_certain, uses))
            if is_used and not has_several_outputs and not is_cut:
                continue
            below = self._models.forest(value for value in held if self._flow.is_module(value))
            if not all(map(self._is_only_units, held)):
                self.parameters = True
            is_skippable = only(Sharded, below) and not (
                is_used and any(_is_on_trunk(use) or _feeds_every_output(use) for use in uses)
            )
            if is_skippable or (self._has_anonymous_units and not is_used):
                self.units.append(module.cls)
        uses_own = any(syntax.dotted(node) == "super" or syntax.dotted(node) == "self.weight" for node in nodes)
        own_layers = {vocabulary.torch_layer(base) for base in self._flow.outside_bases(module.cls)}
        if own_layers - {"", "Module", *vocabulary.MODULE_CONTAINERS} and not uses_own:
            self.parameters = True

    def _always_run(self, forwards: list[syntax.Function]) -> list[ast.AST]:
        found: list[ast.AST] = [*forwards]
        for function in found:
            for node in self._models.nodes_in([function]):
                if isinstance(node, ast.Call) and _is_certain(node):
                    methods = (m.node for m in only(Func, self._flow.of(node.func)) if isinstance(m.receiver, Instance))
                    found += [method for method in dict.fromkeys(methods) if method not in found]
        return found

    def _is_several(self, value: ast.expr | None) -> bool:
        items = (
            value.elts
            if isinstance(value, ast.Tuple | ast.List)
            else value.values
            if isinstance(value, ast.Dict)
            else None
        )
        if items is not None:
            return sum(not isinstance(item, ast.Constant) for item in items) > 1
        results = self._flow.of(value)
        is_helper = isinstance(value, ast.Call) and not only(Instance, results)
        return not is_helper and any(isinstance(result, Box | Instance) for result in results)

    def _is_only_units(self, value: Value) -> bool:
        """A `wrap` leaves the bare module among the values too."""
        if is_sharded(value) or any(core(unit) == core(value) for unit in self._units.inner):
            return True
        if isinstance(value, Made) and vocabulary.torch_layer(value.path) in vocabulary.MODULE_CONTAINERS:
            return all(map(self._is_only_units, self._models.children(value)))
        return not self._models.has_parameters(value)


def _may_drop_gradient(node: ast.AST) -> bool:
    """Whether a result may be looked at or set aside here, and not passed on."""
    if isinstance(node, ast.Compare):
        names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
        origins = [binding.node for name in names for binding in reaching.bindings_for(name)]
        is_on_inputs = all(isinstance(origin, ast.arg) and origin.arg != "self" for origin in origins)
        return not is_on_inputs and not syntax.is_tested(node) and not isinstance(syntax.parent(node), ast.Assert)
    return syntax.last_name(node) in _DROP_GRADIENT


def _is_iterated_self(node: ast.AST) -> bool:
    return syntax.dotted(node) == "super" or (
        syntax.dotted(node) == "self" and not isinstance(syntax.parent(node), ast.Attribute)
    )


def _is_certain(node: ast.AST) -> bool:
    """Whether every run of the function evaluates `node` and makes use of the result."""
    above = syntax.parent(node)
    if isinstance(above, ast.Attribute) and not syntax.call_of(above):
        return False  # It takes one piece of the module.
    if isinstance(above, ast.Call) and syntax.last_name(above.func) == "enumerate":
        node, above = above, syntax.parent(above)
    if isinstance(above, ast.For) and above.iter is node:
        names = [name for name in ast.walk(above.target) if isinstance(name, ast.Name)]
        leaves = any(isinstance(inner, ast.Break | ast.Continue | ast.Return) for inner in ast.walk(above))
        if leaves or not any(syntax.call_of(read) and _is_certain(read) for read in reaching.reads_of(names[-1])):
            return False
    for child, outer in syntax.steps_up(node):
        is_result_of_call = isinstance(outer, ast.Subscript) and isinstance(child, ast.Call)
        if (isinstance(outer, _BRANCHES) and not is_result_of_call) or isinstance(outer, ast.Expr):
            return False
        if isinstance(outer, ast.For | syntax.Comprehension) and not _runs_over_modules(outer):
            return False
    function, statement = syntax.function_of(node), syntax.statement_of(node)
    returns = (inner for inner in ast.walk(function) if isinstance(inner, ast.Return) and inner is not statement)
    if any(syntax.end(inner) < syntax.start(node) for inner in returns):
        return False
    targets = [
        name for target in getattr(statement, "targets", []) for name in ast.walk(target) if isinstance(name, ast.Name)
    ]
    return not targets or any(_is_passed_on(read) for name in targets for read in reaching.reads_of(name))


def _runs_over_modules(loop: ast.For | syntax.Comprehension) -> bool:
    """Any other loop may run too few times."""
    source = loop.iter if isinstance(loop, ast.For) else loop.generators[0].iter
    if isinstance(source, ast.Call) and syntax.last_name(source.func) == "enumerate" and source.args:
        source = source.args[0]
    return isinstance(loop, ast.For) and syntax.dotted(source).partition(".")[0] == "self"


def _is_passed_on(read: ast.Name) -> bool:
    steps = [above for _, above in syntax.steps_up(read)]
    return not any(isinstance(above, ast.If | ast.IfExp) for above in steps) or isinstance(
        syntax.statement_of(read), ast.Return
    )


def _feeds_every_output(use: ast.AST) -> bool:
    """As in `logits = self.head(x)` ... `return logits, loss_of(logits)`."""

    def names(node: ast.AST) -> set[str]:
        return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)} - {"self"}

    nodes = sorted(ast.walk(syntax.function_of(use)), key=syntax.start)
    derived: set[str] = set()
    for assignment in (node for node in nodes if isinstance(node, ast.Assign)):
        if syntax.contains(assignment, use) or names(assignment.value) & derived:
            derived |= names(assignment.targets[0])
    results = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
    outputs = [each for result in results for each in getattr(result, "elts", getattr(result, "values", [result]))]
    return all(
        isinstance(each, ast.Constant) or syntax.contains(each, use) or names(each) & derived for each in outputs
    )


def _is_on_trunk(use: ast.AST) -> bool:
    """Whether the result goes back into the variable that fed it, as in `x = block(x)`, so all outputs need it."""
    statement = syntax.statement_of(use)
    assignments = [node for node in ast.walk(statement) if isinstance(node, ast.Assign)]
    return any(
        {n.id for n in ast.walk(assignment.targets[0]) if isinstance(n, ast.Name)}
        & {n.id for n in ast.walk(assignment.value) if isinstance(n, ast.Name)}
        for assignment in assignments
    )
