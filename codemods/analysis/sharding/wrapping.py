"""`enable_wrap`, `wrap` and `auto_wrap`, and what each of fairscale's sharding names becomes."""

import ast

from codemods.analysis import syntax
from codemods.analysis.changes import AutoWrapCall, CastRootInputs, UseHelper, UseTorchName
from codemods.analysis.flow import library
from codemods.analysis.flow.calls import parameters
from codemods.analysis.flow.values import Func, Legacy, Made, Partial, layers, only
from codemods.analysis.references import Reference
from codemods.analysis.review import quote
from codemods.analysis.sharding import shape
from codemods.analysis.sharding.context import Context
from codemods.analysis.sharding.literals import Literal
from codemods.report.catalog import held_back

_DEFAULT_POLICY = "default_auto_wrap_policy"
NAMES = {*library.SHARDING_CALLS, "enable_wrap", _DEFAULT_POLICY}
NO_CONTEXT = "there is no `enable_wrap` among the files joined to this one"
_SIZE_OPTIONS = {"min_num_params", "force_leaf_modules", "exclude_wrap_modules"}


def review_contexts(context: Context) -> None:
    units, review = context.units, context.review
    for site in units.sites if not units.contexts else ():
        if library.FSDP not in units.kind_of(site):
            review.doubt(held_back.WRAP_CONTEXT, site, NO_CONTEXT)
    for call in units.contexts:
        entered = (context.flow.of(item.context_expr) for item in context.models.every(ast.withitem))
        if not any(made.trail[0] is call for values in entered for made in only(Made, values)):
            review.doubt(held_back.WRAP_CONTEXT, call, "no `with` statement enters this context")
        if call.args:
            review.refuse(held_back.WRAP_CONTEXT, call, "torch's `enable_wrap` takes only keywords")
    for node in context.models.every(ast.Attribute):
        if node.attr == "wrapper_config":
            review.refuse(held_back.WRAP_CONTEXT, node, "torch's `wrap` does not read `wrapper_config`")
    for cls in context.models.every(ast.ClassDef):
        for binding in syntax.inner_scope(cls).bindings.get("wrapper_config", []):
            review.refuse(held_back.WRAP_CONTEXT, binding.node, "torch's `wrap` does not read `wrapper_config`")
    for call in context.models.calls if units.contexts else ():
        if context.flow.paths(call.func) & {
            "torch.distributed.fsdp.wrap.wrap",
            "torch.distributed.fsdp.wrap.enable_wrap",
        }:
            review.doubt(held_back.WRAP_CONTEXT, call, "torch's own context is in use too, and the two would meet")


def rename(context: Context, references: list[Reference], sharder: str) -> None:
    """`sharder` is the name that takes the place of FSDP where it is called."""
    auto_wrap = _review_auto_wrap(context)
    for reference in references:
        name, node = reference.name, reference.node
        if name == library.FSDP:
            name = "FSDPModule" if context.is_fsdp2 and _is_used_as_class(context, node) else sharder
        elif name == "auto_wrap":
            name = auto_wrap
            if not syntax.call_of(node):
                context.review.refuse(held_back.DYNAMIC_NAME, node, "`auto_wrap` is not called directly")
        elif name == _DEFAULT_POLICY:
            name = "size_based_auto_wrap_policy"
            _review_default_policy(context, node)
        use = UseHelper if name in ("shard", auto_wrap) else UseTorchName
        context.review.changes.append(use(node, reference, name))
    direct = {reference.node for reference in references}
    for alias, values in context.flow.evaluated() if context.is_fsdp2 else ():
        if Legacy(library.FSDP) in values and alias not in direct and _is_used_as_class(context, alias):
            context.review.refuse(held_back.DYNAMIC_NAME, alias, f"{quote(alias)} stands for FSDP as a class")


def _is_used_as_class(context: Context, node: ast.AST) -> bool:
    if syntax.is_annotation(node):
        return True
    if isinstance(syntax.parent(node), ast.Tuple | ast.BinOp):
        node = syntax.parent(node)
    call = syntax.call_taking(node)
    return call is not None and context.models.is_external(call.func, "isinstance", "issubclass", "typing.cast")


def _review_default_policy(context: Context, node: ast.expr) -> None:
    call = syntax.call_taking(node)
    is_partial = call is not None and context.models.is_external(call.func, "functools.partial")
    is_plain = call is not None and len(call.args) == 1 and {item.arg for item in call.keywords} <= _SIZE_OPTIONS
    if syntax.call_of(node) or isinstance(syntax.parent(node), ast.Attribute) or (is_partial and not is_plain):
        context.review.refuse(held_back.NO_EQUIVALENT, node, "torch's size policy takes other arguments")


