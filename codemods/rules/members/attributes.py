"""Attributes that the project or one of torch's layers gave a module. What they hold is audited where it is used."""

import ast
import re

from codemods.analysis.review import quote
from codemods.engine import classes, modules, syntax
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import UNKNOWN, Object, Unit, bare, only
from codemods.report.catalog import held_back
from codemods.rules.audit import SHARDED_MODULES, Audit, is_method
from codemods.rules.registry import Example, claims
from fs_compat._tables.options import BY_NAME

# fairscale's wrapper, or torch's, answers to these itself.
_OF_WRAPPERS = {
    *BY_NAME,
    *("rank", "world_size", "params", "params_with_grad", "training_state", "has_full_params", "module"),
    *("sharding_strategy", "numel_padded_per_param", "flat_param", "flat_params"),
}
_RANKS = {"rank": "$dist.get_rank()", "world_size": "$dist.get_world_size()"}
_ABOUT_THE_CLASS = ("isinstance", "type", "module", "__class__", "children", "named_children")
_SETTING_OF_LAYER = re.compile(
    r"training|p|eps|momentum|affine|(in|out)_(features|channels)|num_\w+|\w+_(dim|size|idx|shape)|running_\w+|\d+"
)


@claims(*SHARDED_MODULES)
def reading(audit: Audit, use: Use) -> bool:
    module, name = bare(use.subject), use.name
    if use.action is not Action.READ or not isinstance(module, Object):
        return False
    if isinstance(use.subject, Unit) and name in _OF_WRAPPERS:
        return name in (*_RANKS, "process_group") and not audit.is_fsdp2
    if name == "training" and isinstance(use.subject, Unit) and audit.is_fsdp2:
        # fairscale's wrapper began in training mode, whatever the mode of its module was.
        return not any(is_method(early, "eval", "train") for early in audit.uses_of(Role.EARLY_MODULE))
    if name in module.fields or classes.defined(module.cls, name) or _SETTING_OF_LAYER.fullmatch(name):
        return True
    if not name:  # `getattr` with a computed name, which is taken to give any of the module's parts.
        return not isinstance(use.subject, Unit)
    return bool(use.given(0) - {UNKNOWN}) and not name.startswith("__")


@claims(Role.UNIT)
def ranks(audit: Audit, use: Use) -> bool:
    if use.action is not Action.READ or use.name not in _RANKS or not audit.is_fsdp2 or audit.has_own_group:
        return False
    audit.respell(use.node, _RANKS[use.name])
    return bool(syntax.dotted(use.node)) and all(isinstance(owner, Unit) for owner in audit.receivers(use.node))


@claims(Role.UNIT)
def unwrapping(audit: Audit, use: Use) -> bool:
    """fairscale's `module` was a second wrapper, which passed attributes on."""
    if use.action is not Action.READ or use.name != "module" or not isinstance(use.node, ast.Attribute):
        return False
    if audit.is_fsdp2:
        if not all(isinstance(owner, Unit) for owner in audit.receivers(use.node)):
            audit.refuse(held_back.MEMBER, use.node, f"{quote(use.node.value)} is not always sharded")
        audit.respell(use.node, "$self")
    call = syntax.call_taking(use.node)
    return syntax.last_name(call.func if call else syntax.parent(use.node)) not in _ABOUT_THE_CLASS


@claims(Role.INNER_MODULE, Role.RUNNING_MODULE, Role.UNIT)
def writing(audit: Audit, use: Use) -> bool:
    """On fairscale and FSDP1, what is set on a unit stays on its wrapper."""
    if is_method(use, "register_buffer") and not isinstance(use.subject, Unit):
        return True
    if use.action is not Action.WRITE or not use.name or not use.arguments:
        return False
    if isinstance(use.subject, Unit) and (audit.is_fsdp2 or use.name in _OF_WRAPPERS or use.name.startswith("_")):
        return False
    if isinstance(use.subject, Object) and modules.is_unit_itself(use.subject) and _may_be_set_on_wrapper(audit, use):
        return False
    return not any(modules.is_module(bare(value)) or modules.is_parameter(value) for value in use.given(0))


