"""Which bindings of a name can reach a place where it is read."""

import ast
import bisect

from codemods.engine import syntax
from codemods.engine.syntax import Binding, Loop


def bindings_for(name: ast.Name) -> list[Binding]:
    """Empty for builtins and star imports."""
    if "_reaching" not in vars(name):
        vars(name)["_reaching"] = _bindings_for(name)
    found: list[Binding] = vars(name)["_reaching"]
    return found


def _bindings_for(name: ast.Name) -> list[Binding]:
    owner = syntax.scope_of(name).owner_of(name.id)
    if owner is None:
        return []
    bindings, home = owner.bindings[name.id], syntax.function_of(name)
    if isinstance(owner.node, syntax.Comprehension):
        return bindings
    if isinstance(owner.node, ast.ClassDef):
        # A class body reads the outer name until it has bound its own.
        earlier = [binding for binding in bindings if _takes_effect(binding) <= syntax.start(name)]
        outer = owner.outer.owner_of(name.id) if owner.outer else None
        return earlier or (outer.bindings[name.id] if outer else [])
    if len(bindings) == 1 or owner.node is not home:
        return bindings

    local, others = _in_order(owner, name.id)
    found, latest = [], None
    for index in reversed(range(bisect.bisect_right(local, syntax.start(name), key=_takes_effect))):
        if latest and _takes_effect(local[index]) < _takes_effect(latest):
            break
        if not exclusive(local[index].node, name):
            found.append(local[index])
            latest = latest or (local[index] if _always_runs_before(local[index], name) else None)
    found.reverse()
    loops = [above for _, above in syntax.steps_up(name) if isinstance(above, Loop)]
    loops = [loop for loop in loops if not (latest and syntax.contains(loop, latest.node))]
    if loops:  # What the last round bound.
        first = bisect.bisect_left(local, syntax.start(loops[-1]), key=_takes_effect)
        last = bisect.bisect_right(local, syntax.end(loops[-1]), key=_takes_effect)
        found += local[first:last]
    return list(dict.fromkeys(found + others))


def _in_order(scope: syntax.Scope, name: str) -> tuple[list[Binding], list[Binding]]:
    """The bindings in a scope's own code, by when they take effect; and those in functions inside it."""
    if name not in scope.ordered_bindings:
        local, others = scope.ordered_bindings[name] = [], []
        for binding in scope.bindings[name]:
            is_own = isinstance(binding.node, ast.arg) or syntax.function_of(binding.node) is scope.node
            (local if is_own else others).append(binding)
        local.sort(key=_takes_effect)
    return scope.ordered_bindings[name]


def _takes_effect(binding: Binding) -> tuple[int, int]:
    node = binding.node
    if isinstance(node, ast.arg | ast.ExceptHandler | ast.MatchAs):
        return syntax.start(node)
    if isinstance(above := syntax.parent(node), ast.NamedExpr):
        return syntax.end(above)
    statement = syntax.statement_of(node)
    if isinstance(statement, ast.For | ast.AsyncFor):
        return syntax.end(statement.iter)
    return syntax.end(node if isinstance(statement, ast.With | ast.AsyncWith) else statement)


def _always_runs_before(binding: Binding, name: ast.Name) -> bool:
    if isinstance(binding.node, ast.arg | ast.ExceptHandler | ast.MatchAs):
        return False
    statement = syntax.statement_of(binding.node)
    if isinstance(statement, ast.For | ast.AsyncFor):
        return any(syntax.contains(inner, name) for inner in statement.body)
    if isinstance(syntax.parent(binding.node), ast.NamedExpr) or getattr(statement, "value", True) is None:
        return False
    while isinstance(above := syntax.parent(statement), ast.With | ast.AsyncWith):
        statement = above
    for child, parent in syntax.steps_up(name):
        if parent is above:
            return isinstance(child, ast.stmt) and syntax.block_of(child) is syntax.block_of(statement)
    return False


def exclusive(first: ast.AST, second: ast.AST) -> bool:
    """Whether the two nodes of one function stand in different arms of a conditional."""
    arms = {above: child for child, above in syntax.steps_up(first)}
    for child, above in syntax.steps_up(second):
        if above in arms:
            pair = {arms[above], child}
            if isinstance(above, ast.IfExp):
                return pair == {above.body, above.orelse}
            blocks = {id(syntax.block_of(each)) for each in pair if isinstance(each, ast.stmt)}
            return isinstance(above, ast.If) and len(blocks) == 2
    return False


def reads_of(target: ast.AST) -> list[ast.Name]:
    """The places in its file that can read what a stored name or an argument holds."""
    name = target.arg if isinstance(target, ast.arg) else syntax.last_name(target)
    return [
        node
        for node in syntax.module_of(target).reads.get(name, [])
        if any(binding.node is target for binding in bindings_for(node))
    ]
