"""Every use of a sharded model: rewritten, left as it is, or a reason to hold back."""

import ast
import itertools

from codemods.analysis import syntax
from codemods.analysis.changes import Member
from codemods.analysis.flow import library, vocabulary
from codemods.analysis.flow.values import (
    Class,
    Const,
    External,
    Func,
    Legacy,
    Made,
    Method,
    Param,
    Value,
    is_sharded,
    only,
)  # fmt: skip
from codemods.analysis.order import holds, statements_before
from codemods.analysis.review import quote
from codemods.analysis.sharding import state
from codemods.analysis.sharding.context import Context
from codemods.report.catalog import attention, held_back
from fs_compat._tables.options import BY_NAME

_HARMLESS = {"train", "eval", "training", "cuda", "parameters", "named_parameters"}
_BUILDING = {
    "children",
    "named_children",
    "get_submodule",
    "add_module",
    "append",
    "extend",
    "insert",
    "values",
    "items",
}
_FSDP1_HAS = {"forward", "apply", "no_sync", "clip_grad_norm_", "zero_grad", "rank", "world_size", "process_group"}
_FAIRSCALE_HAS = {*BY_NAME, "rank", "world_size", "params", "params_with_grad", "training_state", "has_full_params"}
_INTERNALS = {"__dict__", "__class__", "_parameters", "_modules"}
_ANY_MODULE = {"torch.nn.Module", "torch.nn.parallel.DistributedDataParallel", "torch.nn.DataParallel"}


def review_members(context: Context) -> None:
    units = context.units
    for node, _ in list(context.flow.evaluated()):
        if context.models.runs(node) and units.is_live(node) and not is_summoned(context, node):
            _review_use(context, node, syntax.parent(node))
    for node in context.models.forward_nodes(units.members):
        if isinstance(node, ast.Attribute) and node.attr in ("parameters", "named_parameters", "state_dict"):
            context.review.doubt(held_back.PARAMETERS_BY_HAND, node, "a forward sees other parameters under torch")


def is_summoned(context: Context, node: ast.AST) -> bool:
    """FSDP1 too shows whole parameters inside `summon_full_params`, although under other names."""
    items = (
        item
        for child, above in syntax.steps_up(node)
        if isinstance(above, ast.With) and child in above.body
        for item in above.items
    )
    is_inside = any(
        syntax.last_name(getattr(item.context_expr, "func", node)) == "summon_full_params" for item in items
    )
    above = syntax.last_name(syntax.parent(node))
    return is_inside and not context.is_fsdp2 and not above.startswith("named_") and "state_dict" not in above


def _review_use(context: Context, node: ast.AST, above: ast.AST) -> None:
    review, units = context.review, context.units
    if isinstance(above, ast.Attribute | ast.Subscript) and above.value is node and not isinstance(above.ctx, ast.Load):
        value = syntax.assigned_value(above)
        is_structure = value is None or any(
            context.flow.is_module(v) or _is_parameter(v) for v in context.flow.of(value)
        )
        if (is_structure and units.is_inside_unit(node)) or (context.is_fsdp2 and _is_wrapper(context, node)):
            review.doubt(held_back.MEMBER, above, f"{quote(above)} is set on a module that is sharded by then")
    elif isinstance(above, ast.Attribute):
        _review_attribute(context, above)
    elif call := syntax.call_of(node):
        is_inner = syntax.function_of(node) in units.order.forward_code
        is_rootless = not context.is_fsdp2 and not units.is_inside_unit(node)
        if not is_inner and not is_rootless and not units.roots_in(node):
            kind = held_back.MEMBER if units.is_inside_unit(node) else held_back.MODEL_SHAPE
            review.doubt(kind, call, f"{quote(node)} is called, but is not the root of the sharded model")
    elif (call := syntax.call_taking(node)) and call.args[:1] == [node]:
        _review_inspection(context, call, node)
    elif isinstance(above, ast.Compare) and context.is_fsdp2:
        sides = [context.flow.of(side) for side in [above.left, *above.comparators]]
        if all(any(map(context.flow.is_module, side)) for side in sides):
            review.doubt(held_back.MEMBER, above, "`fully_shard` returns the module that it was given")


def _is_wrapper(context: Context, node: ast.AST) -> bool:
    return any(map(is_sharded, context.flow.of(node)))