def _may_be_set_on_wrapper(audit: Audit, use: Use) -> bool:
    """What was set on `model.module` never reached the module inside it."""
    is_unwrapped = any(other.name == "module" for other in audit.uses_of(Role.UNIT))
    return is_unwrapped and syntax.dotted(getattr(use.node, "value", use.node)) != "self"


@claims(*SHARDED_MODULES)
def walking(audit: Audit, use: Use) -> bool:
    """fairscale's wrappers are among a unit's children, and in their names."""
    if is_method(use, "__getitem__", "__iter__", "values", "items", "keys", "get_submodule"):
        return True
    if is_method(use, "modules"):
        return not only(Unit, modules.tree(use.subject)) or _is_filtered_by_class(use.node)
    if isinstance(use.subject, Unit):
        return False
    is_counted = use.action is Action.PASS and use.name == "len"
    return is_counted or is_method(use, "children", "named_children")


def _is_filtered_by_class(call: ast.AST) -> bool:
    """Wrappers pass attributes on, so a loop would meet those once for each."""
    loop = syntax.parent(call)
    tests: list[ast.AST] = []
    if isinstance(loop, ast.comprehension):
        tests += loop.ifs[:1]
    if isinstance(loop, ast.For):
        for statement in loop.body:
            while isinstance(statement, ast.If) and len(statement.orelse) == 1:
                tests.append(statement.test)
                statement = statement.orelse[0]
            tests.append(statement.test if isinstance(statement, ast.If) and not statement.orelse else statement)
    firsts = [
        test.values[0] if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else test for test in tests
    ]
    return bool(tests) and all(
        isinstance(test, ast.Call) and syntax.dotted(test.func) == "isinstance" for test in firsts
    )


@claims(Role.INNER_MODULE)
def hooking(audit: Audit, use: Use) -> bool:
    assert isinstance(use.subject, Object)
    is_hook = is_method(use, "register_forward_hook", "register_forward_pre_hook")
    return is_hook and not modules.is_unit_itself(use.subject)


EXAMPLES = [
    Example(
        "settings, layers and a hook",
        """
        class Net(nn.Sequential):
            width = 8

        model = FSDP(Net(FSDP(mlp()), nn.Linear(8, 8), nn.Dropout(0.5)))
        model[2].p = 0.0
        model[1].register_forward_hook(lambda module, args, output: print(output.sum().item()))
        print(model.width, model.module.width, model[1].out_features, model.rank)
        fit(model)
        """,
    ),
    Example("fairscale's own attribute", "print(FSDP(mlp()).mixed_precision)", "fs_compat FS303"),
    Example(
        "the module of a unit or of DDP",
        """
        for model in (FSDP(mlp()), nn.parallel.DistributedDataParallel(mlp())):
            print(model.module.training)
        """,
        "fs_compat FS303",
        "torch",
    ),
    Example("set on the inner wrapper", "model = FSDP(mlp())\nmodel.module.scale = 2\nfit(model)", "fs_compat FS303"),
    Example(
        "all modules, with the wrappers",
        "print(len([m.training for m in FSDP(mlp()).modules()]) > 1)",
        "fs_compat FS303",
    ),
    Example(
        "a property's setter",
        """
        class Trainer:
            @property
            def weights(self):
                return self.model.state_dict()

            @weights.setter
            def weights(self, value):
                self.model.load_state_dict(value)

        trainer = Trainer()
        trainer.model = FSDP(mlp())
        trainer.weights = mlp().state_dict()
        print(trainer.weights["0.bias"].sum().item())
        """,
    ),
    Example("the mode of a new wrapper", "print(FSDP(mlp().eval()).training)", "fs_compat FS303", "torch"),
]
