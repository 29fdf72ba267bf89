"""Inside a flat unit, fairscale cut off a checkpointed block whose input needed no gradient."""

from codemods.analysis.review import Remark
from codemods.engine import modules
from codemods.engine.roles import Role
from codemods.engine.run import Action
from codemods.engine.values import Input, Object
from codemods.report.catalog import attention
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks


@checks()
def never_trained(audit: Audit) -> None:
    for use in audit.uses_of(Role.RUNNING_MODULE):
        block, root = use.subject, use.moment.units[0]
        if use.action is not Action.CALL or not isinstance(block, Object) or not block.is_checkpointed:
            continue
        has_weights = any(map(modules.is_parameter, modules.tree(block, into_units=False)))
        is_flattened_away = audit.may_be("flatten_parameters", True, root) and not modules.is_unit_itself(block)
        if Input(root) in use.given(0) and has_weights and is_flattened_away:
            message = "this block takes the model's input, and got no gradient"
            audit.mistakes.append(Remark(attention.NEVER_TRAINED, block.site, message))


EXAMPLES = [
    Example(
        "a checkpointed stem",
        "fit(FSDP(nn.Sequential(checkpoint_wrapper(mlp()), mlp())))",
        "torch FS407",
        "fs_compat FS310 FS407",
        runs=False,
    ),
]
