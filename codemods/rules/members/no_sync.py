"""`no_sync`. What `fully_shard` accumulates without syncing is out of the reach of `zero_grad`."""

import ast

from codemods.analysis.review import quote
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import (
    Unit,
)
from codemods.report.catalog import attention, held_back
from codemods.rules.audit import Audit, is_root
from codemods.rules.registry import Example, claims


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


def _may_be_dropped(audit: Audit, node: ast.AST) -> bool:
    """Whether a `zero_grad` may follow this place without a step between them."""
    starts = [use.time for use in audit.uses_of(Role.UNIT) if use.node is node]
    for clearing in audit.calls_named("zero_grad"):
        start = max((time for time in starts if time < clearing.time), default=None)
        if start is None:
            continue
        arms = {(each.test, each.outcome) for each in clearing.moment.conditions}
        steps = [step for step in audit.calls_named("step") if start < step.time < clearing.time]
        if not any(all((each.test, each.outcome) in arms for each in step.moment.conditions) for step in steps):
            return True
    return False


_LOOP = """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        for index in range(5):
            with contextlib.nullcontext() if index % 2 else model.no_sync():
                model(batch(index)).pow(2).mean().backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        """
EXAMPLES = [
    Example("accumulating", _LOOP.replace("5", "4") + "save(model)"),
    Example("a leftover that is dropped", _LOOP + "train(model, optimizer)", "torch FS455", "torch"),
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
]
