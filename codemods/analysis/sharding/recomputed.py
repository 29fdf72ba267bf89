"""Where torch's FSDP cannot work with a reentrant checkpoint, which runs a backward pass of its own.

FSDP1 frees a unit's weights at the end of the first such pass that touches them, and raises when they are needed again.
`fully_shard` reduces the gradients of a unit inside a checkpoint once per backward, and loses those of a second run.
"""

import ast
import itertools

from codemods.analysis import reaching, syntax
from codemods.analysis.flow.values import Sharded, Value, core, layers, only
from codemods.analysis.order import loops_round
from codemods.analysis.review import quote
from codemods.analysis.sharding.context import Context
from codemods.report.catalog import held_back

_WITHOUT_GRADIENTS = ("torch.no_grad", "torch.inference_mode")


def review_checkpoints(context: Context) -> None:
    units, models = context.units, context.models
    fragile: set[ast.AST] = set()  # Where the units are made that may run only once in a step.
    for call in models.calls_of("checkpoint_wrapper"):
        for module in models.wrapped_by(call):
            inside = models.tree(core(module))
            own = [unit for unit in units.all if core(unit) == core(module) or _passes_through(unit, call)]
            if context.is_fsdp2:
                fragile.update(unit.site for unit in only(Sharded, inside))
            elif own:
                fragile.update(unit.site for unit in own)
            elif _is_inside_unit(context, call) and models.has_parameters(core(module)):
                message = "FSDP1 fails on a checkpoint that holds only some of a unit's weights"
                context.review.refuse(held_back.CHECKPOINT_IN_UNIT, call, message)
    if fragile and (node := _second_run(context, fragile)):
        message = f"{quote(node)} may run a checkpointed unit twice before one backward pass"
        context.review.doubt(held_back.CHECKPOINT_IN_UNIT, node, message)


def _passes_through(value: Value, call: ast.Call) -> bool:
    return any(layer.site is call for layer in layers(value))


def _is_inside_unit(context: Context, call: ast.Call) -> bool:
    """Whether what is checkpointed here may be among a unit's modules."""
    members = context.units.members
    if any(_passes_through(member, call) for member in members):
        return True
    return any(not context.models.tree(module).isdisjoint(members) for module in context.models.wrapped_by(call))


def _second_run(context: Context, fragile: set[ast.AST]) -> ast.AST | None:
    models, order = context.models, context.models.order
    backwards = order.places(call for call in models.calls if syntax.last_name(call.func) == "backward")

    def holds_unit(node: ast.AST) -> bool:
        networks = filter(models.is_network, context.flow.of(node))
        return any(unit.site in fragile for unit in only(Sharded, models.forest(networks)))

    runs = _with_gradients(context, [call for call in models.calls if holds_unit(call.func)]) - backwards
    root_runs = _with_gradients(context, context.units.forwards)
    uses = {getattr(run, "func", run): run in root_runs for run in runs}
    for node in [*models.every(ast.Name), *models.every(ast.Attribute), *models.every(ast.Call)]:
        if holds_unit(node) and _is_built_in(context, node):
            if _is_multiplied(node):
                return node
            if not isinstance(node, ast.Call):
                uses[node] = False
    ordered = sorted(uses, key=lambda node: (syntax.module_of(node).path, syntax.start(node)))
    for use in ordered:
        if _repeats_in_loop(use, backwards, is_root=uses[use]):
            return use
    for first, second in itertools.combinations(ordered, 2):
        is_same = (uses[first] and uses[second]) or _is_same_module(first, second)
        if is_same and _run_together(first, second, backwards):
            return second
    return None


def _with_gradients(context: Context, calls: list[ast.Call]) -> set[ast.AST]:
    """The calls, and those through which they are reached, up to where gradients are switched off."""
    found: set[ast.AST] = set()
    queue: list[ast.AST] = [*calls]
    for place in queue:
        function = syntax.function_of(place)
        switches = list(getattr(function, "decorator_list", []))
        for _, above in syntax.steps_up(place):
            switches += [item.context_expr for item in above.items] if isinstance(above, ast.With) else []
        is_off = any(syntax.qualified_name(getattr(each, "func", each)) in _WITHOUT_GRADIENTS for each in switches)
        if place not in found and not is_off:
            found.add(place)
            queue += context.flow.callers.get(function, ())
    return found


def _is_built_in(context: Context, node: ast.AST) -> bool:
    """Whether the module is put into a container, or under one more name."""
    above = syntax.parent(node)
    if isinstance(above, ast.Assign):
        return above.value is node
    if isinstance(above, ast.List | ast.Dict | syntax.Comprehension):
        return True
    call = syntax.call_taking(node)
    if call is None:
        return False
    results = set(filter(context.models.is_network, context.flow.of(call)))
    builds = bool(set(map(core, results)) - set(map(core, context.flow.of(node))))  # Wrapping gives the same module.
    return builds or syntax.last_name(call.func) in ("append", "add_module", "insert")


def _is_multiplied(node: ast.AST) -> bool:
    """`[block] * 3`, or `self.a = self.b = block`."""
    above = syntax.parent(node)
    return len(getattr(above, "targets", [])) > 1 or isinstance(syntax.parent(above), ast.BinOp)


def _repeats_in_loop(node: ast.AST, backwards: set[ast.AST], *, is_root: bool) -> bool:
    names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
    binders = [binding.node for name in names for binding in reaching.bindings_for(name)]
    for loop in loops_round(node):
        if any(syntax.contains(loop, backward) for backward in backwards):
            return False
        if is_root or not any(syntax.contains(loop, binder) for binder in binders):
            return True
    return False


def _is_same_module(first: ast.AST, second: ast.AST) -> bool:
    if isinstance(first, ast.Name) and isinstance(second, ast.Name):
        is_alike = bool(syntax.call_of(first)) == bool(syntax.call_of(second))
        return is_alike and not set(reaching.bindings_for(first)).isdisjoint(reaching.bindings_for(second))
    return syntax.text_of(first) == syntax.text_of(second)


def _run_together(first: ast.AST, second: ast.AST, backwards: set[ast.AST]) -> bool:
    function = syntax.function_of(first)
    if function is not syntax.function_of(second) or reaching.exclusive(first, second):
        return False
    own = (backward for backward in backwards if syntax.function_of(backward) is function)
    return not any(syntax.start(first) < syntax.end(backward) <= syntax.start(second) for backward in own)
