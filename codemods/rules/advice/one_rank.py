"""Calls that all ranks must make, and shards that all must save."""

from codemods.analysis.review import Remark, quote
from codemods.engine import syntax
from codemods.engine.roles import Role
from codemods.engine.run import Action
from codemods.report.catalog import attention
from codemods.rules.audit import Audit, is_method, made_by
from codemods.rules.ranks import one_rank_guard
from codemods.rules.registry import Example, checks

_GATHER = "gather_full_optim_state_dict"
_COLLECTIVES = (
    *("state_dict", "load_state_dict", "clip_grad_norm_", "summon_full_params", "apply"),
    _GATHER,
)


@checks()
def one_rank(audit: Audit) -> None:
    for role, use in audit.uses:
        is_forward = use.action is Action.CALL and not use.moment.units
        is_collective = role is Role.UNIT and (is_forward or is_method(use, *_COLLECTIVES))
        is_shard = is_method(use, "state_dict" if role is Role.OPTIMIZER else "local_state_dict")
        is_shard |= role is Role.STATE and use.name == "torch.save" and made_by(use) != _GATHER
        if (is_collective or is_shard) and (guard := one_rank_guard(audit, use)):
            kind = attention.ONE_RANK_ONLY if is_collective else attention.SHARD_SAVED_ALONE
            where = syntax.locate(guard)
            message = f"only one rank reaches {quote(use.node)} (see {where.path.name}:{where.line})"
            audit.mistakes.append(Remark(kind, use.node, message))


EXAMPLES = [
    Example(
        "a state dict on rank 0",
        "model = FSDP(mlp())\nif dist.get_rank() == 0:\n    torch.save(model.state_dict(), 'weights.pt')",
        "torch FS401",
        runs=False,
    ),
    Example(
        "one rank's optimizer state",
        """
        model = FSDP(mlp())
        state = sgd(model.parameters()).state_dict()
        if dist.get_rank() == 0:
            torch.save(state, "optimizer.pt")
        """,
        "torch FS406",
        runs=False,
    ),
]
