"""A parsed file, with each node's parent and scope, and the bindings that can reach each name."""

from __future__ import annotations

import ast
import collections
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeVar, cast

from codemods.files.source import Source
from codemods.report.findings import Location

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Loop = ast.For | ast.AsyncFor | ast.While
Import = ast.Import | ast.ImportFrom
Node = TypeVar("Node", bound=ast.AST)
_SINGLETONS = (ast.expr_context, ast.operator, ast.boolop, ast.unaryop, ast.cmpop)
_SCOPES = (Function, Comprehension, ast.ClassDef)


class Binding(NamedTuple):
    """`node` is a stored Name, an argument, an import's alias, a def, a class or an except clause."""

    name: str
    node: ast.AST


class Scope:
    def __init__(self, node: ast.AST, outer: Scope | None, module: Module) -> None:
        self.node, self.outer, self.module = node, outer, module
        self.bindings: dict[str, list[Binding]] = {}
        self.declared: dict[str, Scope] = {}  # By `global` and `nonlocal`.
        self.ordered_bindings: dict[str, tuple[list[Binding], list[Binding]]] = {}  # Filled by `reaching.py`.

    def owner_of(self, name: str) -> Scope | None:
        scope: Scope | None = self
        while scope is not None:
            if scope is self or not isinstance(scope.node, ast.ClassDef):
                if name in scope.declared:
                    return scope.declared[name].owner_of(name)
                if name in scope.bindings:
                    return scope
            scope = scope.outer
        return None


class Module:
    def __init__(self, source: Source) -> None:
        self.source, self.path, self.tree = source, source.path, source.parse()
        self.scope = Scope(self.tree, None, self)
        self.star_imports: list[ast.alias] = []
        self.binders: dict[str, list[ast.AST]] = {}  # In any scope.
        self._by_type: dict[type, list[ast.AST]] = collections.defaultdict(list)
        self._index()

    def all(self, kind: type[Node]) -> list[Node]:
        return cast(list[Node], self._by_type[kind])

    def _index(self) -> None:
        pending: list[tuple[ast.AST, ast.AST | None, Scope]] = [(self.tree, None, self.scope)]
        while pending:
            node, above, scope = pending.pop()
            vars(node).update(_parent=above, _scope=scope)
            self._by_type[type(node)].append(node)
            self._note_binding(node, scope)
            children = [child for child in ast.iter_child_nodes(node) if not isinstance(child, _SINGLETONS)]
            if isinstance(node, _SCOPES):
                inner = vars(node)["_inner"] = Scope(node, scope, self)
                inside = _own_children(node)
                pending += [(child, node, inner if child in inside else scope) for child in reversed(children)]
            else:
                pending += [(child, node, scope) for child in reversed(children)]
        # A comprehension's first iterable is evaluated outside it.
        for clause in self.all(ast.comprehension):
            owner = cast(Comprehension, parent(clause))
            if clause is owner.generators[0]:
                for node in walk(clause.iter):
                    if scope_of(node).node is owner:
                        vars(node)["_scope"] = scope_of(owner)

    def _note_binding(self, node: ast.AST, scope: Scope) -> None:
        name = None
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                name = node.id
                while isinstance(parent(node), ast.NamedExpr) and isinstance(scope.node, Comprehension) and scope.outer:
                    scope = scope.outer
        elif isinstance(node, ast.arg):
            name, scope = node.arg, inner_scope(parent(parent(node)))
        elif isinstance(node, ast.alias) and node.name == "*":
            self.star_imports.append(node)
        elif isinstance(node, ast.alias):
            name = bound_name(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler | ast.MatchAs):
            name = node.name
        elif isinstance(node, ast.Global | ast.Nonlocal) and scope.outer:
            scope.declared.update(
                dict.fromkeys(node.names, self.scope if isinstance(node, ast.Global) else scope.outer)
            )
        if name is not None:
            if name in scope.declared:
                scope = scope.owner_of(name) or scope.declared[name]
            scope.bindings.setdefault(name, []).append(Binding(name, node))
            self.binders.setdefault(name, []).append(node)

    @functools.cached_property
    def reads(self) -> dict[str, list[ast.Name]]:
        found: dict[str, list[ast.Name]] = {}
        for name in self.all(ast.Name):
            if not isinstance(name.ctx, ast.Store) or isinstance(parent(name), ast.AugAssign):
                found.setdefault(name.id, []).append(name)
        return found

    @functools.cached_property
    def attributes(self) -> dict[str, list[ast.Attribute]]:
        found: dict[str, list[ast.Attribute]] = {}
        for node in self.all(ast.Attribute):
            found.setdefault(node.attr, []).append(node)
        return found

    @functools.cached_property
    def may_have_pragmas(self) -> bool:
        return "fs-migrate" in self.source.text

    @functools.cached_property
    def lines(self) -> list[str]:
        return self.source.text.split("\n")

    def column(self, line: int, utf8_column: int) -> int:
        text = self.lines[line - 1]
        return utf8_column if text.isascii() else len(text.encode()[:utf8_column].decode())

    def span(self, node: ast.AST) -> tuple[int, int]:
        starts = self.source.line_starts
        first, last = (starts[line - 1] + self.column(line, column) for line, column in (start(node), end(node)))
        return first, last