def _is_parameter(value: Value) -> bool:
    return isinstance(value, Param) or (isinstance(value, Made) and vocabulary.is_parameter(value.path))


def _review_inspection(context: Context, call: ast.Call, node: ast.AST) -> None:
    paths, second = context.flow.paths(call.func), call.args[1] if len(call.args) > 1 else call
    if "isinstance" in paths:
        classes = set(context.flow.unboxed(context.flow.of(second)))
        asks_for_wrapper = Legacy(library.FSDP) in classes
        asks_for_inner = only(Class, classes) or {c.path for c in only(External, classes)} - _ANY_MODULE
        differs = asks_for_inner if _is_wrapper(context, node) else asks_for_wrapper
        if differs and context.is_fsdp2 and not _wraps_what_it_asks_about(context, call):
            context.review.doubt(held_back.MEMBER, call, "under `fully_shard`, a unit and its module are one object")
    elif context.units.asks_if_sharded(call):
        context.review.changes.append(Member(call, "is_sharded" if context.is_fsdp2 else "is_sharded_fsdp1"))
    elif paths & {"getattr", "hasattr", "setattr"}:
        name = library.key_of(context.flow.of(second))
        is_building = not _is_wrapper(context, node) and not context.units.is_inside_unit(node)
        inner_has_it = isinstance(name, str) and all(
            context.flow.field(value, name) and not any(map(_is_parameter, context.flow.field(value, name)))
            for value in context.flow.of(node)
        )
        if not is_building and ("setattr" in paths or not inner_has_it or name in _FAIRSCALE_HAS):
            context.review.doubt(held_back.MEMBER, call, f"{quote(call)} may give another answer under torch")


def _wraps_what_it_asks_about(context: Context, call: ast.Call) -> bool:
    """`if isinstance(child, Block): wrap(child)` meets each child once, before it is a unit."""
    branch = syntax.parent(call)
    return isinstance(branch, ast.If | ast.IfExp) and any(syntax.contains(branch, site) for site in context.units.sites)


def _review_attribute(context: Context, node: ast.Attribute) -> None:
    name, call, values = node.attr, syntax.call_of(node), context.flow.of(node)
    is_wrapper = _is_wrapper(context, node.value)
    in_forward = syntax.function_of(node) in context.units.order.forward_code
    if name in _HARMLESS or (name in _FSDP1_HAS and not context.is_fsdp2 and (is_wrapper or name == "zero_grad")):
        return
    if name in state.MODEL_METHODS:
        state.review_model_method(context, node)
    elif name == "to" and call:
        paths = {path for item in [*call.args, *(k.value for k in call.keywords)] for path in context.flow.paths(item)}
        if syntax.keyword(call, "dtype") or any(map(vocabulary.is_dtype, paths)) or "dtype" in syntax.text_of(call):
            context.review.doubt(held_back.MEMBER, call, "this casts a model that is sharded by then")
    elif name == "zero_grad" and call:
        _review_zero_grad(context, node, call)
    elif context.units.roots_in(node.value) and name in ("forward", "no_sync", "clip_grad_norm_", "summon_full_params"):
        _review_root_method(context, node, call)
    elif name == "module" and is_wrapper:
        _review_unwrapping(context, node)
    elif not is_wrapper and (name in _BUILDING or _is_own_member(context, node)):
        return
    elif only(Method, values) or name in _INTERNALS or (is_wrapper and (name in _FAIRSCALE_HAS or name[0] == "_")):
        context.review.doubt(held_back.MEMBER, node, f"`{name}` of a sharded model means something else in torch")
    elif any(map(_is_parameter, values)) and syntax.last_name(syntax.parent(node)) not in ("device", "is_cuda"):
        context.review.doubt(held_back.PARAMETERS_BY_HAND, node, f"{quote(node)} is sharded by then")
    elif is_wrapper and in_forward and (only(Func, values) or any(map(context.flow.is_module, values))):
        context.review.doubt(held_back.MEMBER, node, f"{quote(node)} reaches into a unit that may not be gathered")


def _is_own_member(context: Context, node: ast.Attribute) -> bool:
    """Until a module is wrapped itself, the units that it holds do not affect its own parameters and buffers."""
    is_own = node.attr.startswith("register_") or any(isinstance(value, Made) for value in context.flow.of(node))
    return is_own and not context.units.is_inside_unit(node.value)


