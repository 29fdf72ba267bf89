"""`no_sync`. What `fully_shard` accumulates without syncing is out of the reach of `zero_grad`."""

import ast

from codemods.analysis.review import quote
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Unit
from codemods.report.catalog import attention, held_back
from codemods.rules.audit import Audit, is_in_place, is_method, is_root
from codemods.rules.registry import Example, checks, claims


@claims(Role.UNIT)
def no_sync(audit: Audit, use: Use) -> bool:
    if use.name != "no_sync" or use.action not in (Action.METHOD, Action.READ) or not is_root(use.subject):
        return False
    if not audit.is_fsdp2:
        return True
    if not all(isinstance(receiver, Unit) for receiver in audit.receivers(use.node)):
        audit.refuse(held_back.MEMBER, use.node, f"{quote(use.node)} may also belong to something else")
    is_called = use.action is Action.METHOD
    if _may_be_dropped(audit, use.node):
        audit.note(attention.ALWAYS_SYNCS, use.node, "these gradients may be dropped before they are reduced")
        audit.respell(use.node, "$nullcontext()" if is_called else "$nullcontext")
    else:
        audit.respell(use.node, "$no_sync($self)" if is_called else "$partial($no_sync, $self)")
    return True


@checks()
def looking_at_gradients(audit: Audit) -> None:
    """Before the step's last backward, fairscale showed this rank's own sums, and `fully_shard` shows none."""
    starts = [use.time for use in audit.uses_of(Role.UNIT) if use.name == "no_sync"]
    if not starts or not audit.is_fsdp2:
        return
    for use in audit.uses_of(Role.UNIT, Role.SHARD):
        if use.time < starts[0] or not (is_in_place(use) or "clip_grad" in use.name) or _clears(use):
            continue
        end = min((time for time in starts if time > use.time), default=float("inf"))
        start = max(time for time in starts if time < use.time)
        if not _always_steps(audit, use, start, end):
            audit.doubt(held_back.PARAMETERS_BY_HAND, use.node, "this may meet gradients that are not reduced yet")


def _may_be_dropped(audit: Audit, node: ast.AST) -> bool:
    """Whether gradients may be cleared after this place without a step between them."""
    starts = [use.time for use in audit.uses_of(Role.UNIT) if use.node is node]
    for clearing in filter(_clears, audit.run.uses):
        start = max((time for time in starts if time < clearing.time), default=None)
        if start is not None and not _always_steps(audit, clearing, start, clearing.time):
            return True
    return False


def _clears(use: Use) -> bool:
    return is_method(use, "zero_grad", "zero_") or (use.action is Action.WRITE and use.name == "grad")


def _always_steps(audit: Audit, use: Use, start: float, end: float) -> bool:
    """Whether an optimizer steps between two times, whenever the use runs."""
    arms = {(each.test, each.outcome) for each in use.moment.conditions}
    steps = [step for step in audit.steps if start < step.time < end]
    return any(all((each.test, each.outcome) in arms for each in step.moment.conditions) for step in steps)


_LOOP = """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for index in range(5):
            with contextlib.nullcontext() if index % 2 else model.no_sync():
                model(batch(index)).pow(2).mean().backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        """
EXAMPLES = [
    Example("accumulating", _LOOP.replace("5", "4") + "save(model)"),
    Example(
        "a leftover that is dropped",
        _LOOP + "scheduler.step()\n        train(model, optimizer)",
        "torch FS455",
        "torch",
    ),
    Example(
        "under FSDP or DDP",
        """
        for model in (FSDP(mlp()), nn.parallel.DistributedDataParallel(mlp())):
            with model.no_sync():
                print(model(batch(0)).sum().item())
        """,
        "fs_compat FS303",
        "torch",
    ),
    Example(
        "clipping what is not reduced yet",
        _LOOP.replace("if index % 2:", "model.clip_grad_norm_(0.1)\n            if index % 2:"),
        "fs_compat FS304",
        "torch",
        runs=False,
    ),
]
