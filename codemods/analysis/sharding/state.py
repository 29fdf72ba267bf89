"""Saving and loading a sharded model and its optimizer."""

import ast

from codemods.analysis import one_rank, reaching, syntax
from codemods.analysis.changes import Member
from codemods.analysis.flow import vocabulary
from codemods.analysis.flow.values import Const, Made, Result, Value, core, is_sharded, only
from codemods.analysis.order import holds
from codemods.analysis.review import quote
from codemods.analysis.sharding.context import Context
from codemods.report.catalog import attention, held_back

_GATHER, _SHARD = "gather_full_optim_state_dict", "get_shard_from_optim_state_dict"
MODEL_METHODS = {"state_dict", "load_state_dict", "local_state_dict", "load_local_state_dict", _GATHER, _SHARD}
_OPTIMIZER_MEMBERS = {"step", "zero_grad", "param_groups", "defaults", "add_param_group"}


def review_model_method(context: Context, node: ast.Attribute) -> None:
    review, name, call = context.review, node.attr, syntax.call_of(node)
    if not context.units.roots_in(node.value) and (context.is_fsdp2 or context.units.is_inside_unit(node.value)):
        review.doubt(held_back.MEMBER, node, f"`{name}` of anything but the sharded root differs in torch")
        return
    rank_0_only = [context.options.may_be("state_dict_on_rank_0_only", wanted) for wanted in (True, False)]
    if not context.is_fsdp2 and (name == "load_state_dict" or (name == "state_dict" and not rank_0_only[0])):
        # FSDP1 clones the parameters, but hands out the buffers themselves.
        if name == "state_dict" and call and _has_buffers(context) and not _is_spent_at_once(context, call):
            review.changes.append(Member(call, "state_dict_fsdp1_copy"))
        return
    if call is None or not all(_is_model(context, value) for value in context.units.values_of(node.value)):
        review.refuse(held_back.MEMBER, node, f"{quote(node)} may also belong to something other than this model")
    elif name in ("load_state_dict", "load_local_state_dict"):
        if len(call.args) > 2 or {item.arg for item in call.keywords} - {"state_dict", "strict"}:
            review.refuse(held_back.MEMBER, call, "these arguments cannot be translated")
        review.changes.append(Member(call, "load" if context.is_fsdp2 else "load_fsdp1"))
    elif name in (_GATHER, _SHARD):
        if len(call.args) != 1 or call.keywords:
            review.refuse(held_back.OPTIMIZER_STATE, call, "these arguments cannot be translated")
        review.changes.append(Member(call, "gather_optimizer" if name == _GATHER else "same_state"))
        _review_optimizer_state(context, call)
    elif call.args or call.keywords or all(rank_0_only) or (rank_0_only[0] and not context.is_fsdp2):
        review.refuse(held_back.MEMBER, call, "torch's `get_model_state_dict` has no such arguments or options")
    elif name == "local_state_dict":
        _review_opaque_use(context, call)
        if one_rank.guard_of(context.models, call):
            review.refuse(held_back.MEMBER, call, "in torch, every rank must make this call")
        saved = "its shards as DTensors" if context.is_fsdp2 else "the whole model"
        review.note(attention.OLD_SHARD_FILES, call, f"each rank now gets {saved}")
        review.changes.append(Member(call, "local_state_dict" if context.is_fsdp2 else "state_dict_fsdp1"))
    else:
        template = "state_dict_on_rank_0" if rank_0_only[0] else "state_dict"
        # fairscale cloned every tensor. torch may hand out the model's own, which training would go on changing.
        review.changes.append(Member(call, template if _is_spent_at_once(context, call) else f"{template}_copy"))


def _has_buffers(context: Context) -> bool:
    paths = (path for path, _ in context.models.layer_paths(context.units.members))
    registers = any(syntax.last_name(call.func) in ("register_buffer", "Buffer") for call in context.models.calls)
    return registers or any(("Norm" in path and "LayerNorm" not in path) or "torchvision" in path for path in paths)


def _is_model(context: Context, value: Value) -> bool:
    """torch's functions take plain modules too, but strip the prefixes of DDP and `torch.compile`."""
    inner = core(value)
    is_prefixed = isinstance(inner, Made) and vocabulary.is_parallel_wrapper(inner.path)
    return value == Const(None) or (context.flow.is_module(value) and not is_prefixed)


