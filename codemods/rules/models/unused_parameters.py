"""FSDP1 gives zero gradients to unused parameters. If they were not flattened, fairscale gave them none."""

import ast

from codemods.engine import modules, syntax
from codemods.engine.conditions import FSDP
from codemods.engine.roles import Role
from codemods.engine.run import Action
from codemods.engine.values import Value, bare
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks

_CUTS_GRADIENT = {
    "detach",
    "data",
    "argmax",
    "argmin",
    "topk",
    "item",
    "long",
    "int",
    "sample",
    "append",
    "multinomial",
}


@checks()
def unused_parameters(audit: Audit) -> None:
    if not audit.is_fsdp2 and not audit.has_same_shards and audit.calls_named("backward") and _may_skip_any(audit):
        message = "FSDP1 would give zero gradients to unused parameters that are not flattened"
        audit.doubt(held_back.UNUSED_PARAMETERS, audit.units[0].site, message)


def _may_skip_any(audit: Audit) -> bool:
    """Unless every module runs, and each forward is one chain of steps that ends in one tensor."""
    ran: set[Value] = set()
    for use in audit.uses_of(Role.UNIT, Role.RUNNING_MODULE, Role.RUNNING_PARAMETER):
        if use.moment.has_gradients and use.action is not Action.READ and use.name != FSDP:
            ran.add(bare(use.subject))
    functions = {use.moment.frame.node for use in audit.run.uses if use.moment.units and use.name != "__result__"}
    if not all(_is_one_chain(function) for function in functions if isinstance(function, syntax.Function)):
        return True
    for module in audit.members:
        is_own_parameter = (
            modules.is_parameter(module) and syntax.last_name(getattr(module.site, "func", module.site)) == "Parameter"
        )
        is_layer = (
            modules.is_module(module) and not modules.has_no_forward(module) and module.path != modules.INSIDE_A_LAYER
        )
        if (is_layer or is_own_parameter) and module not in ran:
            return True
    return False


def _is_one_chain(forward: ast.AST) -> bool:
    for node in ast.walk(forward):
        if isinstance(node, ast.If | ast.IfExp | ast.While | ast.BoolOp | ast.Compare | ast.With | ast.Try | ast.Break):
            return False
        if isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple | ast.Dict | ast.List):
            return False
        if isinstance(node, ast.Attribute) and (node.attr in _CUTS_GRADIENT or isinstance(node.ctx, ast.Store)):
            return False
        if isinstance(node, ast.Call) and not syntax.dotted(node.func) and _is_chosen(node.func):
            return False
        if isinstance(node, ast.For) and not syntax.dotted(node.iter):
            return False
    return True


def _is_chosen(callee: ast.expr) -> bool:
    """As `self.heads[task]` or `getattr(self, task)` is."""
    return isinstance(callee, ast.Call) or (
        isinstance(callee, ast.Subscript) and not isinstance(callee.slice, ast.Constant)
    )


EXAMPLES = [
    Example(
        "a spare layer",
        """
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
                self.spare = nn.Linear(8, 8)

        model = FSDP(Net(), flatten_parameters=False)
        train(model, sgd(model.parameters()))
        print(any(p.grad is None for p in model.parameters()))
        """,
        "torch",
        "fs_compat FS306",
    ),
    Example(
        "a head for each task",
        """
        class Net(nn.Sequential):
            def forward(self, x, task=0):
                return self[task](x)

        model = FSDP(Net(mlp(), mlp()), flatten_parameters=False)
        train(model, sgd(model.parameters()))
        """,
        "torch",
        "fs_compat FS306",
    ),
]
