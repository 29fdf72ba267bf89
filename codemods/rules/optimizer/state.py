"""The optimizer's state, which torch gathers on rank 0 and keys by parameter name."""

import ast

from codemods.engine import modules, syntax, vocabulary
from codemods.engine.follow import contents
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import NONE, Object, Shard, Unit, Values, bare, only
from codemods.report.catalog import attention, held_back
from codemods.rules.audit import Audit, is_method, is_root, made_by
from codemods.rules.ranks import one_rank_guard
from codemods.rules.registry import Example, claims

_GATHER, _SHARD = "gather_full_optim_state_dict", "get_shard_from_optim_state_dict"
_TEMPLATES = {
    "state_dict": "$own_optimizer_state($other, $self)",
    "load_state_dict": "$load_optimizer_state($other, $self, $arguments)",
}
_NEW_FORMAT = "rank 0 now gets the whole optimizer state, by name"


@claims(Role.OPTIMIZER, Role.STATE)
def unchanged(audit: Audit, use: Use) -> bool:
    """With the same shards, each rank's own state is the same too."""
    if not _keeps_format(audit) or not isinstance(use.subject, Object):
        return False
    if use.subject.path == vocabulary.STATE:
        return made_by(use) == "state_dict"
    return use.action in (Action.READ, Action.METHOD) and use.name in (*_TEMPLATES, "state")


def _keeps_format(audit: Audit) -> bool:
    return audit.has_same_shards and not audit.calls_named(_GATHER) and not audit.calls_named(_SHARD)


@claims(Role.OPTIMIZER)
def own_state(audit: Audit, use: Use) -> bool:
    if use.action is Action.PASS:
        return use.name == _GATHER
    if not is_method(use, *_TEMPLATES) or _keeps_format(audit):
        return False
    model = _model_at_hand(audit, use)
    is_only_optimizer = all(audit.roles.of(each, use) is Role.OPTIMIZER for each in audit.receivers(use.node))
    if not model or not is_only_optimizer:
        audit.refuse(held_back.OPTIMIZER_STATE, use.node, "torch needs this optimizer's one sharded model here too")
        return True
    if use.name == "state_dict":
        audit.note(attention.OLD_SHARD_FILES, use.node, _NEW_FORMAT)
    _check_collective(audit, use)
    audit.respell(use.node, _TEMPLATES[use.name], model)
    return True


@claims(Role.UNIT)
def gathered_state(audit: Audit, use: Use) -> bool:
    if not is_method(use, _GATHER, _SHARD) or not isinstance(use.node, ast.Call):
        return False
    if len(use.node.args) != 1 or use.node.keywords or not is_root(use.subject):
        audit.refuse(held_back.OPTIMIZER_STATE, use.node, "these arguments cannot be translated")
    elif use.name == _GATHER:
        _check_collective(audit, use)
        audit.note(attention.OLD_SHARD_FILES, use.node, _NEW_FORMAT)
        audit.respell(use.node, "$gather_optimizer_state($self, $arguments)")
    else:
        audit.respell(use.node, "$first")  # Loading shards it.
    return True


def _check_collective(audit: Audit, use: Use) -> None:
    if one_rank_guard(audit, use) or audit.has_own_group:
        message = "in torch, every rank of the default process group must make this call"
        audit.refuse(held_back.OPTIMIZER_STATE, use.node, message)


def _model_at_hand(audit: Audit, use: Use) -> str:
    """The text of a variable, or of a field of one, that holds the optimizer's model and nothing else."""
    held = contents(use.subject)
    units = {shard.unit for shard in only(Shard, held)}
    if any(map(modules.is_parameter, held)):
        return ""
    for text, values in _visible(use):
        models = only(Unit, values)
        is_sharded = len(models) == len(values - {NONE}) and all(is_root(m) and not m.is_optional for m in models)
        owned = {unit for model in models for unit in only(Unit, modules.tree(model))}
        if is_sharded and units <= owned and len(set(map(bare, models))) == 1:
            return text
    return ""


def _visible(use: Use) -> list[tuple[str, Values]]:
    """The variables of the use's own function or file that are set before it, and their fields."""
    found = []
    for name, bindings in syntax.scope_of(use.node).bindings.items():
        earlier = [each.node for each in bindings if syntax.end(each.node) < syntax.start(use.node)]
        values = use.moment.frame.variables.get(earlier[-1], set()) if earlier else set()
        found.append((name, values))
        if len(values) != 1:
            continue
        for owner in only(Object, values):
            found += [(f"{name}.{key}", held) for key, held in owner.fields.items() if isinstance(key, str)]
    return found


EXAMPLES = [
    Example(
        "resumed with a scheduler that starts anew",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
        train(model, optimizer)
        torch.save(optimizer.state_dict(), f"private{dist.get_rank()}.pt")
        optimizer = sgd(model.parameters())
        optimizer.load_state_dict(torch.load(f"private{dist.get_rank()}.pt"))
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
        train(model, optimizer)
        """,
        "torch FS404",
        "torch",
    ),
    Example(
        "gathered and resumed",
        """
        model = FSDP(mlp())
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        train(model, optimizer)
        state = model.gather_full_optim_state_dict(optimizer)
        if dist.get_rank() == 0:
            torch.save(state, "private.pt")
        dist.barrier()
        optimizer.load_state_dict(model.get_shard_from_optim_state_dict(torch.load("private.pt")))
        train(model, optimizer)
        """,
        "torch FS404",
    ),
    Example(
        "no model at hand",
        """
        def keep(optimizer):
            torch.save(optimizer.state_dict(), f"private{dist.get_rank()}.pt")

        model = FSDP(mlp())
        keep(sgd(model.parameters()))
        save(model)
        """,
        "fs_compat FS309",
        "torch",
    ),
    Example(
        "gathered by one rank",
        """
        model = FSDP(mlp())
        if dist.get_rank() == 0:
            model.gather_full_optim_state_dict(sgd(model.parameters()))
        """,
        "fs_compat FS309 FS401",
        runs=False,
    ),
    Example(
        "gathered with an option",
        "model = FSDP(mlp())\nmodel.gather_full_optim_state_dict(sgd(model.parameters()), recipient_rank=0)",
        "fs_compat FS309",
        runs=False,
    ),
    Example(
        "resumed with a unit that has not trained yet",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        model[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        train(model, optimizer)
        torch.save(optimizer.state_dict(), f"private{dist.get_rank()}.pt")
        optimizer.load_state_dict(torch.load(f"private{dist.get_rank()}.pt"))
        model.requires_grad_(True)
        train(model, optimizer)
        """,
    ),
]
