"""Whole parameters outside the forward. FSDP1 shows them under other names, and `fully_shard` only to be read."""

import ast

from codemods.engine import modules, syntax, vocabulary
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Object, Outside, Unit, Value, only
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit, is_in_place, is_method, is_root
from codemods.rules.registry import Example, claims

_SUMMONED = Outside(vocabulary.SUMMONED)


@claims(Role.UNIT)
def summoning(audit: Audit, use: Use) -> bool:
    if is_method(use, "apply"):
        return not audit.is_fsdp2 and is_root(use.subject)
    if not is_method(use, "summon_full_params") or use.arguments is None:
        return False
    # What is never written may as well be volatile.
    has_options = use.arguments.positional or use.arguments.named.fields.keys() - (
        {"volatile"} if audit.is_fsdp2 else set()
    )
    if has_options or (audit.is_fsdp2 and (audit.may_be("mixed_precision", True) or audit.may_offload)):
        audit.refuse(held_back.NO_EQUIVALENT, use.node, "torch cannot summon the whole parameters in this way")
    audit.respell(use.node, "$summon_full_params($self)" if audit.is_fsdp2 else "$FSDP.summon_full_params($self)")
    return is_root(use.subject)


@claims(Role.INNER_MODULE, Role.PARAMETER, Role.SHARD, Role.PARAMETER_LIST)
def summoned(audit: Audit, use: Use) -> bool:
    if _SUMMONED not in use.moment.contexts:
        return False
    if use.action is Action.CALL:
        return not use.moment.has_gradients and not only(Unit, modules.tree(use.subject)) and not _is_unit(use.subject)
    if audit.is_fsdp2 and (not modules.is_parameter(use.subject) or _may_write(use)):
        return False
    if use.action is Action.PASS:
        return not vocabulary.is_foreign(use.name) and use.name != "return"
    return not use.name.startswith("named_") and "state_dict" not in use.name and use.name != "grad"


def _is_unit(module: Value) -> bool:
    return isinstance(module, Object) and modules.is_unit_itself(module)


def _may_write(use: Use) -> bool:
    """Also through a view, which is not followed."""
    if use.action is Action.WRITE or is_in_place(use):
        return True
    if use.name.startswith(("torch.nn.init.", "torch.distributed.")):
        return True
    block = next((above for _, above in syntax.steps_up(use.node) if isinstance(above, ast.With)), None)
    for node in ast.walk(block or syntax.function_of(use.node)):
        is_stored = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        name = syntax.last_name(node) if isinstance(node, ast.Attribute) else ""
        is_stored |= isinstance(node, ast.keyword) and node.arg == "out"
        if is_stored or isinstance(node, ast.AugAssign) or (name.endswith("_") and not name.endswith("__")):
            return True
    return False


_SUMMONING = """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        with model.summon_full_params({}), torch.no_grad():
            print({}.sum().item())
        fit(model)
        """
EXAMPLES = [
    Example("to read", _SUMMONING.format("", "model[1](model[0][0].weight[:2])")),
    Example("to write", _SUMMONING.format("", "model[1][0].weight[0].mul_(2)"), "fs_compat FS304", "torch"),
    Example("with an option", _SUMMONING.format("recurse=False", "model[1][0].bias"), "fs_compat FS201"),
]
