"""Freezing and unfreezing whole units after they are wrapped."""

from codemods.engine import modules
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Const, Shard, Unit, only
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit, is_method
from codemods.rules.registry import Example, claims


@claims(Role.SHARD, Role.UNIT, Role.HOLDER)
def freezing(audit: Audit, use: Use) -> bool:
    is_set = use.action is Action.WRITE and use.name == "requires_grad" and isinstance(use.subject, Shard)
    if not is_set and not is_method(use, "requires_grad_"):
        return False
    may_unfreeze = use.given(0, "requires_grad") != {Const(False)}
    if use.given(0, "requires_grad") - {Const(True)} and _may_have_gradients(audit, use):
        message = "fairscale hid the old gradients of a unit that is frozen again from `zero_grad`"
        audit.doubt(held_back.PARAMETERS_BY_HAND, use.node, message)
    if audit.is_fsdp2:
        audit.need("_allow_unfreezing")
    if audit.is_fsdp2 and may_unfreeze and audit.may_be("mixed_precision", True):
        message = "`fully_shard` settles its dtypes by the parameters that train at first"
        audit.doubt(held_back.MIXED_PRECISION, use.node, message)
    return isinstance(use.subject, Shard)


def _may_have_gradients(audit: Audit, use: Use) -> bool:
    subject = use.subject.unit if isinstance(use.subject, Shard) else use.subject
    runs = [run for unit in only(Unit, modules.tree(subject)) for run in audit.forwards[unit]]
    return any(run.moment.has_gradients and run.time < use.time for run in runs)


_UNFREEZING = """
        model = FSDP(nn.Sequential(FSDP(mlp(){0}), mlp()){0})
        optimizer = sgd(model.parameters())
        for p in model[0].parameters():
            p.requires_grad = False
        train(model, optimizer)
        model.requires_grad_(True)
        train(model, optimizer)
        save(model)
        """
EXAMPLES = [
    Example("unfreezing", _UNFREEZING.format("")),
    Example("unfreezing in half precision", _UNFREEZING.format(", mixed_precision=True"), "fs_compat FS307", "torch"),
    Example(
        "freezing what has trained", "model = FSDP(mlp())\nfit(model)\nmodel.requires_grad_(False)", "fs_compat FS304"
    ),
]
