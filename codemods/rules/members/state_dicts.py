"""A model's state dict: whole tensors, in a copy. The helpers pass a plain model's through as it is."""

import ast

from codemods.engine import syntax
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Object, Unit
from codemods.report.catalog import attention, held_back
from codemods.rules.audit import Audit, is_in_place, is_method, is_root, made_by
from codemods.rules.ranks import one_rank_guard
from codemods.rules.registry import Example, claims

_TAKERS = ("load_local_state_dict", "get_shard_from_optim_state_dict", "torch.save", "copy.deepcopy")


@claims(Role.UNIT, Role.HOLDER)
def saving(audit: Audit, use: Use) -> bool:
    if not is_method(use, "state_dict", "local_state_dict") or use.arguments is None:
        return False
    whole = "$full_state_dict($self)" if audit.is_fsdp2 else "$full_state_dict_fsdp1($self)"
    if use.arguments.everything():
        audit.refuse(held_back.MEMBER, use.node, "the helper for whole state dicts takes no arguments")
    elif use.name == "state_dict":
        audit.respell(use.node, whole)
    else:
        if not audit.is_fsdp2 and one_rank_guard(audit, use):
            audit.refuse(held_back.MEMBER, use.node, "in FSDP1, every rank must make this call")
        if any(is_in_place(other) and other.name != "requires_grad_" for other in audit.uses_of(Role.SHARD)):
            message = (
                "torch frees the gathered weights here, while fairscale went on using them after its shards changed"
            )
            audit.doubt(held_back.PARAMETERS_BY_HAND, use.node, message)
        saved = "its shards as DTensors" if audit.is_fsdp2 else "the whole model"
        audit.note(attention.OLD_SHARD_FILES, use.node, f"each rank now gets {saved}")
        audit.respell(use.node, "$self.state_dict()" if audit.is_fsdp2 else whole)
    # FSDP1 would take an inner unit for a root.
    return is_root(use.subject) or not isinstance(use.subject, Unit) or (audit.is_fsdp2 and use.name == "state_dict")


@claims(Role.UNIT)
def loading(audit: Audit, use: Use) -> bool:
    if not is_method(use, "load_state_dict", "load_local_state_dict") or use.arguments is None:
        return False
    if len(use.arguments.positional) > 2 or not use.arguments.named.fields.keys() <= {"state_dict", "strict"}:
        return False
    if not isinstance(syntax.parent(use.node), ast.Expr):
        audit.note(attention.NAMES_OF_KEYS, use.node, "this result names keys without fairscale's wrappers")
    if audit.is_fsdp2:
        audit.respell(use.node, "$load_full_state_dict($self, $arguments)")
    elif use.name == "load_local_state_dict":
        audit.respell(use.node, "$self.load_state_dict($arguments)")
    return is_root(use.subject)


@claims(Role.STATE)
def storing(audit: Audit, use: Use) -> bool:
    """State in another format may be saved and loaded, but not looked into."""
    if use.action is not Action.PASS or not isinstance(use.subject, Object):
        return False
    is_whole = made_by(use) == "gather_full_optim_state_dict"
    is_sent = is_whole and use.name == "torch.distributed.broadcast_object_list"
    if not is_whole and _may_have_trained_since(audit, use, use.subject):
        message = "this state went on changing with the model on fairscale, and may be a copy now"
        audit.doubt(held_back.OPTIMIZER_STATE, use.node, message)
    return is_sent or use.name in _TAKERS or use.name.endswith(".load_state_dict")


def _may_have_trained_since(audit: Audit, use: Use, state: Object) -> bool:
    """A loop may keep the state of an early round to load it later, while it saves each round's own."""
    made = [time for time, _ in state.history if time <= use.time]
    since = made[0] if "load" in use.name else made[-1]
    return not state.original and any(since < step.time < use.time for step in audit.steps)


EXAMPLES = [
    Example(
        "saved after an evaluation and a step",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        optimizer = sgd(model.parameters())
        model(batch(0)).sum().backward()
        with torch.no_grad():
            model(batch(1))
        optimizer.step()
        save(model)
        """,
    ),
    Example("a prefix", "print(list(FSDP(mlp()).state_dict(prefix='net.')))", "fs_compat FS303"),
    Example(
        "shards, saved and loaded",
        """
        model = FSDP(mlp())
        torch.save({"model": model.local_state_dict()}, f"private{dist.get_rank()}.pt")
        fit(model)
        model.load_local_state_dict(torch.load(f"private{dist.get_rank()}.pt")["model"])
        print(model(batch(0)).sum().item())
        """,
        "torch FS404",
    ),
    Example("shards, looked into", "print(list(FSDP(mlp()).local_state_dict().keys()))", "fs_compat FS309"),
    Example(
        "one rank's shards",
        """
        model = FSDP(mlp())
        save(model)
        if dist.get_rank() == 0:
            torch.save(model.local_state_dict(), "private.pt")
        """,
        "torch FS404 FS406",
        "fs_compat FS303 FS406",
    ),
    Example(
        "shards that are changed by hand, and saved",
        """
        model = FSDP(mlp())
        for p in model.parameters():
            p.data.mul_(2)
        torch.save(model.local_state_dict(), f"private{dist.get_rank()}.pt")
        save(model)
        """,
        "fs_compat FS304",
    ),
    Example("the result of a load", "print(len(FSDP(mlp()).load_state_dict(mlp().state_dict())))", "torch FS466"),
    Example(
        "a snapshot that was no copy",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        best = model.local_state_dict()
        train(model, optimizer)
        model.load_local_state_dict(best)
        save(model)
        """,
        "fs_compat FS309",
    ),
]