def _review_auto_wrap(context: Context) -> str:
    """Return the helper that stands in for `auto_wrap`."""
    units, review, kinds = context.units, context.review, set()
    for site in (site for site in units.sites if "auto_wrap" in units.kind_of(site)):
        policy = syntax.argument(site, 1, "auto_wrap_policy") or _policy_of_context(context, site)
        policies = context.flow.of(policy) if policy else {Legacy(_DEFAULT_POLICY)}
        callees = {c for p in policies for c in (context.flow.of(p.site.args[0]) if isinstance(p, Partial) else [p])}
        is_custom = bool(callees) and all(isinstance(callee, Func) for callee in callees)
        if not is_custom and callees != {Legacy(_DEFAULT_POLICY)}:
            review.refuse(held_back.WRAP_CONTEXT, policy or site, "this policy cannot be traced to one function")
        if any(
            "module_is_root" not in [p.arg for p in parameters(f.node)] and not f.node.args.kwarg
            for f in only(Func, callees)
        ):
            review.refuse(held_back.WRAP_CONTEXT, policy or site, "this policy has the signature of an older release")
        kinds.add(is_custom)
        is_wrapped_again = any(layer.site is site for unit in units.all for layer in layers(unit.inner))
        is_root = any(unit.site is site for unit in units.roots)
        if is_root and context.is_fsdp2 and not _is_known_to_be_wrapped(context, site):
            review.doubt(held_back.MODEL_SHAPE, site, "the policy may leave the root itself unwrapped")
        review.changes.append(AutoWrapCall(site, policy, not is_wrapped_again or is_root))
    for literal in context.options.literals:
        has_policy = "auto_wrap_policy" in literal.entries
        if has_policy and literal.node not in [*units.contexts, *units.sites]:
            review.refuse(held_back.WRAP_CONTEXT, literal.node, "the policy is kept among the options")
    if len(kinds) > 1:
        review.refuse(held_back.WRAP_CONTEXT, units.sites[0], "size policies and the project's own are mixed")
    return "auto_wrap_by_function" if True in kinds else "auto_wrap"


def _policy_of_context(context: Context, site: ast.Call) -> ast.expr | None:
    """torch's context has no policy, so it moves to the call."""
    near = context.units.context_round(site)
    given = [
        item.value for call in near or context.units.contexts if (item := syntax.keyword(call, "auto_wrap_policy"))
    ]
    if given and (len(near) != 1 or syntax.function_of(near[0]) is not syntax.function_of(site)):
        context.review.refuse(held_back.WRAP_CONTEXT, site, "the policy is given far from this call")
    return given[0] if given else None


def _is_known_to_be_wrapped(context: Context, site: ast.Call) -> bool:
    """Code that calls a method which only FSDP has would have raised otherwise."""
    uses = (node for node in context.models.every(ast.Attribute) if node.attr in ("clip_grad_norm_", "no_sync"))
    return any(unit.site is site for node in uses for unit in context.units.roots_in(node.value))


def review_casting(context: Context) -> set[Literal]:
    """Return the options whose policy must not cast inputs, since fairscale cast them at the root alone."""
    units, options = context.units, context.options
    inner_sites, root_sites = ([*dict.fromkeys(unit.site for unit in some)] for some in (units.inner, units.roots))
    inner = options.precision_literals(inner_sites)
    dtypes = {entry.text if entry else "" for entry in options.entries("compute_dtype")}
    is_uniform = len(dtypes) == 1 and all(options.precision_literals([site]) for site in units.sites)
    if not context.is_fsdp2 or not inner or (is_uniform and not shape.inner_units_may_get_floats(units)):
        return set()
    for site in root_sites:
        shared = options.precision_literals([site]) & inner
        is_direct = units.kind_of(site) == {library.FSDP} and not any(
            via for _, via in context.models.legacy_callees(site.func)
        )
        if shared and site in inner_sites:
            if options.may_be("mixed_precision", True):
                context.review.doubt(held_back.MIXED_PRECISION, site, "this call makes both the root and inner units")
        elif shared and is_direct:
            context.review.changes.append(CastRootInputs(site))
        elif len(shared) == 1 and syntax.function_of(next(iter(shared)).node) is syntax.function_of(site):
            context.review.changes.append(CastRootInputs(site, options.settings_of(next(iter(shared)))))
        elif shared and options.may_be("mixed_precision", True):
            context.review.doubt(
                held_back.MIXED_PRECISION, site, "the root shares its precision options with inner units"
            )
    return inner
