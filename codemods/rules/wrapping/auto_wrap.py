"""`auto_wrap` becomes a helper, which takes its policy as an argument since torch's context holds none."""

import ast

from codemods.analysis.changes import EditArguments, UseHelper
from codemods.engine import syntax
from codemods.engine.run import Use
from codemods.engine.values import Container, Function, Keyword, Legacy, Object, Partial, Unit, Value, only
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit, is_root
from codemods.rules.registry import Example, checks

_DEFAULT_POLICY = Legacy("default_auto_wrap_policy")
_SIZE_OPTIONS = {"min_num_params", "force_leaf_modules", "exclude_wrap_modules"}
_POLICY = "auto_wrap_policy"


@checks()
def auto_wrap(audit: Audit) -> None:
    calls = {use.node: use for use in audit.run.calls_of("auto_wrap")}
    for reference in audit.references:
        call = syntax.call_of(reference.node)
        if reference.name == "auto_wrap" and call is not None and call in calls:
            audit.changes.append(UseHelper(reference.node, reference, _rewrite_call(audit, call, calls[call])))
        elif reference.name == "auto_wrap":
            audit.refuse(held_back.DYNAMIC_NAME, reference.node, "`auto_wrap` is not called directly")
    for use in audit.run.calls_of(_DEFAULT_POLICY.name):
        if use.node not in calls:
            audit.refuse(held_back.NO_EQUIVALENT, use.node, "torch's size policy takes other arguments")


def _rewrite_call(audit: Audit, call: ast.Call, use: Use) -> str:
    """Return the helper's name."""
    policy, inserted = syntax.argument(call, 1, _POLICY), None
    if policy is None:
        policy = _policy_of_context(audit, call, use)
        inserted = "policy", policy or "$size_based_auto_wrap_policy"
    roots = [unit for unit in audit.run.units if unit.site is call and unit.module in use.given(0, "module")]
    # The caller wraps the root, and torch refuses to shard one module twice.
    added = {"wrap_root": "False"} if roots and all(unit.is_superseded for unit in roots) else {}
    audit.changes.append(EditArguments(call, {_POLICY: "policy"}, second=inserted, added=added))
    if not added and audit.is_fsdp2 and any(map(is_root, roots)) and not _must_be_wrapped(audit, roots):
        audit.doubt(held_back.MODEL_SHAPE, call, "the policy may leave the root itself unwrapped")

    policies = audit.run.seen[policy] if policy else {_DEFAULT_POLICY}
    if all(map(_is_by_size, policies)):
        return "auto_wrap"
    if not all(map(_has_todays_signature, policies)):
        audit.refuse(held_back.WRAP_CONTEXT, policy or call, "this is no size policy, nor has it today's signature")
    return "auto_wrap_by_function"


def _policy_of_context(audit: Audit, call: ast.Call, use: Use) -> ast.expr | None:
    keywords: set[Keyword] = set()
    for context in only(Object, use.moment.contexts):
        for options in only(Container, context.get("options")):
            keywords |= options.keywords.get(_POLICY, set())
    for keyword in keywords:
        is_near = isinstance(syntax.parent(keyword.place), ast.withitem) and len(keywords) == 1
        if is_near and syntax.function_of(keyword.place) is syntax.function_of(call):
            return keyword.value
        audit.refuse(held_back.WRAP_CONTEXT, call, "the policy is given far from this call")
    return None


def _must_be_wrapped(audit: Audit, roots: list[Unit]) -> bool:
    """Code that calls a method which only FSDP has would have raised otherwise."""
    return any(use.subject in roots for name in ("clip_grad_norm_", "no_sync") for use in audit.calls_named(name))


def _is_by_size(policy: Value) -> bool:
    if not isinstance(policy, Partial):
        return policy == _DEFAULT_POLICY
    is_plain = not policy.arguments.positional and policy.arguments.named.fields.keys() <= _SIZE_OPTIONS
    return is_plain and policy.callees == {_DEFAULT_POLICY}


def _has_todays_signature(policy: Value) -> bool:
    if isinstance(policy, Partial):
        return all(map(_has_todays_signature, policy.callees))
    if not isinstance(policy, Function):
        return False
    spec = policy.node.args
    return bool(spec.kwarg) or any(each.arg == "module_is_root" for each in [*spec.args, *spec.kwonlyargs])


EXAMPLES = [
    Example(
        "a size policy in the context",
        """
        with enable_wrap(wrapper_cls=FSDP, auto_wrap_policy=partial(default_auto_wrap_policy, min_num_params=100)):
            model = wrap(auto_wrap(nn.Sequential(mlp(), nn.Linear(8, 8), mlp())))
        fit(model)
        """,
    ),
    Example(
        "a root that the policy may skip",
        "with enable_wrap(wrapper_cls=FSDP):\n    model = auto_wrap(mlp())\nfit(model)",
        "fs_compat FS308",
        "torch",
    ),
    Example(
        "auto_wrap under another name",
        """
        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(partial(auto_wrap)(mlp()))
        fit(model)
        """,
        "fs_compat FS204",
    ),
    Example(
        "a policy given far away",
        """
        def build():
            return FSDP(auto_wrap(nn.Sequential(mlp(), nn.Linear(8, 8))))

        with enable_wrap(wrapper_cls=FSDP, auto_wrap_policy=partial(default_auto_wrap_policy, min_num_params=100)):
            model = build()
        fit(model)
        """,
        "fs_compat FS301",
    ),
    Example(
        "a policy of an older release",
        """
        with enable_wrap(wrapper_cls=FSDP):
            FSDP(auto_wrap(mlp(), lambda module, recurse, unwrapped_params: recurse))
        """,
        "fs_compat FS301",
        runs=False,
    ),
    Example(
        "a policy that calls the default one",
        """
        def policy(**arguments):
            return default_auto_wrap_policy(min_num_params=100, **arguments)

        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(auto_wrap(nn.Sequential(mlp(), nn.Linear(8, 8)), policy))
        fit(model)
        """,
        "fs_compat FS201",
    ),
]
