"""Mistakes that the code had on fairscale too, and small differences that are no reason to hold back."""

import ast
import re
from collections.abc import Iterator

from codemods.analysis import one_rank, reaching, syntax
from codemods.analysis.flow import vocabulary
from codemods.analysis.flow.values import Box, Checkpointed, Made, Value, Values, Wrapped, core, only
from codemods.analysis.review import Remark, quote
from codemods.analysis.sharding.context import Context
from codemods.report.catalog import attention

_COLLECTIVES = {
    *("state_dict", "load_state_dict", "clip_grad_norm_", "summon_full_params", "gather_full_optim_state_dict"),
    "apply",
}


def mistakes(context: Context) -> Iterator[Remark]:
    units, models = context.units, context.models
    for call in models.calls:
        name = syntax.last_name(call.func)
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else call
        is_collective = call in units.forwards or (name in _COLLECTIVES and units.roots_in(receiver))
        is_shard = (name == "local_state_dict" and units.roots_in(receiver)) or (
            name == "state_dict" and context.optimizers_in(receiver)
        )
        if (
            (is_collective or is_shard)
            and not units.is_ruled_out(receiver)
            and (guard := one_rank.guard_of(models, call))
        ):
            kind = attention.ONE_RANK_ONLY if is_collective else attention.SHARD_SAVED_ALONE
            where = syntax.locate(guard)
            yield Remark(kind, call, f"only one rank reaches {quote(call)} (see {where.path.name}:{where.line})")
    yield from _blocks_that_never_trained(context)
    places = units.order.places(units.sites)
    loops: list[ast.For | ast.comprehension] = [*models.every(ast.For), *models.every(ast.comprehension)]
    for loop in loops:
        body = syntax.parent(loop) if isinstance(loop, ast.comprehension) else loop
        is_set = any(box.kind == "set" for box in only(Box, context.flow.of(loop.iter)))
        if is_set and not places.isdisjoint(ast.walk(body)):
            yield Remark(
                attention.SET_ORDER, loop.iter, f"modules are wrapped in the order of the set {quote(loop.iter)}"
            )


def _blocks_that_never_trained(context: Context) -> Iterator[Remark]:
    if not context.options.may_be("flatten_parameters", True):
        return
    roots = {root for call in context.units.forwards for root in context.units.roots_in(call.func)}
    own_units = {core(unit) for unit in context.units.all}
    for block in only(Checkpointed, {each for root in roots for each in _firsts(context, root.inner)}):
        if context.models.has_parameters(block) and core(block) not in own_units:
            yield Remark(attention.NEVER_TRAINED, block.site, "this block takes the model's input, and got no gradient")


def _firsts(context: Context, module: Value, depth: int = 0) -> Values:
    """The submodules that get a module's input as it is."""
    inner = core(module)
    nodes: list[ast.AST] = []
    if isinstance(inner, Made) and vocabulary.torch_layer(inner.path) == "Sequential":
        nodes = getattr(inner.trail[0], "args", [])[:1]
    for node in context.models.nodes_in(context.models.forwards({inner})):
        inputs = [item for item in node.args if isinstance(item, ast.Name)] if isinstance(node, ast.Call) else []
        if inputs and all(isinstance(b.node, ast.arg) for item in inputs for b in reaching.bindings_for(item)):
            nodes.append(getattr(node, "func", node))
    found = {value for node in nodes for value in context.flow.of(node) if context.flow.is_module(value)}
    return found.union(
        *(_firsts(context, each, depth + 1) for each in found if depth < 3 and not isinstance(each, Wrapped))
    )


def note_differences(context: Context) -> None:
    units, review, calls = context.units, context.review, context.models.calls
    for call in calls if not context.has_flat_shards else ():
        if _seeds_by_rank(context, call) and any(units.order.may_precede(call, site) for site in units.sites):
            review.note(attention.SEED_BY_RANK, call, "the model may be built from this seed")
    if not context.is_fsdp2:
        return
    texts = [module.source.text for module in context.flow.modules]
    names_gpu = any(
        re.search(r"""cuda:[{%]|["']cuda["'], *\w|\.(to|cuda)\((\w+\.)?(local_)?rank\)""", text) for text in texts
    )
    if names_gpu and units.sites and not any(re.search(r"set_device|CUDA_VISIBLE_DEVICES", text) for text in texts):
        review.note(attention.CURRENT_DEVICE, units.sites[0], "this unit computes on the current GPU")
    if context.options.may_offload and units.sites:
        review.note(attention.OFFLOADED_ACCUMULATION, units.sites[0], "gradients add up under offload")


def _seeds_by_rank(context: Context, call: ast.Call) -> bool:
    """A generator of its own does not count."""
    is_seed = re.search(r"(manual|set)_seed|seed_everything", syntax.last_name(call.func))
    is_global = isinstance(call.func, ast.Name) or bool(context.flow.paths(call.func))
    return bool(is_seed) and is_global and "rank" in "".join(map(syntax.text_of, call.args)).lower()
