"""Work on each element by itself gives the same however the parameters are cut: moving averages, clamps, scaling."""

import ast
import re

from codemods.engine import containers, reaching, syntax
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import NONE, RANK, Shard
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, claims

_METHODS = {"mul", "div", "add", "sub", "lerp", "clamp", "copy", "zero", "fill", "neg", "clone", "detach"}
_CLIP_BY_VALUE = "torch.nn.utils.clip_grad_value_"


@claims(Role.SHARD)
def elementwise(audit: Audit, use: Use) -> bool:
    shard = use.subject
    assert isinstance(shard, Shard)
    if use.action is Action.READ:
        return use.name in ("data", "grad")
    if use.action is Action.WRITE:
        return use.name == "grad" and use.given(0) == {NONE}
    if not audit.is_fsdp2 and not audit.has_same_shards:
        return False  # FSDP1 gives no gradient at all to a rank's empty part of a parameter.
    if use.name in ("detach", _CLIP_BY_VALUE):
        return True
    name = use.name.removeprefix("?.").removeprefix("torch._foreach_").removesuffix("_")
    is_arithmetic = use.name == "operator" and not isinstance(getattr(use.node, "op", None), ast.MatMult)
    is_outside_autograd = shard.is_detached or not use.moment.has_gradients
    if not is_outside_autograd or not (is_arithmetic or name in _METHODS):
        return False
    node = use.node
    operands = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        operands = [*node.args, *(keyword.value for keyword in node.keywords)]
    return all(_is_same_on_all_ranks(audit, each, set()) for each in operands)


def _is_same_on_all_ranks(audit: Audit, node: ast.AST, met: set[ast.AST]) -> bool:
    """A factor that each rank takes from its own batch would reach other elements now."""
    values = audit.run.seen[node]
    if node in met or containers.holds_shards(audit.run, values):
        return True
    met.add(node)
    if RANK in values:
        return False
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Name):
        parts = [syntax.assigned_value(target) or target for _, target in reaching.bindings_for(node)]
        parts = [part for part in parts if not isinstance(part, ast.Name) or isinstance(part.ctx, ast.Load)]
    elif isinstance(node, ast.Call):
        is_pure = re.fullmatch(r"min|max|float|int|math\.\w+|.*\.get_world_size", syntax.qualified_name(node.func))
        if not is_pure:
            return False
        parts = [*node.args]
    elif not isinstance(node, ast.BinOp | ast.UnaryOp | ast.IfExp | ast.Subscript):
        return syntax.last_name(node) != "shape"  # A constant or a setting.
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return True
    return all(_is_same_on_all_ranks(audit, part, met) for part in parts)


EXAMPLES = [
    Example(
        "a moving average, and clipping by value",
        """
        model, average = FSDP(mlp()), FSDP(mlp())
        optimizer = sgd(model.parameters())
        for step in range(2):
            model(batch(step)).sum().backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.5)
            optimizer.step()
            for slow, fast in zip(average.parameters(), model.parameters()):
                slow.data.mul_(0.9).add_(0.1 * fast.data)
                fast.grad = None
        save(average)
        """,
    ),
    Example(
        "a norm of this rank's shards",
        "print([p.data.norm().item() for p in FSDP(mlp()).parameters()])",
        "fs_compat FS304",
        "torch",
    ),
    Example(
        "a factor from this rank's batch",
        """
        model = FSDP(mlp())
        count = (batch(0) > 0).sum().item()
        for p in model.parameters():
            p.data.div_(count)
        fit(model)
        """,
        "fs_compat FS304",
        "torch",
    ),
]
