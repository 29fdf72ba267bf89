"""Which bindings of a name can reach a place where it is read."""

import ast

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

    local = [b for b in bindings if isinstance(b.node, ast.arg) or syntax.function_of(b.node) is home]
    earlier = [b for b in local if _takes_effect(b) <= syntax.start(name) and not exclusive(b.node, name)]
    latest = max((b for b in earlier if _always_runs_before(b, name)), key=_takes_effect, default=None)
    found = [b for b in earlier if latest is None or _takes_effect(b) >= _takes_effect(latest)]
    loops = [
        above
        for _, above in syntax.steps_up(name)
        if isinstance(above, Loop) and not (latest and syntax.contains(above, latest.node))
    ]
    found += [b for b in local if b not in found and loops and syntax.contains(loops[-1], b.node)]
    return found + [binding for binding in bindings if binding not in local]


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
    path = set(syntax.ancestors(name))
    return above in path and any(inner in path for inner in syntax.block_of(statement))


def exclusive(first: ast.AST, second: ast.AST) -> bool:
    """Whether the two nodes of one function stand in different arms of a conditional."""
    arms = {above: child for child, above in syntax.steps_up(first)}
    for child, above in syntax.steps_up(second):
        if above in arms:
            pair = {arms[above], child}
            if isinstance(above, ast.IfExp):
                return pair == {above.body, above.orelse}
            return isinstance(above, ast.If) and bool(pair & set(above.body)) and bool(pair & set(above.orelse))
    return False


def reads_of(target: ast.AST) -> list[ast.Name]:
    """The places in its file that can read what a stored name or an argument holds."""
    name = target.arg if isinstance(target, ast.arg) else syntax.last_name(target)
    return [
        node
        for node in syntax.module_of(target).reads.get(name, [])
        if any(binding.node is target for binding in bindings_for(node))
    ]
