"""Code that only one rank runs."""

import ast
import re

from codemods.engine import syntax
from codemods.engine.run import Action, Use
from codemods.engine.values import RANK, Condition
from codemods.rules.audit import Audit

# A rank often comes from a command line or a config, where it cannot be followed. A match can only add a finding.
_RANK = re.compile(r"(?i)(.*_)?rank(_.*)?|process_index|gpu")
_LEADER = re.compile(
    r"(?i)_?(is_)?((local|world|global)_)?((main|master|primary|chief)(_proc(ess)?|_rank)|zero|rank_?(0|zero))"
    r"|_?is_(main|master|primary|chief|leader)|master"
)


def one_rank_guard(audit: Audit, use: Use) -> ast.expr | None:
    """The test that lets only one rank reach a use."""
    for condition in use.moment.conditions:
        if _picks_one_rank(audit, condition) and not _other_arm_does_the_same(audit, use, condition):
            return condition.test
    return None


def _picks_one_rank(audit: Audit, condition: Condition) -> bool:
    test = condition.test
    if not isinstance(test, ast.Compare):
        return bool(_LEADER.fullmatch(_word(test))) if condition.outcome else bool(_RANK.fullmatch(_word(test)))
    sides = [test.left, *test.comparators]
    has_rank = any(RANK in audit.run.seen[side] or _RANK.fullmatch(_word(side)) for side in sides)
    has_zero = any(getattr(item, "value", None) == 0 for side in sides for item in getattr(side, "elts", [side]))
    return has_rank and has_zero and isinstance(test.ops[0], ast.Eq | ast.In | ast.LtE | ast.Lt) == condition.outcome


def _word(node: ast.expr) -> str:
    return syntax.last_name(node.func if isinstance(node, ast.Call) else node)


def _other_arm_does_the_same(audit: Audit, use: Use, condition: Condition) -> bool:
    for other in audit.calls_named("" if use.action is Action.CALL else use.name):
        if other.subject is not use.subject:
            continue
        for each in other.moment.conditions:
            is_written_out = bool(getattr(syntax.parent(each.test), "orelse", None))
            if each.test is condition.test and each.outcome != condition.outcome and is_written_out:
                return True
    return False
