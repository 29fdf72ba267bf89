"""fairscale gave no gradient to a flat unit that a step skipped. The helper gives zeros to all that is unused."""

import ast

from codemods.engine import syntax
from codemods.engine.run import Use
from codemods.engine.values import Unit
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit, is_root
from codemods.rules.registry import Example, checks


@checks()
def skipped_units(audit: Audit) -> None:
    if not audit.is_fsdp2:
        return
    for unit in audit.units:
        runs = [run for run in audit.forwards[unit] if run.moment.has_gradients]
        if is_root(unit) or unit.is_automatic or not runs or not audit.may_be("flatten_parameters", True, unit):
            continue
        if not _runs_every_time(audit, unit, runs):
            audit.doubt(held_back.UNUSED_PARAMETERS, runs[0].node, "a step may skip this unit")


def _runs_every_time(audit: Audit, unit: Unit, runs: list[Use]) -> bool:
    arms = set()
    for run in runs:
        outside = {each.test for use in audit.forwards[run.moment.units[0]] for each in use.moment.conditions}
        own = [each for each in run.moment.conditions if each.test not in outside]
        own = [each for each in own if not _asks_for_unit(audit, each.test, unit)]
        if not own and not _is_picked_by_index(run):
            return True
        if len(own) == 1:
            arms.add((own[0].test, own[0].outcome))
    return any((test, not outcome) in arms for test, outcome in arms)


def _asks_for_unit(audit: Audit, test: ast.expr, unit: Unit) -> bool:
    """`if self.block is not None` is the same in every step."""
    return unit in audit.run.seen[test.left if isinstance(test, ast.Compare) else test]


def _is_picked_by_index(run: Use) -> bool:
    callee = getattr(run.node, "func", None)
    if not isinstance(callee, ast.Subscript) or isinstance(callee.slice, ast.Constant):
        return False
    return not any(syntax.function_of(loop.node) is syntax.function_of(callee) for loop in run.moment.loops)


EXAMPLES = [
    Example(
        "a head for each task",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.heads = mlp(), nn.ModuleList([FSDP(mlp()) for _ in range(1)])

            def forward(self, x, task=0):
                return self.heads[task](self.body(x))

        fit(FSDP(Net()))
        """,
        "fs_compat FS306",
        "torch",
    ),
]
