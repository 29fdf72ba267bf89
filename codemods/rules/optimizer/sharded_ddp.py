"""With --unsafe, `ShardedDataParallel` becomes DDP, beside `ZeroRedundancyOptimizer`."""

import ast

from codemods.analysis.changes import EditArguments, UseTorchName
from codemods.engine import syntax, vocabulary
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Object
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks, claims
from fs_compat._tables.names import Feature

_DROPPED = (
    *("sharded_optimizer", "sync_models_at_startup", "reduce_buffer_size", "auto_refresh_trainable", "reduce_fp16"),
    "warn_on_trainable_params_changed",
)
_COST = (
    "torch's nearest is DDP, which keeps every gradient on every rank: it needs more memory, "
    "and `torch.nn.utils.clip_grad_norm_` then sees the whole norm"
)


@checks(Feature.SHARDED_OPTIMIZER)
def sharded_ddp(audit: Audit) -> None:
    for reference in audit.references:
        if reference.name != "ShardedDataParallel":
            continue
        audit.doubt(held_back.NO_EQUIVALENT, reference.node, _COST)
        audit.changes.append(UseTorchName(reference.node, reference, "DistributedDataParallel"))
        if call := syntax.call_of(reference.node):
            # fairscale's took parameters that a step leaves out.
            audit.changes.append(EditArguments(call, removed=(1, *_DROPPED), added={"find_unused_parameters": "True"}))
    sites = {use.node for use in audit.run.calls_of("ShardedDataParallel")}
    for site in sites:
        is_direct = isinstance(site, ast.Call) and site.func in audit.run.legacy
        if not isinstance(site, ast.Call) or not is_direct or len(site.args) > 2 or syntax.has_unpacking(site):
            audit.refuse(held_back.OPTIONS, site, "these arguments cannot be translated")
    for name in ("reduce", "refresh_trainable", "sync_buffers"):
        for use in audit.calls_named(name):
            if isinstance(use.subject, Object) and use.subject.site in sites:
                audit.refuse(held_back.NO_EQUIVALENT, use.node, f"DDP has no `{name}`")


@claims(Role.OSS)
def given_to_it(audit: Audit, use: Use) -> bool:
    return use.action is Action.PASS and use.name == vocabulary.DDP


_TRAINING = """
        from fairscale.nn import ShardedDataParallel
        from fairscale.optim import OSS

        net = mlp()
        optimizer = OSS(net.parameters(), lr=0.1)
        model = ShardedDataParallel(net, optimizer, {})
        train(model, optimizer)
        """
EXAMPLES = [
    Example("without --unsafe", _TRAINING.format("reduce_buffer_size=0"), "fs_compat FS201"),
    Example("options in a dict", _TRAINING.format("**{'reduce_buffer_size': 0}"), "fs_compat FS201 FS302"),
    Example("its own member", _TRAINING.format("reduce_buffer_size=0") + "model.sync_buffers()", "fs_compat FS201"),
]
