"""What a sharded model is made of: the things that torch refuses, or shards or casts differently."""

import ast
import re

from codemods.analysis import syntax
from codemods.analysis.flow import vocabulary
from codemods.analysis.flow.objects import decorators
from codemods.analysis.flow.values import (
    ACTIVATION,
    Box,
    Instance,
    Made,
    Param,
    Part,
    Sharded,
    Values,
    core,
    is_sharded,
    layers,
    only,
)  # fmt: skip
from codemods.analysis.order import runs_before
from codemods.analysis.outcomes import Target
from codemods.analysis.review import Review, quote
from codemods.analysis.sharding.options import Options
from codemods.analysis.sharding.units import Units
from codemods.report.catalog import held_back

_OVERRIDES = {
    *("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", "parameters"),
    *("named_parameters", "zero_grad", "__call__", "__getattr__", "reshard", "unshard"),
}
_NOT_FLOAT = re.compile(
    r"torch\.(bool|long|u?int\d*)\b|dtype=(int|bool)\b|\.(bool|long|int)\(\)|\b(randperm|randint)\("
)
_MAKES_FLOATS = {
    *("float", "double", "float32", "float64", "autocast", "zeros", "ones", "full", "empty", "eye", "rand", "randn"),
    *("linspace", "tensor", "from_numpy", "normal", "sin", "cos", "exp", "log", "FloatTensor", "Tensor"),
}
_KEEP_SHAPE = {"log", "exp", "sqrt", "float", "to", "clone", "detach", "cuda", "abs"}


def review_shape(units: Units, options: Options, target: Target, review: Review) -> None:
    models = units.models
    for site in units.sites:
        for node, message in models.unseen(site):
            review.doubt(held_back.UNSEEN_MODULE, node, message)
    for unit in units.all:
        _review_unit(units, unit, target, review)
    classes = models.classes(units.members)
    for cls in classes:
        for item in cls.body:
            if getattr(item, "name", "") in _OVERRIDES:
                review.doubt(held_back.MODEL_SHAPE, item, "torch's FSDP would call this override at other times")
    for field in only(Made, set().union(*map(models.fields, units.members))):
        call = field.trail[0]
        data = syntax.argument(call, 0, "data") if isinstance(call, ast.Call) else None
        if vocabulary.is_parameter(field.path) and data and _is_scalar(units, data):
            review.doubt(held_back.MODEL_SHAPE, call, "torch cannot shard a parameter with no dimensions")
    _review_ties(units, review)
    if target is Target.FSDP2:
        _review_class_names(units, review)
    if options.may_be("mixed_precision", True):
        _review_mixed_precision(units, target, review)


def _review_unit(units: Units, unit: Sharded, target: Target, review: Review) -> None:
    inner = core(unit)
    others = [layer for layer in only(Sharded, layers(unit.inner)) if "auto_wrap" not in units.kind_of(layer.site)]
    if others and not isinstance(inner, Part):
        review.doubt(held_back.MODEL_SHAPE, unit.site, "this module may be sharded already")
    if isinstance(inner, Made) and target is Target.FSDP2:
        if vocabulary.torch_layer(inner.path) in vocabulary.MODULE_CONTAINERS - {"Sequential"}:
            review.doubt(held_back.MODEL_SHAPE, unit.site, "`fully_shard` refuses a container that has no forward")
        if vocabulary.is_parallel_wrapper(inner.path):
            review.doubt(held_back.MODEL_SHAPE, unit.site, "this module is compiled or under DDP already")
    for forward in units.models.forwards({inner}):
        for output in only(Instance, units.flow.unboxed(units.flow.read(("return", forward)))):
            is_known = "dataclass" in decorators(output.cls) or units.flow.outside_bases(output.cls) - {"object"}
            if not is_known:
                review.doubt(held_back.MODEL_SHAPE, output.trail[0], "torch finds no tensors in this output object")


