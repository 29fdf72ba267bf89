"""Whole parameters outside the forward. Only FSDP1 can show them, and it does so under other names."""

from codemods.engine import vocabulary
from codemods.engine.conditions import FSDP
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Outside
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit, is_method, is_root
from codemods.rules.registry import Example, claims

_SUMMONED = Outside(vocabulary.SUMMONED)


@claims(Role.UNIT)
def summoning(audit: Audit, use: Use) -> bool:
    if is_method(use, "apply"):
        return not audit.is_fsdp2 and is_root(use.subject)
    if not is_method(use, "summon_full_params") or use.arguments is None:
        return False
    if audit.is_fsdp2 or use.arguments.positional or not use.arguments.named.fields.keys() <= {"recurse"}:
        audit.refuse(held_back.NO_EQUIVALENT, use.node, "`fully_shard` cannot summon the whole parameters")
    audit.respell(use.node, f"${FSDP}.summon_full_params($self, $arguments)")
    return True


@claims(Role.INNER_MODULE, Role.PARAMETER, Role.SHARD, Role.PARAMETER_LIST)
def summoned(audit: Audit, use: Use) -> bool:
    if audit.is_fsdp2 or _SUMMONED not in use.moment.contexts or use.action is Action.CALL:
        return False
    if use.action is Action.PASS:
        return not vocabulary.is_foreign(use.name) and use.name != "return"
    return not use.name.startswith("named_") and "state_dict" not in use.name and use.name != "grad"


EXAMPLES = [
    Example(
        "to read",
        "model = FSDP(mlp())\nwith model.summon_full_params():\n    print(model[0].weight.sum().item())",
        "fs_compat FS201 FS304",
        "torch",
    ),
]
