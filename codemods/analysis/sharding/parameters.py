"""Code that handles a sharded model's parameters, and the places where the model or its pieces leave the project."""

import ast
import re

from codemods.analysis import parameter_names, reaching, syntax
from codemods.analysis.escapes import only_shows
from codemods.analysis.flow import vocabulary
from codemods.analysis.flow.values import (
    Box,
    Const,
    External,
    Legacy,
    Made,
    Method,
    Param,
    Sharded,
    Value,
    core,
    layers,
    only,
)  # fmt: skip
from codemods.analysis.review import quote
from codemods.analysis.sharding.context import Context
from codemods.analysis.sharding.members import is_summoned
from codemods.report.catalog import attention, held_back

_SAME_FOR_SHARDS = {"requires_grad", "device", "is_cuda", "dtype"}
_MOVES = (
    *(ast.Assign, ast.AnnAssign, ast.Return, ast.Yield, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.IfExp, ast.Call),
    *(ast.keyword, ast.Starred, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp),
)
_SCHEDULE = re.compile(r"torch\.optim\.lr_scheduler\..*|transformers\.(.*\.)?get_\w*schedule\w*|timm\.scheduler\..*")
_SHARDING_NAMES = ("FullyShardedDataParallel", "wrap", "auto_wrap", "enable_wrap")


def review_parameters(context: Context) -> None:
    _review_escapes(context)
    _review_optimizer_order(context)
    for call in context.models.calls:
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        if receiver and syntax.last_name(call.func) == "named_parameters" and context.units.is_live(receiver):
            reads = parameter_names.name_reads(call)
            has_own_names = not context.options.may_be("flatten_parameters", True)
            if reads is None or not all(
                has_own_names and parameter_names.survives_wrappers(context.flow, r) for r in reads
            ):
                context.review.doubt(held_back.PARAMETERS_BY_HAND, call, "these parameters have other names in torch")
    for node, values in context.flow.evaluated() if not context.has_flat_shards else ():
        is_live = any(_is_live(context, parameter, node) for parameter in only(Param, values))
        if is_live and context.models.runs(node) and syntax.function_of(node) not in context.units.order.dormant:
            _review_use(context, node, syntax.parent(node))


def _is_live(context: Context, parameter: Param, node: ast.AST) -> bool:
    in_forward = syntax.function_of(parameter.site) in context.units.order.forward_code
    return not in_forward and not is_summoned(context, node) and context.units.is_live_value(parameter, node)


def _review_use(context: Context, node: ast.AST, above: ast.AST) -> None:
    call = syntax.call_taking(node)
    is_inspected = call is not None and context.models.is_external(call.func, "getattr", "hasattr", "setattr", "len")
    if (isinstance(above, _MOVES) and not is_inspected) or syntax.is_tested(node):
        return
    if isinstance(above, ast.Attribute):
        value = syntax.assigned_value(above)
        if above.attr in _SAME_FOR_SHARDS and isinstance(above.ctx, ast.Load):
            return
        if above.attr == "grad" and context.flow.of(value) == {Const(None)}:
            if context.forward_ran_since(node, "step", "backward") is False:
                return
        elif above.attr in ("numel", "nelement", "size") and _is_only_shown(context, above):
            context.review.note(attention.PARAMETER_COUNT, above, "this prints another number now")
            return
    context.review.doubt(held_back.PARAMETERS_BY_HAND, above, f"{quote(above)} works on a sharded parameter")


def _is_only_shown(context: Context, node: ast.AST, depth: int = 0) -> bool:
    if any(isinstance(above, ast.Call) and only_shows(above) for _, above in syntax.steps_up(node)):
        return True
    statement = syntax.statement_of(node)
    if isinstance(statement, ast.Return):
        callers = context.flow.callers.get(syntax.function_of(node), set()) if depth < 3 else set()
        return bool(callers) and all(_is_only_shown(context, caller, depth + 1) for caller in callers)
    target = syntax.assigned_to(statement.value) if isinstance(statement, ast.Assign) else None
    reads = reaching.reads_of(target) if isinstance(target, ast.Name) and depth < 3 else []
    return bool(reads) and all(_is_only_shown(context, read, depth + 1) for read in reads)