def _review_class_names(units: Units, review: Review) -> None:
    """`fully_shard` gives a unit a new class, derived from its own."""
    own = {core(unit) for unit in units.all}
    modules = units.members if only(Part, own) else own
    skipped = units.order.dormant | units.order.constructor_code
    for node, values in units.flow.evaluated():
        above, call = syntax.parent(node), syntax.call_taking(node)
        asks = syntax.last_name(above) == "__class__" or (call and units.models.is_external(call.func, "type"))
        if asks and not values.isdisjoint(modules) and syntax.function_of(node) not in skipped:
            is_shown = any(isinstance(outer, ast.Raise) for _, outer in syntax.steps_up(node))
            if not is_shown and (units.is_live(node) or syntax.function_of(node) in units.order.forward_code):
                review.doubt(held_back.MEMBER, above, "`fully_shard` changes the class of this module")


def _is_scalar(units: Units, data: ast.expr) -> bool:
    """Whether the expression surely has no dimensions. torch raises for any that is missed."""
    if isinstance(data, ast.BinOp):
        sides = [side for side in (data.left, data.right) if "torch" in ast.unparse(side) or isinstance(side, ast.Name)]
        tensors = [side for side in sides if not isinstance(side, ast.Name) or only(Made, units.flow.of(side))]
        return bool(tensors) and all(_is_scalar(units, side) for side in tensors)
    if isinstance(data, ast.Name):
        calls = (made.trail[0] for made in only(Made, units.flow.of(data)) if made.path.startswith("torch."))
        return any(
            isinstance(call, ast.Call) and not syntax.contains(call, data) and _is_scalar(units, call) for call in calls
        )
    if not isinstance(data, ast.Call):
        return False
    name, first = syntax.last_name(data.func), data.args[0] if data.args else None
    if name in ("tensor", "as_tensor"):
        return first is not None and not only(Box, units.flow.of(first))
    if name in _KEEP_SHAPE and isinstance(data.func, ast.Attribute):
        source = first if first and syntax.dotted(data.func.value) == "torch" else data.func.value
        return _is_scalar(units, source)
    is_empty_shape = isinstance(first, ast.List | ast.Tuple) and not first.elts
    return is_empty_shape or name == "scalar_tensor" or (name in ("sum", "mean", "norm") and first is None)


def _review_ties(units: Units, review: Review) -> None:
    """fairscale silently untied weights across units, and torch raises."""

    def owners(node: ast.expr) -> Values:
        return {core(value) for value in units.flow.of(node.value)} if isinstance(node, ast.Attribute) else set()

    def units_round(modules: Values) -> set[ast.AST]:
        return {unit.site for unit in units.inner if not modules.isdisjoint(units.models.tree(unit))}

    has_anonymous_units = any(isinstance(core(unit), Part) for unit in units.inner)
    for assignment in units.models.every(ast.Assign):
        target, source = assignment.targets[0], assignment.value
        is_tie = isinstance(target, ast.Attribute) and isinstance(source, ast.Attribute)
        held = units.flow.of(source)
        is_parameter = only(Param, held) or any(vocabulary.is_parameter(made.path) for made in only(Made, held))
        if is_tie and is_parameter and not owners(target).isdisjoint(units.members):
            direct = {core(unit) for unit in units.inner} & (owners(target) | owners(source))
            if direct or has_anonymous_units or units_round(owners(target)) != units_round(owners(source)):
                review.doubt(held_back.MODEL_SHAPE, assignment, "these weights may be tied across units")


def _review_mixed_precision(units: Units, target: Target, review: Review) -> None:
    for path, node in units.models.layer_paths(units.members):
        if vocabulary.keeps_statistics(path) or path.startswith("torchvision."):
            review.doubt(held_back.MIXED_PRECISION, node, "torch does not cast running statistics as fairscale did")
    classes = units.models.classes(units.members)
    for call in units.models.calls if target is Target.FSDP2 else ():
        name = syntax.last_name(call.func)
        if name in ("register_buffer", "Buffer") and not classes.isdisjoint(syntax.ancestors(call)):
            buffer = (
                syntax.argument(call, 1, "tensor") if name == "register_buffer" else syntax.argument(call, 0, "data")
            )
            if not _holds_no_floats(units, buffer or call) and not _is_only_compared(units, call):
                review.doubt(held_back.MIXED_PRECISION, call, "`fully_shard` does not cast this buffer")
    for unit in units.inner:
        if not any(unit in units.models.tree(root) for root in units.roots):
            review.doubt(held_back.MIXED_PRECISION, unit.site, "fairscale passed no gradient back through this unit")
    for call in units.forwards:
        inputs = [*call.args, *(keyword.value for keyword in call.keywords)]
        for item in inputs:
            held = set(units.flow.unboxed(units.flow.of(item)))
            is_trained = ACTIVATION in held or any(vocabulary.is_parameter(made.path) for made in only(Made, held))
            if is_trained and not _is_without_gradient(call):
                review.doubt(held_back.MIXED_PRECISION, item, f"fairscale passed no gradient back to {quote(item)}")
            if any("dataclass" in decorators(instance.cls) for instance in only(Instance, held)):
                review.doubt(held_back.MIXED_PRECISION, item, f"torch also casts the tensors inside {quote(item)}")


