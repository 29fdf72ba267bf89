"""What a checkpointed module may do that torch's recomputation treats differently from fairscale's."""

import ast

from codemods.analysis import reaching, syntax
from codemods.analysis.flow import vocabulary
from codemods.analysis.flow.values import ACTIVATION, PLAIN, Box, Const, Instance, Made, Values, core, only
from codemods.analysis.models import Models
from codemods.analysis.review import Review, quote
from codemods.report.catalog import held_back

_UNREPEATABLE = ("random.", "numpy.random.", "torch.is_grad_enabled")
_MUTATORS = {"append", "extend", "add", "update", "pop", "insert"}


def review_recomputation(models: Models, site: ast.Call, review: Review) -> None:
    modules = models.forest(models.wrapped_by(site))
    for node, message in models.unseen(site):
        review.doubt(held_back.UNSEEN_MODULE, node, message)
    for path, node in models.layer_paths(modules):
        tracks = isinstance(node, ast.Call) and syntax.keyword(node, "track_running_stats")
        if models.may_be_true(tracks.value) if tracks else vocabulary.keeps_statistics(path) or "torchvision" in path:
            review.doubt(held_back.RUNNING_STATISTICS, node, f"this {path.rpartition('.')[2]} is checkpointed")
    for node in models.nodes_in(models.order.reached_from(_constructors(models, modules))):
        if isinstance(node, ast.Call) and "spectral_norm" in syntax.last_name(node.func):
            review.doubt(held_back.RUNNING_STATISTICS, node, "this spectral norm is checkpointed")
    for node in models.forward_nodes(modules):
        if not _could_not_run(models, node):
            _review_forward_node(models, node, review)
    for forward in models.forwards({core(value) for value in models.wrapped_by(site)}):
        for node in models.nodes_in([forward]):
            if isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple):
                for item in node.value.elts:
                    if hides_activation(models, item):
                        review.doubt(held_back.LOST_GRADIENT, item, f"{quote(item)} is returned inside a container")


def hides_activation(models: Models, node: ast.expr) -> bool:
    values = models.flow.of(node)
    return ACTIVATION not in values and ACTIVATION in models.flow.unboxed(set(only(Box, values)))


def _constructors(models: Models, modules: Values) -> list[ast.AST]:
    return [item for cls in models.classes(modules) for item in cls.body if getattr(item, "name", "") == "__init__"]


def _review_forward_node(models: Models, node: ast.AST, review: Review) -> None:
    if isinstance(node, ast.Call):
        if syntax.keyword(node, "generator") or any(p.startswith(_UNREPEATABLE) for p in models.flow.paths(node.func)):
            review.doubt(held_back.RECOMPUTES_DIFFERENTLY, node, f"{quote(node)} runs in a checkpointed forward")
        elif syntax.last_name(node.func) == "batch_norm":
            review.doubt(held_back.RUNNING_STATISTICS, node, "this batch norm is checkpointed")
        elif isinstance(node.func, ast.Attribute) and _is_state(models, node.func.value):
            name = node.func.attr
            if name in _MUTATORS or name == "register_buffer" or (name.endswith("_") and not name.endswith("__")):
                review.doubt(held_back.RECOMPUTES_DIFFERENTLY, node, f"{quote(node)} changes a checkpointed module")
    elif (
        isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store) and _is_state(models, node)
    ):
        value = syntax.assigned_value(node)
        values = models.flow.of(value)
        if isinstance(syntax.parent(node), ast.AugAssign) or _is_tested_nearby(node):
            review.doubt(held_back.RECOMPUTES_DIFFERENTLY, node, f"a checkpointed forward changes {quote(node)}")
        elif not (value and all(each is PLAIN or isinstance(each, Const) for each in values)):
            if _is_read(models, node) and not (value and _is_detached(value)):
                review.doubt(held_back.LOST_GRADIENT, node, f"{quote(node)} is stored, and had no gradient")
            elif value and syntax.text_of(node) in syntax.text_of(value):
                review.doubt(held_back.RECOMPUTES_DIFFERENTLY, node, f"a checkpointed forward updates {quote(node)}")


def _is_state(models: Models, node: ast.expr) -> bool:
    """Whether an expression is part of an object that outlives the call, or of a global."""
    is_field = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    if not isinstance(node, ast.Name):
        return False
    if is_field and any(isinstance(binding.node, ast.arg) for binding in reaching.bindings_for(node)):
        return getattr(syntax.function_of(node), "name", "") != "__init__" and node.id != "ctx"
    made_at = (
        v.site if isinstance(v, Box) else v.trail[0]
        for v in models.flow.of(node)
        if isinstance(v, Box | Made | Instance)
    )
    forward_code = models.order.forward_code | {syntax.function_of(node)}
    return any(syntax.function_of(place) not in forward_code and _outlives(models, node, place) for place in made_at)


def _outlives(models: Models, name: ast.Name, origin: ast.AST) -> bool:
    """Of what was made outside every forward, input tensors do not count: changing one in place never worked."""
    values = models.flow.of(name)
    in_constructor = syntax.function_of(origin) in models.order.constructor_code
    return in_constructor or any(isinstance(value, Box | Instance) for value in values)


def _is_detached(value: ast.expr) -> bool:
    """Whether a chain of methods and attributes passes one that drops the gradient."""
    while isinstance(value, ast.Call | ast.Attribute):
        if isinstance(value, ast.Attribute) and value.attr in vocabulary.WITHOUT_GRADIENT:
            return True
        value = value.func if isinstance(value, ast.Call) else value.value
    return False


def _is_read(models: Models, target: ast.expr) -> bool:
    """Whether anything but the storing function itself may read the attribute."""
    if not isinstance(target, ast.Attribute):
        return True
    home = syntax.function_of(target)
    reads = [n for n in models.flow.every(ast.Attribute) if n.attr == target.attr and isinstance(n.ctx, ast.Load)]
    by_name = any(node.value == target.attr for node in models.flow.every(ast.Constant))
    return (
        by_name
        or not reads
        or any(syntax.function_of(n) is not home or syntax.end(n) < syntax.end(target) for n in reads)
    )


def _is_tested_nearby(target: ast.expr) -> bool:
    """A cache that is filled once sends the recomputation down another branch."""
    tests = (above.test for _, above in syntax.steps_up(target) if isinstance(above, ast.If))
    return any(syntax.text_of(target) in syntax.text_of(test) for test in tests)


def _could_not_run(models: Models, node: ast.AST, depth: int = 0) -> bool:
    """fairscale's first pass has no gradients, so a branch that hooks one of its tensors always raised there."""
    for child, above in syntax.steps_up(node):
        if isinstance(above, ast.If) and child in above.body and any(map(_hooks_local_tensor, above.body)):
            return True
    function = syntax.function_of(node)
    callers = models.flow.callers.get(function, set())
    if depth > 2 or not callers or getattr(function, "name", "") == "forward":
        return False
    return all(_could_not_run(models, caller, depth + 1) for caller in callers)


def _hooks_local_tensor(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute) or call.func.attr != "register_hook":
        return False
    tensor = call.func.value
    return isinstance(tensor, ast.Name) and not any(isinstance(b.node, ast.arg) for b in reaching.bindings_for(tensor))
