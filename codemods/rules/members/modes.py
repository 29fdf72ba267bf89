"""Switching between training and evaluation, and moving to a GPU."""

import ast

from codemods.engine import classes, modules, syntax, vocabulary
from codemods.engine.roles import Role
from codemods.engine.run import Use
from codemods.engine.values import RANK, Object, Unit, bare, paths
from codemods.report.catalog import attention, held_back
from codemods.rules.audit import SHARDED_MODULES, Audit, is_method
from codemods.rules.registry import Example, claims


@claims(*SHARDED_MODULES)
def modes(audit: Audit, use: Use) -> bool:
    module = bare(use.subject)
    if not is_method(use, "train", "eval") or not isinstance(module, Object):
        return False
    if not audit.is_fsdp2 or not modules.is_unit_itself(module):
        return True
    # fairscale's wrapper had a flag of its own, and returned itself whatever the module's `train` did.
    if isinstance(use.subject, Unit):
        return not classes.defined(module.cls, "train") or isinstance(syntax.parent(use.node), ast.Expr)
    return not any(other.name == "training" for other in audit.uses_of(Role.UNIT))


@claims(Role.UNIT, Role.HOLDER, Role.EARLY_MODULE)
def moving(audit: Audit, use: Use) -> bool:
    if not is_method(use, "to", "cuda") or use.arguments is None:
        return False
    given, keywords = use.arguments.everything(), use.arguments.named.fields.keys()
    has_only_device = len(use.arguments.positional) < 2 and keywords <= {"device", "non_blocking"}
    if not has_only_device or any(map(vocabulary.is_dtype, paths(given))):
        return False
    if audit.is_fsdp2 and RANK in given and not _sets_device(audit):
        audit.doubt(held_back.MEMBER, use.node, "`fully_shard` computes on the current GPU, and nothing here sets it")
        audit.note(attention.CURRENT_DEVICE, use.node, "this unit computes on the current GPU")
    return True


def _sets_device(audit: Audit) -> bool:
    return any(map(audit.run.project.all_mentioning, ("set_device", "CUDA_VISIBLE_DEVICES")))


EXAMPLES = [
    Example("to a device", "model = FSDP(mlp().to('cpu')).to(torch.device('cpu'))\nmodel.eval()\nfit(model.train())"),
    Example(
        "another memory format",
        "save(FSDP(nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)))",
        "fs_compat FS303",
    ),
    Example("a GPU that is not current", "FSDP(mlp().cuda(dist.get_rank()))", "fs_compat FS303", "torch", runs=False),
]
