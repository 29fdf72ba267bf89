"""Gradient scalers. fairscale's sharded one becomes torch's."""

import re

from codemods.analysis.changes import UseTorchName
from codemods.engine import wrapping
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit, is_method
from codemods.rules.registry import Example, checks, claims
from fs_compat._tables.names import Feature

_MEMBERS = ("scale", "step", "update", "unscale_", "get_scale", "is_enabled", "state_dict", "load_state_dict")
_PLAIN_SCALER = re.compile(r"torch\..*GradScaler\(\)\.(step|unscale_)")


@claims(Role.SCALER)
def members(audit: Audit, use: Use) -> bool:
    return is_method(use, *_MEMBERS)


@claims(Role.OPTIMIZER, Role.OSS)
def unscaling(audit: Audit, use: Use) -> bool:
    if use.action is not Action.PASS:
        return False
    is_oss = audit.roles.of(use.subject, use) is Role.OSS
    if use.name.startswith(wrapping.SCALER):
        if is_oss or audit.may_offload:
            message = "torch's sharded scaler is not made for this optimizer, or for offloaded gradients"
            audit.doubt(held_back.NO_EQUIVALENT, use.node, message)
        return True
    # A plain scaler looked at this rank's shards alone, where DTensors make it ask all ranks.
    return bool(_PLAIN_SCALER.fullmatch(use.name)) and (is_oss or audit.has_same_shards)


@checks(Feature.SHARDED_OPTIMIZER)
def rename(audit: Audit) -> None:
    for reference in audit.references:
        if reference.name == "ShardedGradScaler":
            audit.changes.append(UseTorchName(reference.node, reference, reference.name))
    for use in audit.run.calls_of("ShardedGradScaler"):
        if use.arguments and (use.arguments.positional or use.arguments.rest):
            audit.refuse(held_back.OPTIONS, use.node, "torch's scaler takes its arguments in another order")


_SCALING = """
        from fairscale.optim.grad_scaler import ShardedGradScaler

        model = FSDP(mlp(), {})
        optimizer, scaler = sgd(model.parameters()), ShardedGradScaler({})
        scaler.scale(model(batch(0)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        save(model)
        """
EXAMPLES = [
    Example("the sharded scaler", _SCALING.format("", "enabled=False")),
    Example("with offload", _SCALING.format("cpu_offload=True", ""), "fs_compat FS201", runs=False),
    Example("arguments by position", _SCALING.format("", "4.0"), "fs_compat FS201 FS302", runs=False),
]