def _is_spent_at_once(context: Context, node: ast.AST, depth: int = 0) -> bool:
    """Whether the weights cannot change while the result is in use."""
    units, statement = context.units, syntax.statement_of(node)
    changers = [
        *units.forwards,
        *(
            c
            for c in context.models.calls
            if syntax.last_name(c.func) == "load_state_dict"
            and isinstance(c.func, ast.Attribute)
            and units.roots_in(c.func.value)
        ),
    ]
    if not any(units.order.may_precede(node, changer) for changer in changers):
        return not _is_edited(context, node)
    calls = [above for _, above in syntax.steps_up(node) if isinstance(above, ast.Call)]
    copiers = ("torch.save", "safetensors.torch.save_file", "copy.deepcopy")
    if any(
        context.models.is_external(c.func, *copiers) or syntax.last_name(c.func) == "load_state_dict" for c in calls
    ):
        return True
    if isinstance(statement, ast.Return):
        callers = context.flow.callers.get(syntax.function_of(node), set())
        return bool(callers) and depth < 3 and all(_is_spent_at_once(context, each, depth + 1) for each in callers)
    target = syntax.assigned_to(statement.value) if isinstance(statement, ast.Assign) else None
    owner = syntax.scope_of(target).owner_of(target.id) if isinstance(target, ast.Name) else None
    if target is None or owner is None or owner.node is not syntax.function_of(node) or depth > 3:
        return False
    block, places = syntax.block_of(statement), units.order.places(changers)
    later = block[block.index(statement) + 1 :]
    for read in reaching.reads_of(target):
        index = next((index for index, each in enumerate(later) if syntax.contains(each, read)), None)
        if index is None or any(holds(each, places.__contains__) for each in later[: index + 1]):
            return False
        if not _is_spent_at_once(context, read, depth + 1):
            return False
    return True


def _is_edited(context: Context, call: ast.AST) -> bool:
    """Whether anything reaches for the tensors, which it may then change in place."""
    results = [node for node, values in context.flow.evaluated() if any(r.site is call for r in only(Result, values))]
    opened = (
        syntax.statement_of(node) for node in results if isinstance(syntax.parent(node), ast.Subscript | ast.Attribute)
    )
    return any(holds(each, _changes_in_place) for each in opened)


def _changes_in_place(node: ast.AST) -> bool:
    return isinstance(node, ast.AugAssign) or (isinstance(node, ast.Attribute) and node.attr.endswith("_"))


def review_optimizers(context: Context) -> None:
    gathers = any(syntax.last_name(call.func) in (_GATHER, _SHARD) for call in context.models.calls)
    for node in context.models.every(ast.Attribute):
        optimizers = context.optimizers_in(node.value)
        if optimizers and node.attr == "step" and context.is_fsdp2 and context.forward_ran_since(node, "backward"):
            context.review.doubt(held_back.OPTIMIZER_ORDER, node, "a forward before this step would keep old weights")
        if not optimizers or node.attr in _OPTIMIZER_MEMBERS or (context.has_flat_shards and not gathers):
            continue
        call = syntax.call_of(node)
        if node.attr not in ("state_dict", "load_state_dict") or call is None:
            context.review.doubt(held_back.OPTIMIZER_STATE, node, f"{quote(node)} is laid out differently in torch")
            continue
        roots = {each.owner for optimizer in optimizers for each in context.flow.parameters_of(optimizer)}
        model = context.at_hand(call, lambda each, roots=roots: _is_same_model(context, each, roots))  # type: ignore[misc]
        if not model or len(optimizers) < len(context.flow.of(node.value) - {Const(None)}):
            context.review.refuse(held_back.OPTIMIZER_STATE, call, "torch needs this optimizer's model here too")
        elif one_rank.guard_of(context.models, call):
            context.review.refuse(held_back.OPTIMIZER_STATE, call, "in torch, every rank must make this call")
        elif not all(is_sharded(root) for root in roots):
            context.review.refuse(held_back.OPTIMIZER_STATE, call, "this optimizer's model is not always sharded")
        context.review.changes.append(Member(call, f"optimizer_{node.attr}", model))
        _review_optimizer_state(context, call)


def _is_same_model(context: Context, node: ast.expr, roots: set[Value]) -> bool:
    return context.flow.of(node) - {Const(None)} == roots and len({core(root) for root in roots}) == 1


def _review_optimizer_state(context: Context, call: ast.Call) -> None:
    if context.options.has_own_group:
        context.review.refuse(held_back.OPTIMIZER_STATE, call, "torch gathers this state on the default process group")
    if syntax.last_name(call.func) != "load_state_dict":
        _review_opaque_use(context, call)
    if syntax.last_name(call.func) in ("state_dict", _GATHER):
        context.review.note(attention.OLD_SHARD_FILES, call, "rank 0 now gets the whole optimizer state, by name")


def _review_opaque_use(context: Context, call: ast.Call) -> None:
    """State in another format may be saved and loaded, but not looked into."""
    for node, values in context.flow.evaluated():
        above = syntax.parent(node)
        is_opened = isinstance(above, ast.Subscript | ast.Attribute) or getattr(above, "iter", None) is node
        if is_opened and Result(syntax.last_name(call.func), call) in values:
            context.review.doubt(held_back.OPTIMIZER_STATE, node, f"{quote(node)} is laid out differently in torch")
