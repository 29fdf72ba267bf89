"""Where torch's FSDP cannot work with a reentrant checkpoint, which runs a backward pass of its own.

FSDP1 frees a unit's weights at the end of the first such pass that touches them, and raises when they are needed again.
`fully_shard` reduces the gradients of a unit inside a checkpoint once per backward, and loses those of a second run.
"""

import ast
import itertools

from codemods.analysis.review import quote
from codemods.engine import modules, syntax, vocabulary
from codemods.engine.run import Use
from codemods.engine.values import Outside, Unit, Value, only
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks

_TORCHS = Outside(vocabulary.CHECKPOINT)


@checks()
def checkpoints(audit: Audit) -> None:
    fragile = {unit for unit in audit.units if any(_TORCHS in run.moment.contexts for run in audit.forwards[unit])}
    if audit.has_reentrant_checkpoints:
        for module in audit.members:
            own = [unit for unit in module.units if unit.module is module and not unit.is_superseded]
            if not module.is_checkpointed and not any(unit.is_checkpointed for unit in own):
                continue
            if audit.is_fsdp2:
                fragile.update(only(Unit, modules.tree(module)))
            elif own:
                fragile.update(own)
            elif any(map(modules.is_parameter, modules.tree(module))):
                message = "FSDP1 fails on a checkpoint that holds only some of a unit's weights"
                audit.refuse(held_back.CHECKPOINT_IN_UNIT, module.site, message)
    repeated = _repeated_modules(audit) if fragile else {}
    for unit in fragile:
        if node := _second_run(audit, unit) or repeated.get(unit):
            message = f"{quote(node)} may run a checkpointed unit twice before one backward pass"
            audit.doubt(held_back.CHECKPOINT_IN_UNIT, node, message)


def _second_run(audit: Audit, unit: Unit) -> ast.AST | None:
    backwards = [use.time for use in [*audit.calls_named("backward"), *audit.calls_named("torch.autograd.backward")]]
    runs = [run for run in audit.forwards[unit] if run.moment.has_gradients]
    for first, second in itertools.pairwise(runs):
        is_trained_later = any(time > second.time for time in backwards)
        if not is_trained_later or any(first.time < time < second.time for time in backwards):
            continue
        is_elsewhere = first.node is not second.node or first.moment.frame is not second.moment.frame
        if not _are_exclusive(first, second) and (is_elsewhere or _repeats(audit, unit, second)):
            return second.node
    return None


def _are_exclusive(first: Use, second: Use) -> bool:
    arms = {(each.test, each.frame, each.outcome) for each in first.moment.conditions}
    return any((each.test, each.frame, not each.outcome) in arms for each in second.moment.conditions)


def _repeats(audit: Audit, unit: Unit, run: Use) -> bool:
    """Whether a loop runs the same unit again, and not the next of those that this one stands for."""
    trained = {loop.node for use in audit.calls_named("backward") for loop in use.moment.loops}
    sites = [run.node, *(site for site, _ in run.moment.calls)]
    indexed = [site for site in sites if isinstance(getattr(site, "func", None), ast.Subscript)]
    for loop in run.moment.loops:
        over_layers = any(unit in modules.tree(item) for item in audit.run.unpacked(set(loop.items)))
        if loop.node not in trained and not over_layers and not any(syntax.contains(loop.node, s) for s in indexed):
            return True
    return False


def _repeated_modules(audit: Audit) -> dict[Value, ast.AST]:
    """As in `[block] * 3`, or `[block for _ in range(3)]`."""
    found: dict[Value, ast.AST] = {}
    for module in audit.run.files:
        repeated: list[ast.expr] = [node.left for node in module.all(ast.BinOp) if isinstance(node.op, ast.Mult)]
        lists: list[ast.ListComp | ast.GeneratorExp] = [*module.all(ast.ListComp), *module.all(ast.GeneratorExp)]
        for node in lists:
            if isinstance(node.elt, ast.Name) and node.elt.id not in syntax.inner_scope(node).bindings:
                repeated.append(node.elt)
        for each in repeated:
            for item in audit.run.unpacked(audit.run.seen[each]):
                found.update(dict.fromkeys(modules.tree(item), each))
    return found


EXAMPLES = [
    Example(
        "a checkpoint on part of a unit",
        "fit(FSDP(nn.Sequential(mlp(), checkpoint_wrapper(mlp())), flatten_parameters=False))",
        "torch",
        "fs_compat FS310",
    ),
    Example(
        "a unit inside a checkpoint that runs twice",
        """
        model = FSDP(nn.Sequential(mlp(), checkpoint_wrapper(nn.Sequential(FSDP(mlp())))))
        (model(batch(0)) + model(batch(1))).sum().backward()
        """,
        "fs_compat FS310",
        runs=False,
    ),
]