def _review_unwrapping(context: Context, node: ast.Attribute) -> None:
    """What is then done with the module is judged like any use of a sharded one."""
    if syntax.last_name(syntax.parent(node)) == "module" or not isinstance(syntax.parent(node), ast.Attribute):
        context.review.doubt(held_back.MEMBER, node, "`module` of a sharded model is another object in torch")
    if context.is_fsdp2:
        if not all(is_sharded(value) or value == Const(None) for value in context.units.values_of(node.value)):
            context.review.refuse(held_back.MEMBER, node, f"{quote(node.value)} is not always sharded")
        context.review.changes.append(Member(node, "unwrap"))


def _review_zero_grad(context: Context, node: ast.Attribute, call: ast.Call) -> None:
    """After a forward, `fully_shard` shows gathered parameters, whose shards would keep their gradients."""
    if context.forward_ran_since(call, "step", "backward") is False:
        return
    model = set(context.units.roots_in(node.value))

    def trains_whole_model(candidate: ast.expr) -> bool:
        optimizers = context.optimizers_in(candidate)
        owners = {parameter.owner for each in optimizers for parameter in context.flow.parameters_of(each)}
        return bool(model) and model <= owners and len(optimizers) == len(context.flow.of(candidate))

    if optimizer := context.at_hand(call, trains_whole_model):
        context.review.changes.append(Member(call, "zero_grad", optimizer))
    else:
        context.review.doubt(held_back.MEMBER, call, "after a forward this misses the shards; use the optimizer's")


def _is_always_reduced(context: Context, no_sync: ast.AST) -> bool:
    """Whether no `zero_grad` can come between this and the next step. It would not clear what `fully_shard` holds."""

    def is_step(statement: ast.AST) -> bool:
        return (
            isinstance(statement, ast.Expr) and syntax.last_name(getattr(statement.value, "func", statement)) == "step"
        )

    clears = [call for call in context.models.calls if syntax.last_name(call.func) == "zero_grad"]
    after_step = [call for call in clears if any(map(is_step, statements_before(call)))]
    # A `zero_grad` ahead of all loops runs before any backward.
    ahead = [call for call in clears if not context.units.order.may_precede(no_sync, call)]
    if len({*after_step, *ahead}) == len(clears):
        return True
    for child, _ in syntax.steps_up(no_sync):
        block = syntax.block_of(child) if isinstance(child, ast.stmt) else []
        rest = block[block.index(child) :] if isinstance(child, ast.stmt) else []
        between = list(itertools.takewhile(lambda statement: not is_step(statement), rest))
        if any(holds(each, lambda node: isinstance(node, ast.Continue) or node in clears) for each in between):
            return False
        if len(between) < len(rest):
            return True
    return False


def _review_root_method(context: Context, node: ast.Attribute, call: ast.Call | None) -> None:
    review, name = context.review, node.attr
    may_be_ddp = any(
        isinstance(value, Made) and vocabulary.is_parallel_wrapper(value.path)
        for value in context.units.values_of(node.value)
    )
    if name == "no_sync" and not may_be_ddp:
        template = "no_sync" if _is_always_reduced(context, node) else "always_sync"
        if template == "always_sync":
            review.note(attention.ALWAYS_SYNCS, node, "these gradients may be dropped before they are reduced")
        review.changes.append(Member(call or node, template if call else f"{template}_method"))
    elif call is None or name == "no_sync":
        review.refuse(held_back.MEMBER, node, f"{quote(node)} has no single spelling in torch")
    elif name == "forward":
        review.changes.append(Member(call, "call"))
    elif name == "summon_full_params":
        if context.is_fsdp2 or call.args or {item.arg for item in call.keywords} - {"recurse"}:
            review.refuse(held_back.NO_EQUIVALENT, call, "`fully_shard` cannot summon the whole parameters")
        review.changes.append(Member(call, "summon"))
    else:
        if context.forward_ran_since(call, "backward"):
            review.doubt(held_back.MEMBER, call, "after a forward, `fully_shard` shows parameters with no gradients")
        norm_type = syntax.argument(call, 1, "norm_type")
        is_euclidean = norm_type is None or getattr(norm_type, "value", None) == 2
        if context.options.may_offload or not is_euclidean or syntax.has_unpacking(call):
            review.changes.append(Member(call, "clip_shards"))
        else:
            review.changes.append(Member(call, "clip" if isinstance(syntax.parent(call), ast.Expr) else "clip_norm"))