def _is_only_compared(units: Units, registration: ast.Call) -> bool:
    """Such as a causal mask of ones, read as `self.mask[:n, :n] == 0`."""
    name = getattr(registration.args[0], "value", None) if registration.args else None
    reads: list[ast.AST] = [node for node in units.models.every(ast.Attribute) if node.attr == name]
    for index, read in enumerate(reads):
        while isinstance(syntax.parent(read), ast.Subscript):
            reads[index] = read = syntax.parent(read)
    tests = [syntax.parent(read) for read in reads]
    return bool(tests) and all(isinstance(t, ast.Compare) and ast.unparse(t.comparators[0]) == "0" for t in tests)


def _holds_no_floats(units: Units, node: ast.expr) -> bool:
    if isinstance(node, ast.Name):
        origins = [made.trail[0] for made in only(Made, units.flow.of(node))]
        return bool(origins) and all(isinstance(call, ast.Call) and _holds_no_floats(units, call) for call in origins)
    text = ast.unparse(node)
    is_range = text.startswith("torch.arange(") and not re.search(r"\d\.|/|float", text)
    return isinstance(node, ast.Compare) or is_range or bool(_NOT_FLOAT.search(text) and "float" not in text)


def _is_without_gradient(node: ast.AST) -> bool:
    switches = {"no_grad", "inference_mode"}
    items = (item for _, above in syntax.steps_up(node) if isinstance(above, ast.With) for item in above.items)
    entered = {syntax.last_name(getattr(item.context_expr, "func", item.context_expr)) for item in items}
    return bool(switches & (entered | decorators(syntax.function_of(node))))


def inner_units_may_get_floats(units: Units) -> bool:
    """`fully_shard` casts the inputs of every unit, which changes nothing while all tensors are cast already."""
    nodes = units.models.forward_nodes(units.members)
    uses_autocast = any(syntax.last_name(call.func) == "autocast" for call in units.models.calls)
    attributes = (node for node in nodes if isinstance(node, ast.Attribute) and not syntax.is_annotation(node))
    constants = (value for module in units.members for value in only(Made, units.models.fields(module)))
    keeps_tensors = any(made.path.rpartition(".")[2] in _MAKES_FLOATS for made in constants)
    calls = [node for node in nodes if isinstance(node, ast.Call) and _may_call_unit(units, node)]
    passes_more = any(len(call.args) + len(call.keywords) > 1 or syntax.has_unpacking(call) for call in calls)
    places = units.order.places(calls)
    finals = units.models.forwards({core(root) for root in units.roots})

    def may_reach_unit(node: ast.AST) -> bool:
        """What the root's forward makes after its last call of a module, such as the loss, reaches no unit."""
        function = syntax.function_of(node)
        later = (place for place in places if syntax.function_of(place) is function)
        return function not in finals or any(runs_before(node, place) for place in later)

    return (
        uses_autocast
        or keeps_tensors
        or passes_more
        or any(n.attr in _MAKES_FLOATS and may_reach_unit(n) for n in attributes)
    )


def _may_call_unit(units: Units, call: ast.Call) -> bool:
    modules = [value for value in units.flow.of(call.func) if units.flow.is_module(value)]
    has_anonymous_units = any(isinstance(core(unit), Part) for unit in units.inner)
    return bool(modules) and (has_anonymous_units or any(map(is_sharded, units.models.forest(modules))))
