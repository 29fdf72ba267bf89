"""Asking what a module is. `fully_shard` gives the module itself a new class, where fairscale wrapped it."""

import ast

from codemods.engine import classes, syntax, vocabulary
from codemods.engine.conditions import FSDP, ONLY_ON_FSDP, is_instance
from codemods.engine.run import Action, Use
from codemods.engine.values import Legacy, Object, Outside, Unit, bare, key_of
from codemods.report.catalog import held_back
from codemods.rules.audit import SHARDED_MODULES, Audit
from codemods.rules.registry import Example, claims


@claims(*SHARDED_MODULES)
def instance_tests(audit: Audit, use: Use) -> bool:
    if use.action is not Action.READ or use.name not in ("__isinstance__", "__callable__"):
        return False
    module = bare(use.subject)
    if audit.is_fsdp2 and _is_unit_or_its_module(audit, use):
        for asked in use.given(0):
            differs = asked == Legacy(FSDP)
            if isinstance(use.subject, Unit) and isinstance(module, Object):
                is_about_wrapper = asked in (Legacy(FSDP), Outside(vocabulary.MODULE))
                differs = not is_about_wrapper and is_instance(module, asked) is not False and not _meets_both(use)
            if differs:
                audit.doubt(held_back.MEMBER, use.node, "under `fully_shard`, a unit and its module are one object")
    return True


@claims(*SHARDED_MODULES)
def attribute_tests(audit: Audit, use: Use) -> bool:
    module, name = bare(use.subject), key_of(use.given(0))
    if use.action is not Action.READ or use.name != "__hasattr__" or not isinstance(module, Object):
        return False
    if name in ONLY_ON_FSDP and isinstance(use.subject, Unit):
        audit.respell(use.node, "isinstance($first, $FSDPModule)" if audit.is_fsdp2 else "isinstance($first, $FSDP)")
        return True
    is_own = isinstance(name, str) and (name in module.fields or bool(classes.defined(module.cls, name)))
    return is_own or not _is_unit_or_its_module(audit, use)


@claims(*SHARDED_MODULES)
def class_names(audit: Audit, use: Use) -> bool:
    if use.action is not Action.READ or use.name != "__class__":
        return False
    is_same = not isinstance(use.subject, Unit) and not (audit.is_fsdp2 and _is_unit_or_its_module(audit, use))
    return is_same or isinstance(syntax.statement_of(use.node), ast.Raise)


def _meets_both(use: Use) -> bool:
    """A loop over `modules()` went past the wrapper, and then met the module inside it."""
    loop = use.moment.loops[-1].node if use.moment.loops else None
    if not isinstance(loop, ast.For | ast.comprehension) or not isinstance(use.node, ast.Call):
        return False
    is_over_modules = isinstance(loop.iter, ast.Call) and syntax.last_name(loop.iter.func) == "modules"
    return is_over_modules and syntax.dotted(use.node.args[0]) == syntax.dotted(loop.target)


def _is_unit_or_its_module(audit: Audit, use: Use) -> bool:
    module = use.subject
    return not isinstance(module, Object) or any(unit.module is module for unit in audit.roles.units_of(module, use))


EXAMPLES = [
    Example(
        "tests that come out the same",
        """
        model = FSDP(nn.Sequential(mlp(), nn.Dropout()))
        print(isinstance(model, FSDP), hasattr(model, "clip_grad_norm_"), type(model[1]).__name__)
        print([module.p for module in model.modules() if isinstance(module, nn.Dropout)])
        print([len(module) for module in model.modules() if isinstance(module, nn.Sequential)])
        """,
    ),
    Example("a unit's own class", "print(isinstance(FSDP(mlp()), nn.Sequential))", "fs_compat FS303", "torch"),
]
