"""Code that only one rank runs."""

import ast
import re

from codemods.analysis import syntax
from codemods.analysis.escapes import Escapes
from codemods.analysis.flow.objects import decorators
from codemods.analysis.flow.values import Func, is_sharded, only
from codemods.analysis.models import Models
from codemods.analysis.order import holds, statements_before

_RANK = re.compile(r"(?i)(.*_)?rank(_.*)?|process_index|gpu")
_LEADER = re.compile(
    r"(?i)_?(is_)?((local|world|global)_)?((main|master|primary|chief)(_proc(ess)?|_rank)|zero|rank_?(0|zero))"
    r"|_?is_(main|master|primary|chief|leader)|master"
)
_DECORATOR = re.compile(r"(?i).*(rank_?(0|zero)|master|main(_process)?|primary)_only|(only_)?on_(main|master|rank).*")


def guard_of(models: Models, node: ast.AST, seen: frozenset[ast.AST] = frozenset()) -> ast.AST | None:
    """The test or decorated function that lets only one rank reach `node`, directly or through callers."""
    for child, above in syntax.steps_up(node):
        if isinstance(above, ast.If | ast.IfExp) and child is not above.test:
            in_body = syntax.is_in_body(child, above)
            if _picks_one_rank(above.test, in_body) and not _other_arm_matches(above, in_body, node):
                return above.test
    for statement in statements_before(node):
        leaves = isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return | ast.Continue)
        if leaves and isinstance(statement, ast.If) and _picks_one_rank(statement.test, False):
            return statement.test
    function = syntax.function_of(node)
    if any(_DECORATOR.fullmatch(name) for name in decorators(function)):
        return function
    callers = sorted(models.flow.callers.get(function, set()) - seen, key=syntax.start)
    for caller in callers if len(seen) < 6 else ():
        if _may_bring_model(models, caller) and (guard := guard_of(models, caller, seen | {caller})):
            return guard
    return None


def _picks_one_rank(test: ast.expr, outcome: bool) -> bool:
    """Whether `test` comes out as `outcome` on one rank at most."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _picks_one_rank(test.operand, not outcome)
    if isinstance(test, ast.BoolOp):
        return isinstance(test.op, ast.And) == outcome and any(_picks_one_rank(part, outcome) for part in test.values)
    if isinstance(test, ast.Compare):
        sides = [test.left, *test.comparators]
        if not any(_RANK.fullmatch(_word(side)) for side in sides) or not any(map(_is_fixed, sides)):
            return False
        return isinstance(test.ops[0], ast.Eq | ast.In | ast.LtE | ast.Lt) == outcome
    return bool((_LEADER if outcome else _RANK).fullmatch(_word(test)))


def _word(node: ast.expr) -> str:
    return syntax.last_name(node.func if isinstance(node, ast.Call) else node)


def _is_fixed(node: ast.expr) -> bool:
    items = node.elts if isinstance(node, ast.List | ast.Tuple | ast.Set) else [node]
    return any(isinstance(item, ast.Constant) and item.value == 0 for item in items)


def _other_arm_matches(branch: ast.If | ast.IfExp, in_body: bool, node: ast.AST) -> bool:
    other = branch.orelse if in_body else branch.body
    callee = syntax.text_of(node.func) if isinstance(node, ast.Call) else None
    arms: list[ast.AST] = [*other] if isinstance(other, list) else [other]
    return any(holds(arm, lambda n: isinstance(n, ast.Call) and syntax.text_of(n.func) == callee) for arm in arms)


def _may_bring_model(models: Models, caller: ast.AST) -> bool:
    """False if the call passes only plain modules, as when a shared helper evaluates an unsharded copy."""
    if not isinstance(caller, ast.Call):
        return True
    escapes = Escapes(models)
    given = set().union(*(escapes.held_by(item) for item in [*caller.args, *(k.value for k in caller.keywords)]))
    given |= {method.receiver for method in only(Func, models.flow.of(caller.func)) if method.receiver}
    modules = [value for value in given | models.flow.of(caller.func) if models.flow.is_module(value)]
    return not modules or any(map(is_sharded, modules))