def _review_optimizer_order(context: Context) -> None:
    units = context.units
    for call in context.models.calls:
        for optimizer in only(Made, context.flow.of(call)):
            parameters = context.flow.parameters_of(optimizer) if optimizer.trail[0] is call else []
            if context.is_fsdp2 and optimizer.trail[0] is call and _mixes_parameters(context, call):
                context.review.doubt(held_back.PARAMETERS_BY_HAND, call, "sharded and plain parameters share a group")
            for parameter in parameters:
                roots = [unit for unit in only(Sharded, layers(parameter.owner)) if unit in units.roots]
                receiver = getattr(getattr(parameter.site, "func", None), "value", parameter.site)
                if roots:
                    _review_late_optimizer(context, parameter, roots[0])
                elif units.roots_in(receiver) or units.is_ruled_out(receiver):
                    continue
                elif core(parameter.owner) in units.members or (
                    context.is_fsdp2 and _is_live(context, parameter, call)
                ):
                    message = "the optimizer's parameters do not come from the sharded root"
                    context.review.doubt(held_back.OPTIMIZER_ORDER, parameter.site, message)


def _mixes_parameters(context: Context, call: ast.Call) -> bool:
    """On a GPU torch's optimizers work on whole lists, which must be all DTensors or none."""
    given = syntax.argument(call, 0, "params")
    for box in only(Box, context.escapes.held_by(given)) if given and context.optimizers_in(call) else ():
        held = context.flow.get(box)
        owners = {core(each.owner) for each in only(Param, held) if _is_live(context, each, call)}
        others = [each for each in only(Param, held) if core(each.owner) not in owners]
        if owners and (others or any(vocabulary.is_parameter(made.path) for made in only(Made, held))):
            return True
    return False


def _review_late_optimizer(context: Context, parameter: Param, root: Sharded) -> None:
    units = context.units
    for forward in units.forwards if context.is_fsdp2 else ():
        callee = forward.func.value if syntax.last_name(forward.func) == "forward" else forward.func  # type: ignore[attr-defined]
        if root in units.roots_in(callee) and units.order.may_precede(forward, parameter.site, root.site):
            line = syntax.start(forward)[0]
            context.review.doubt(
                held_back.OPTIMIZER_ORDER, parameter.site, f"the forward on line {line} may come first"
            )


def _review_escapes(context: Context) -> None:
    units = context.units

    def is_tracked(value: Value, node: ast.AST) -> bool:
        if syntax.function_of(node) in units.order.dormant or not context.models.runs(node):
            return False
        if isinstance(value, Param):
            return not context.has_flat_shards and _is_live(context, value, node)
        if isinstance(value, Legacy):
            return value.name in _SHARDING_NAMES
        if isinstance(value, Made) and not context.models.is_network(value):
            return value.path == "fairscale.enable_wrap" or (
                context.is_optimizer(value) and not context.has_flat_shards
            )
        return context.models.is_network(value) and not units.is_ruled_out(node) and units.is_live_value(value, node)

    for node, value, reason in context.escapes.of(is_tracked, _may_take):
        if isinstance(value, Param):
            context.review.doubt(held_back.PARAMETERS_BY_HAND, node, f"a sharded parameter {reason}")
        elif not _is_ddp_in_other_arm(context, node):
            subject = "the sharded model" if context.models.is_network(value) else quote(node)
            context.review.doubt(held_back.ESCAPES, node, f"{subject} {reason}")


def _is_ddp_in_other_arm(context: Context, node: ast.AST) -> bool:
    call = syntax.call_taking(node)
    is_ddp = call is not None and any(map(vocabulary.is_parallel_wrapper, context.flow.paths(call.func)))
    return is_ddp and any(reaching.exclusive(site, node) for site in context.units.sites)


def _may_take(callee: Value, value: Value) -> bool:
    path = callee.path if isinstance(callee, External) else ""
    method = callee.name if isinstance(callee, Method) else ""
    if isinstance(value, Param):
        return vocabulary.is_elementwise_optimizer(path) or method == "add_param_group"
    if isinstance(value, Made) and value.path.startswith("torch.optim."):
        receiver = callee.receiver if isinstance(callee, Method) else None
        is_scaler = isinstance(receiver, Made) and receiver.path.endswith("GradScaler")
        return is_scaler or method == "gather_full_optim_state_dict" or bool(_SCHEDULE.fullmatch(path))
    return False
