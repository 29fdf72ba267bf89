"""Getting the shards, and going through them. fairscale had one for each flat unit, and torch one per parameter."""

import ast
import re

from codemods.engine import containers, reaching, syntax
from codemods.engine.roles import Role, columns_of
from codemods.engine.run import Action, Use
from codemods.engine.values import SIZE, Container, Shard, Unit, only
from codemods.report.catalog import held_back
from codemods.rules.audit import SHARDED_MODULES, Audit, is_method
from codemods.rules.registry import Example, claims

_IN_ANY_ORDER = {"iter", "list", "tuple", "set", "filter", "map", "itertools.chain", "any", "all", "sum"}
_GIVES_THE_NEXT = re.compile(r"next|len|(numpy\.)?random\..*|torch\.rand\w*")
_SAME_FOR_ALL = ("device", "dtype", "is_cuda")


@claims(*SHARDED_MODULES)
def getting(audit: Audit, use: Use) -> bool:
    if not is_method(use, "parameters", "zero_grad", "requires_grad_") or use.arguments is None:
        return False
    if use.name == "parameters" and _is_only_described(syntax.parent(use.node)):
        # In a forward, fairscale showed the compute dtype.
        is_dtype = syntax.last_name(syntax.parent(syntax.parent(use.node))) == "dtype"
        return not (is_dtype and use.moment.units and audit.may_be("mixed_precision", True))
    if use.name == "parameters" and use.arguments.everything():
        return False
    # The helper makes a unit answer with its shards at all times.
    is_holder = audit.roles.of(use.subject, use) is Role.HOLDER
    if is_holder and audit.may_be_gathered(use):
        audit.doubt(held_back.OPTIMIZER_ORDER, use.node, "after a forward, this may miss the shards")
    return is_holder or (isinstance(use.subject, Unit) and not use.moment.units)


def _is_only_described(first: ast.AST) -> bool:
    """As in `next(model.parameters()).device`."""
    is_first = isinstance(first, ast.Call) and syntax.dotted(first.func) == "next"
    return is_first and syntax.last_name(syntax.parent(first)) in _SAME_FOR_ALL


@claims(Role.PARAMETER_LIST)
def arranging(audit: Audit, use: Use) -> bool:
    assert isinstance(use.subject, Container)
    if _is_only_described(use.node):
        return True
    roles = {audit.roles.of(item, use) for item in columns_of(use.subject)}
    if Role.PARAMETER in roles or Role.RUNNING_PARAMETER in roles:
        return False  # Taken before wrapping, or from a module whose parameters fairscale had flattened away.
    if audit.has_same_shards:
        return True
    if use.name == "zip" and isinstance(use.node, ast.Call):
        return all(containers.holds_shards(audit.run, audit.run.seen[column]) for column in use.node.args)
    return use.name in _IN_ANY_ORDER and not _counts(audit, use.node)


def _counts(audit: Audit, loop: ast.AST) -> bool:
    """Whether a loop's result may depend on the number of its rounds, or a round on those before it."""
    if isinstance(loop, ast.comprehension):
        loop = syntax.parent(loop)
        results = audit.run.unpacked(audit.run.seen[loop])
        is_asked = syntax.dotted(getattr(syntax.parent(loop), "func", loop)) in ("any", "all")
        if not is_asked and SIZE not in results and not only(Shard, results):
            return True
    elif not isinstance(loop, ast.For):
        return False
    for node in syntax.walk(loop):
        is_group = any("params" in each.fields and each.site is node for each in only(Container, audit.run.seen[node]))
        is_position = isinstance(node, ast.Call) and _GIVES_THE_NEXT.fullmatch(syntax.qualified_name(node.func))
        if is_group or is_position or _outlives(audit, loop, node) or isinstance(node, ast.Break | ast.Return):
            return True
        target = node.target if isinstance(node, ast.AugAssign) else syntax.assigned_to(node)
        value = node.value if isinstance(node, ast.AugAssign) else node
        if target is None or SIZE in audit.run.seen[value] or only(Shard, audit.run.seen[value]):
            continue
        reads_itself = any(syntax.dotted(each) == syntax.dotted(target) != "" for each in ast.walk(value))
        if reads_itself or (isinstance(node, ast.AugAssign) and not only(Shard, audit.run.seen[target])):
            return True
    return False


def _outlives(audit: Audit, loop: ast.AST, node: ast.AST) -> bool:
    """Whether a variable still holds the last shard after the loop."""
    if not isinstance(node, ast.Name) or not isinstance(node.ctx, ast.Store):
        return False
    reads = [read for read in reaching.reads_of(node) if only(Shard, audit.run.seen[read])]
    return not all(syntax.contains(loop, read) for read in reads)


@claims(Role.SHARD, Role.PARAMETER)
def describing(audit: Audit, use: Use) -> bool:
    return use.action is Action.READ and use.name in (*_SAME_FOR_ALL, "requires_grad")


EXAMPLES = [
    Example(
        "an optimizer and zero_grad after an evaluation",
        """
        model = FSDP(mlp())
        print(model(batch(0)).sum().item(), next(model.parameters()).device)
        optimizer = sgd([p for p in model.parameters() if p.requires_grad])
        for step in range(2):
            model(batch(step)).sum().backward()
            optimizer.step()
            with torch.no_grad():
                model(batch(9))
            model.zero_grad()
        save(model)
        """,
    ),
    Example(
        "rates by position",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        groups, rate = [], 0.1
        for p in model.parameters():
            groups.append({"params": [p], "lr": rate})
            rate = rate / 2
        train(model, sgd(groups))
        """,
        "fs_compat FS304",
        "torch",
    ),
    Example(
        "the parameters of a module that only holds units",
        "model = nn.Sequential(FSDP(mlp()))\nprint(model(batch(0)).sum().item())\nfit(model)",
        "fs_compat FS305",
        "torch",
    ),
    Example("a count of tensors", "print(sum(1 for p in FSDP(mlp()).parameters()))", "fs_compat FS304", "torch"),
]
