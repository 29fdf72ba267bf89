"""The code that may lead to a wrap or to what it made, found by name before any value is followed."""

import ast
from collections.abc import Iterable

from codemods.engine import syntax
from codemods.engine.project import Project
from codemods.engine.syntax import Module


class Reach:
    def __init__(self, project: Project, seeds: Iterable[ast.AST]) -> None:
        self.project = project
        self.nodes: dict[ast.AST, None] = {}  # The seeds, and each mention of a name that leads to one.
        self.holders: dict[ast.AST, None] = {}  # The functions and classes in which those stand.
        self.names: dict[Module, set[str]] = {}  # The top-level names that lead to one.
        self._statements: set[ast.AST] = set()
        self._add(list(seeds))

    @property
    def modules(self) -> list[Module]:
        return sorted({syntax.module_of(node) for node in self.nodes}, key=lambda module: module.path)

    def add_name(self, module: Module, name: str) -> list[ast.AST]:
        """Return the mentions that are new."""
        known = len(self.nodes)
        self._add(self._mentions(module, name))
        return list(self.nodes)[known:]

    def _add(self, queue: list[ast.AST]) -> None:
        for node in queue:
            if node in self.nodes:
                continue
            self.nodes[node] = None
            module, statement = syntax.module_of(node), node
            for above in syntax.ancestors(node):
                if isinstance(above, syntax.Function | ast.ClassDef):
                    self.holders[above] = None
                if above is not module.tree:
                    statement = above
            if isinstance(node, ast.alias):
                queue += self._mentions(module, syntax.bound_name(node))
            elif statement not in self._statements:
                self._statements.add(statement)
                for name in _names_bound_by(statement):
                    queue += self._mentions(module, name)

    def _mentions(self, module: Module, name: str) -> list[ast.AST]:
        names = self.names.setdefault(module, set())
        if name in names:
            return []
        names.add(name)
        found: list[ast.AST] = []
        for read in module.reads.get(name, []):
            if syntax.scope_of(read).owner_of(name) in (module.scope, None):
                found.append(read)
        for binding in module.scope.bindings.get(name, []):
            if syntax.scope_of(binding.node) is not module.scope:  # By `global`.
                found.append(binding.node)
        for other in self.project.load_all(self.project.mentioning([name], self.project.all_importers(module.path))):
            found += other.attributes.get(name, [])
            found += [alias for alias in other.all(ast.alias) if alias.name == name and self.project.sources_of(alias)]
            if other.star_imports and name not in other.scope.bindings:
                found += self._mentions(other, name)
        return found


def _names_bound_by(statement: ast.AST) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    top = syntax.module_of(statement).scope
    names = []
    for node in syntax.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and syntax.scope_of(node) is top:
            names.append(node.id)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and syntax.scope_of(node) is top:
            names.append(node.name)
    return names
