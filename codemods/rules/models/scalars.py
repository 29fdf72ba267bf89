"""torch cannot shard a parameter with no dimensions."""

import ast

from codemods.engine import modules, reaching, syntax
from codemods.engine.values import paths
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks

_BY_SIZE = {"ones", "zeros", "empty", "rand", "randn", "full"}
_FROM_NUMBERS = {"tensor", "as_tensor", "scalar_tensor", "array"}
_REDUCING = {"sum", "mean", "std", "var", "norm", "max", "min", "prod", "squeeze"}
_SHAPING = {"view", "reshape", "unsqueeze", "repeat", "expand", "cat", "stack", "arange", "linspace", "eye"}


@checks()
def scalars(audit: Audit) -> None:
    for member in audit.members:
        call = member.site
        if modules.is_parameter(member) and isinstance(call, ast.Call) and syntax.last_name(call.func) == "Parameter":
            data = syntax.argument(call, 0, "data")
            answer = _has_dimensions(data, 0) if data else True
            if answer is False or (answer is None and data and "torch.tensor()" in paths(audit.run.seen[data])):
                audit.doubt(held_back.MODEL_SHAPE, call, "torch cannot shard a parameter with no dimensions")


def _has_dimensions(node: ast.expr, depth: int) -> bool | None:
    """None for a number, or if nothing is known. torch raises for a scalar that is missed."""
    parts: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    elif isinstance(node, ast.UnaryOp):
        parts = [node.operand]
    elif isinstance(node, ast.Name) and depth < 8:
        parts = [value for _, target in reaching.bindings_for(node) if (value := syntax.assigned_value(target))]
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.value, ast.Call):
        return False if syntax.last_name(node.value.func) in _BY_SIZE and len(node.value.args) == 1 else None
    elif isinstance(node, ast.Call):
        name, first = syntax.last_name(node.func), node.args[0] if node.args else None
        if name in _BY_SIZE and first:
            return not _may_be_empty(first)
        if name in _FROM_NUMBERS:
            return isinstance(first, ast.List | ast.Tuple | ast.ListComp)
        if name in _SHAPING:
            return True
        if name in _REDUCING and not node.args and not node.keywords:
            return False
        parts = [*node.args[:1], *([node.func.value] if isinstance(node.func, ast.Attribute) else [])]
    answers = {_has_dimensions(part, depth + 1) for part in parts}
    return max((answer for answer in answers if answer is not None), default=None)


def _may_be_empty(size: ast.expr) -> bool:
    sizes = [size]
    if isinstance(size, ast.Name):
        sizes = [value for _, target in reaching.bindings_for(size) if (value := syntax.assigned_value(target))]
    return any(isinstance(node, ast.List | ast.Tuple) and not node.elts for each in sizes for node in ast.walk(each))


EXAMPLES = [
    Example(
        "a temperature",
        """
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
                start = torch.tensor(0.7)
                self.scale = nn.Parameter(torch.log(start))

            def forward(self, x):
                return super().forward(x) * self.scale

        fit(FSDP(Net()))
        """,
        "fs_compat FS308",
    ),
]
