"""How a file can import a module that is added to the project, judging by the imports that it has."""

import ast
import dataclasses
from pathlib import Path

from codemods.analysis.references import legacy_imports
from codemods.engine import syntax
from codemods.engine.project import Project
from codemods.engine.syntax import Module
from codemods.files.source import mentions


@dataclasses.dataclass(frozen=True)
class Route:
    """`package` is what follows `from`, such as ".." or "llama.model". It is empty for a top-level module."""

    package: str
    may_be_script: bool = False  # The file runs both in its package and alone, so it needs both spellings.
    follows_path_change: bool = False  # The package is found only once the file has changed sys.path.


class Routes:
    def __init__(self, project: Project, module: Module) -> None:
        self._project, self._module = project, module
        self._folder = module.path.parent
        self._own_level = max((statement.level for statement in module.all(ast.ImportFrom)), default=0)
        self._is_script = not self._own_level and _may_run_alone(project, module)
        attributes = (node for node in module.all(ast.Attribute) if node.attr == "path")
        self._changes_path = any(syntax.qualified_name(node) == "sys.path" for node in attributes)
        self.packages = self._packages_above()  # Innermost first.
        self._imported: dict[Path, bool] = {}  # Top-level package or module -> whether it needs a changed sys.path.
        self._loaded_late: list[Path] = []  # Those that must not be loaded any earlier.
        statements: list[syntax.Import] = [*module.all(ast.Import), *module.all(ast.ImportFrom)]
        for statement in statements:
            self._note_import(statement)

    def to(self, folder: Path) -> Route | None:
        """A file always has a route to its own folder."""
        relative = Route("." * (self.packages.index(folder) + 1)) if folder in self.packages else None
        if relative and self._own_level:
            return relative
        for top, follows_path_change in self._imported.items():
            if absolute := _absolute(top, folder, follows_path_change):
                return absolute
        if relative and not self._is_script:
            return relative
        for top, follows_path_change in self._imported.items():
            # A package may be installed, but a lone module is found only if its whole folder is on the path.
            if top.parent == folder and not top.is_dir():
                return Route("", follows_path_change=follows_path_change)
        if folder != self._folder:
            return self._without_own_evidence(folder)
        if not self.packages and (folder == self._project.root or self._module.source.notebook):
            return Route("")
        if not self.packages and self._module.path.with_suffix("") in self._project.top_level:
            return Route("")
        return Route(".", may_be_script=True)

    def _without_own_evidence(self, folder: Path) -> Route | None:
        """A script finds the packages beside it, and those that the files beside it import."""
        project = self._project
        if self._changes_path or not self._is_script or any(map(folder.is_relative_to, self._loaded_late)):
            return None
        if folder.parent == self._folder == project.root and project.is_package(folder):
            return _absolute(folder, folder)
        if folder in self.packages:
            top = self.packages[-1]
            for path in project.paths:
                imports = project.absolute_imports(path) if path.parent == self._folder else []
                if any(top in project.tops_for(path, name) for name in imports):
                    return _absolute(top, folder)
        return None

    def _packages_above(self) -> list[Path]:
        project, path = self._project, self._module.path
        above = [folder for folder in path.parents if folder != project.root and folder.is_relative_to(project.root)]
        tops = [depth for depth, folder in enumerate(above, 1) if folder in project.top_level]
        depth = tops[0] if tops else 0
        while not tops and depth < len(above) and project.is_package(above[depth]):
            depth += 1
        is_imported_relatively = bool(project.importers[path]) and path.with_suffix("") not in project.top_level
        depth = max(depth, self._own_level, int(is_imported_relatively))
        return [folder for folder in list(path.parents)[:depth] if folder.is_relative_to(project.root)]

    def _note_import(self, statement: ast.Import | ast.ImportFrom) -> None:
        if isinstance(statement, ast.Import):
            names = [alias.name for alias in statement.names]
        else:
            names = [] if statement.level else [statement.module or ""]
        if any(isinstance(above, ast.Try) or _is_for_typing(above) for _, above in syntax.steps_up(statement)):
            return
        for name in names:
            tops = self._project.tops_for(self._module.path, name)
            if len(tops) == 1 and self._is_on_path(tops[0].parent):
                follows_path_change = self._may_follow_path_change(statement)
                if self._may_need_earlier_calls(statement, tops[0]):
                    self._loaded_late.append(tops[0])
                elif not follows_path_change or _imports_can_move_below(statement):
                    self._imported.setdefault(tops[0], follows_path_change)

    def _may_need_earlier_calls(self, statement: ast.stmt, top: Path) -> bool:
        """Whether a package with code of its own is loaded only after the groups have been set up."""
        uses = [use.node for item in legacy_imports(self._module) for use in item.uses]
        runs_first = [use for use in uses if syntax.function_of(use) is syntax.function_of(statement)]
        if self._module.path.is_relative_to(top) or all(
            syntax.start(use) > syntax.start(statement) for use in runs_first
        ):
            return False
        return mentions(top / "__init__.py", ["import "])

    def _is_on_path(self, folder: Path) -> bool:
        """In a package, `import datasets` more likely means the library than a neighbour of that name."""
        is_own = self._is_script and folder == self._folder and not self._project.importers[self._module.path]
        return is_own or folder == self._project.root or not self._project.is_package(folder)

    def _may_follow_path_change(self, statement: ast.stmt) -> bool:
        """Whether it may work only later than one of the imports that are to be replaced."""
        if not self._changes_path:
            return False
        is_at_top = syntax.parent(statement) is self._module.tree
        for item in legacy_imports(self._module):
            runs_later = syntax.function_of(item.alias) is not self._module.tree
            if not is_at_top or not (runs_later or syntax.start(item.alias) > syntax.start(statement)):
                return True
        return False


def _absolute(top: Path, folder: Path, follows_path_change: bool = False) -> Route | None:
    parts = folder.relative_to(top.parent).parts if folder.is_relative_to(top) else ()
    if parts and all(map(str.isidentifier, parts)):
        return Route(".".join(parts), follows_path_change=follows_path_change)
    return None


def _imports_can_move_below(statement: ast.stmt) -> bool:
    module = syntax.module_of(statement)
    if statement not in syntax.leading_statements(module):
        return False
    for item in legacy_imports(module):
        is_used_earlier = any(syntax.start(use.node) < syntax.start(statement) for use in item.uses)
        if syntax.parent(item.statement) is not module.tree or is_used_earlier:
            return False
    return True


def _is_for_typing(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and syntax.last_name(node.test) == "TYPE_CHECKING"


def _may_run_alone(project: Project, module: Module) -> bool:
    """As a script, or imported by its bare name."""
    if module.path.stem == "__init__" or module.path.suffix == ".pyi":
        return False
    if module.path.suffix != ".py" or module.path.with_suffix("") in project.top_level:
        return True
    if module.path.stem in project.unresolved_names:  # Its folder may be added to sys.path.
        return True
    if any(node.value == "__main__" for node in module.all(ast.Constant)):
        return True
    if project.importers[module.path]:
        return False
    for statement in module.tree.body:
        is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
        if is_call or isinstance(statement, syntax.Loop | ast.With):
            return True
    return False