def _own_children(node: ast.AST) -> set[ast.AST]:
    if isinstance(node, ast.Lambda):
        return {node.body}
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return set(node.body)
    return set(ast.iter_child_nodes(node))


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def parent(node: ast.AST) -> ast.AST:
    """The module is its own parent."""
    return cast(ast.AST, vars(node)["_parent"] or node)


def ancestors(node: ast.AST) -> Iterator[ast.AST]:
    while (above := vars(node)["_parent"]) is not None:
        yield (node := above)


def steps_up(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each (child, parent) pair from `node` up to its function or module."""
    for above in ancestors(node):
        yield node, above
        if isinstance(above, Function):
            return
        node = above


def walk(node: ast.AST) -> Iterator[ast.AST]:
    return (child for child in ast.walk(node) if not isinstance(child, _SINGLETONS))


def contains(outer: ast.AST, node: ast.AST) -> bool:
    return node is outer or outer in ancestors(node)


def scope_of(node: ast.AST) -> Scope:
    return cast(Scope, vars(node)["_scope"])


def inner_scope(node: ast.AST) -> Scope:
    return cast(Scope, vars(node)["_inner"])


def module_of(node: ast.AST) -> Module:
    return scope_of(node).module


def function_of(node: ast.AST) -> ast.AST:
    """The function whose call runs `node`, else its module's tree."""
    scope = scope_of(node)
    while scope.outer and not isinstance(scope.node, Function):
        scope = scope.outer
    return scope.node


def statement_of(node: ast.AST) -> ast.stmt:
    return next(above for above in (node, *ancestors(node)) if isinstance(above, ast.stmt))


def block_of(statement: ast.stmt) -> list[ast.stmt]:
    fields: list[list[ast.stmt]] = [getattr(parent(statement), name, []) for name in ("finalbody", "orelse", "body")]
    return next(block for block in fields if block and start(block[0]) <= start(statement))


def start(node: ast.AST) -> tuple[int, int]:
    return vars(node).get("lineno", 1), vars(node).get("col_offset", 0)


def end(node: ast.AST) -> tuple[int, int]:
    return vars(node).get("end_lineno", 1), vars(node).get("end_col_offset", 0)


def first_line(statement: ast.stmt) -> int:
    """That of its first decorator, if it has any."""
    return min(start(node)[0] for node in [statement, *getattr(statement, "decorator_list", [])])


def text_of(node: ast.AST) -> str:
    module = module_of(node)
    first, last = module.span(node)
    return module.source.text[first:last]


def locate(node: ast.AST) -> Location:
    module = module_of(node)
    line, column = start(node)
    return module.source.locate(line, module.column(line, column))


def last_name(node: ast.AST) -> str:
    """`c` for both `c` and `a.b.c`."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def dotted(node: ast.AST) -> str:
    """The text of a chain of names such as `a.b.c`; empty for anything else."""
    if isinstance(node, ast.Attribute):
        return f"{head}.{node.attr}" if (head := dotted(node.value)) else ""
    return node.id if isinstance(node, ast.Name) else ""


def call_of(node: ast.AST) -> ast.Call | None:
    """The call whose callee `node` is."""
    above = parent(node)
    return above if isinstance(above, ast.Call) and above.func is node else None


def call_taking(node: ast.AST) -> ast.Call | None:
    """The call of which `node` is an argument."""
    above = parent(node)
    if isinstance(above, ast.keyword | ast.Starred):
        above = parent(above)
    return above if isinstance(above, ast.Call) and above.func is not node else None


def keyword(call: ast.Call, name: str) -> ast.keyword | None:
    return next((item for item in call.keywords if item.arg == name), None)


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    if position < len(call.args) and not any(isinstance(item, ast.Starred) for item in call.args[: position + 1]):
        return call.args[position]
    return item.value if (item := keyword(call, name)) else None


def has_unpacking(call: ast.Call) -> bool:
    return any(isinstance(item, ast.Starred) for item in call.args) or any(item.arg is None for item in call.keywords)


def assigned_value(target: ast.AST) -> ast.expr | None:
    """The right side, if `target` is the whole left side of an assignment."""
    above = parent(target)
    if isinstance(above, ast.Assign | ast.AnnAssign | ast.NamedExpr) and above.value is not target:
        return above.value
    return None


def assigned_to(value: ast.AST) -> ast.expr | None:
    """The left side, if `value` is the whole right side of an assignment with one target."""
    above = parent(value)
    if isinstance(above, ast.Assign) and above.value is value and len(above.targets) == 1:
        return above.targets[0]
    return above.target if isinstance(above, ast.AnnAssign) and above.value is value else None


def stands_alone(node: ast.AST) -> bool:
    """Whether any expression can take the node's place without parentheses."""
    above = parent(node)
    return isinstance(above, ast.Assign | ast.AnnAssign | ast.Return | ast.keyword | ast.Dict) or bool(
        call_taking(node)
    )


def is_annotation(node: ast.AST) -> bool:
    return any(
        child is getattr(above, "annotation", None) or child is getattr(above, "returns", None)
        for child, above in steps_up(node)
    )


def is_tested(node: ast.AST) -> bool:
    """Whether only the truth or the identity of `node` is asked for."""
    above = parent(node)
    if isinstance(above, ast.Compare):
        return all(isinstance(operator, ast.Is | ast.IsNot) for operator in above.ops)
    if isinstance(above, ast.BoolOp):
        return is_tested(above)
    return getattr(above, "test", None) is node or (isinstance(above, ast.UnaryOp) and isinstance(above.op, ast.Not))


def imported_path(alias: ast.alias) -> str:
    """The dotted name of what an import binds."""
    statement = parent(alias)
    if isinstance(statement, ast.ImportFrom):
        return f"{'.' * statement.level}{statement.module or ''}.{alias.name}"
    return alias.name if alias.asname else bound_name(alias)


def qualified_name(node: ast.expr) -> str:
    """A chain of names, with its head replaced by what was imported under it."""
    head, dot, rest = dotted(node).partition(".")
    owner = scope_of(node).owner_of(head)
    aliases = [b.node for b in owner.bindings[head] if isinstance(b.node, ast.alias)] if owner else []
    return (imported_path(aliases[0]) if aliases else head) + dot + rest


def leading_statements(module: Module) -> list[ast.stmt]:
    """Those above the first function or class."""
    return list(itertools.takewhile(lambda each: not hasattr(each, "decorator_list"), module.tree.body))


def first_import_of_torch(module: Module) -> ast.stmt | None:
    """The first leading statement that loads torch, itself or through fairscale. A star import may bring it, too."""
    for statement in leading_statements(module):
        for node in ast.walk(statement):
            if isinstance(node, ast.alias) and function_of(node) is module.tree:
                is_conditional = any(isinstance(above, ast.If) for above in ancestors(node))
                library = imported_path(node).partition(".")[0]
                if not is_conditional and (library in ("torch", "fairscale", "fs_compat") or node.name == "*"):
                    return statement
    return None


def only_imports_and_flags(attempt: ast.Try) -> bool:
    """Whether nothing in a `try` but its imports can fail, and its blocks begin on lines of their own."""
    for statement in attempt.body:
        is_flag = isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(statement.value, ast.Constant)
        if not is_flag and not isinstance(statement, Import | ast.Pass):
            return False
    return not attempt.finalbody and all(map(starts_line, [attempt.body[0], *attempt.orelse[:1]]))


def starts_line(statement: ast.stmt) -> bool:
    module, (line, column) = module_of(statement), start(statement)
    return not module.lines[line - 1][: module.column(line, column)].strip()


def meaning(tree: ast.AST) -> str:
    """What a formatter leaves as it is. It may indent docstrings anew."""
    return "".join(ast.unparse(tree).split())
