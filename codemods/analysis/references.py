"""Every import of fairscale or fs_compat, and every place that names something from one."""

import ast
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from codemods.engine import reaching, syntax
from codemods.engine.project import LIBRARIES, Project
from codemods.engine.syntax import Binding, Module
from fs_compat._tables import missing, names
from fs_compat._tables.names import Feature, Symbol

_IGNORE = re.compile(r"#\s*fs-migrate:\s*ignore\b")
# A private function that comes with any of a feature's helpers.
_HELPER_MARKS = {Feature.CHECKPOINTING: "_checkpointed_forward", Feature.MODEL_PARALLEL: "_is_alone"}


@dataclasses.dataclass(eq=False)
class LegacyImport:
    """One name of an import statement. Paths leave out the library."""

    alias: ast.alias
    library: str
    module: str  # The module that is imported, or imported from.
    attribute: str = ""  # The name in a `from` import.
    uses: list["Reference"] = dataclasses.field(default_factory=list)
    relays: list[ast.alias] = dataclasses.field(default_factory=list)  # Imports of this name by other files.

    @property
    def statement(self) -> syntax.Import:
        statement = syntax.parent(self.alias)
        assert isinstance(statement, syntax.Import)
        return statement

    @property
    def is_star(self) -> bool:
        return self.attribute == "*"

    @property
    def binds_library(self) -> bool:
        """`import fairscale.nn` binds the top package."""
        return not self.attribute and self.alias.asname is None

    @property
    def path(self) -> str:
        return self.module if self.is_star or not self.attribute else names.join(self.module, self.attribute)

    @property
    def symbol(self) -> Symbol | None:
        return names.follow(self.module, [] if self.is_star or not self.attribute else [self.attribute])

    @property
    def feature(self) -> Feature | None:
        return feature_of(self.symbol, self.path)

    @property
    def is_global(self) -> bool:
        owner = syntax.scope_of(self.alias).owner_of(syntax.bound_name(self.alias))
        return self.is_star or owner is syntax.module_of(self.alias).scope

    @property
    def is_shared(self) -> bool:
        """Whether the name is also reached from other files, or through a variable."""
        name, home = syntax.bound_name(self.alias), syntax.module_of(self.alias)
        return bool(self.relays) or any(syntax.module_of(u.head) is not home or u.head.id != name for u in self.uses)

    @property
    def fallbacks(self) -> list[Binding]:
        """Other bindings of the same name, such as `FSDP = None` in an except clause."""
        name = syntax.bound_name(self.alias)
        owner = syntax.scope_of(self.alias).owner_of(name)
        return [b for b in owner.bindings[name] if not legacy_import(b.node)] if owner else []


@dataclasses.dataclass(eq=False)
class Reference:
    """An expression that names a legacy symbol. `symbol` is None where fs_compat lacks it."""

    node: ast.expr
    head: ast.Name
    imports: list[LegacyImport]
    path: str
    symbol: Symbol | None

    @property
    def name(self) -> str:
        return self.symbol.name if self.symbol else ""

    @property
    def library(self) -> str:
        """fs_compat, if the name may come from there."""
        return "fs_compat" if any(item.library == "fs_compat" for item in self.imports) else "fairscale"

    @property
    def feature(self) -> Feature | None:
        return feature_of(self.symbol, self.path)


def feature_of(symbol: Symbol | None, path: str) -> Feature | None:
    """A name that fs_compat lacks still shares its state with the rest of its module."""
    if symbol:
        return symbol.feature
    while "." in path and path not in names.DEFINED:
        path = path.rpartition(".")[0]
    return names.DEFINED[path][0] if path in names.DEFINED else None


def helpers_in(module: Module) -> dict[ast.AST, str]:
    """The definitions that an earlier run wrote into a file, and the names of fairscale's that they stand for."""
    found: dict[ast.AST, str] = {}
    for feature, listed in names.DEFINED.values():
        if _HELPER_MARKS.get(feature, "") in module.scope.bindings:
            for name in listed.split():
                for _, node in [*module.scope.bindings.get(name, []), *module.scope.bindings.get(f"_{name}", [])]:
                    if isinstance(node, ast.FunctionDef | ast.ClassDef):
                        found[node] = name
    return found


def is_ignored(node: ast.AST) -> bool:
    """Whether `# fs-migrate: ignore` stands on the node's lines, alone above its statement, or above all code."""
    module = syntax.module_of(node)
    if not module.may_have_pragmas:
        return False
    statement = syntax.statement_of(node)
    marked = statement if not hasattr(statement, "body") else node
    above = module.lines[: module.tree.body[0].lineno - 1] + module.lines[statement.lineno - 2 : statement.lineno - 1]
    own = module.lines[syntax.start(marked)[0] - 1 : syntax.end(marked)[0]]
    return any(_IGNORE.search(line) for line in own) or any(_IGNORE.match(line.lstrip()) for line in above)


def legacy_import(alias: ast.AST) -> LegacyImport | None:
    if not isinstance(alias, ast.alias):
        return None
    if "_legacy" not in vars(alias):
        statement = syntax.parent(alias)
        source, attribute = alias.name, ""
        if isinstance(statement, ast.ImportFrom):
            source, attribute = "." * statement.level + (statement.module or ""), alias.name
        library, _, module = source.partition(".")
        vars(alias)["_legacy"] = LegacyImport(alias, library, module, attribute) if library in LIBRARIES else None
    found: LegacyImport | None = vars(alias)["_legacy"]
    return found


def legacy_imports(module: Module) -> list[LegacyImport]:
    return [found for alias in module.all(ast.alias) if (found := legacy_import(alias))]


@dataclasses.dataclass(frozen=True)
class _Origin:
    """An import, and the attributes that lead on from what it binds."""

    source: LegacyImport
    attributes: tuple[str, ...] = ()

    def follow(self, more: tuple[str, ...] = ()) -> tuple[Symbol | None, str]:
        module = "" if self.source.binds_library else self.source.module
        own = (self.source.attribute,) if self.source.attribute and not self.source.is_star else ()
        attributes = (*own, *self.attributes, *more)
        return names.follow(module, attributes), ".".join(filter(None, (module, *attributes)))

    @property
    def is_module(self) -> bool:
        symbol, _ = self.follow()
        return symbol is not None and not symbol.name


class Resolver:
    """Follows names through aliases, re-exports and star imports. It parses only files that hold such a name."""

    def __init__(self, project: Project, imports: list[LegacyImport]) -> None:
        self._project = project
        self._imports = imports
        self._words = {word for item in imports for word in _words_of(item)}
        for item in imports:
            item.uses, item.relays = [], []

    def references(self, paths: list[Path], *, modules_only: bool) -> list[Reference]:
        """With `modules_only`, other files are read only where they may use an imported module."""
        homes = self._project.loaded.intersection(paths)  # Among them is every file that names a library.
        offered = [item for item in self._imports if item.is_global and (_Origin(item).is_module or not modules_only)]
        wanted = {word for item in offered for word in _words_of(item)} - set(LIBRARIES)
        while True:
            modules = self._project.load_all(sorted({*homes, *self._project.mentioning(wanted, paths)}, key=str))
            fresh = self._new_names_in(modules)
            if not fresh:
                return [reference for module in modules for reference in self._references_in(module)]
            # Further files may use them under these names.
            self._words.update(fresh)
            for name, origins in fresh.items():
                if not modules_only or any(origin.is_module for origin in origins):
                    wanted.add(name)

    def _new_names_in(self, modules: list[Module]) -> dict[str, list[_Origin]]:
        found: dict[str, list[_Origin]] = {}
        for module in modules:
            for binding in self._renamings(module):
                if binding.name not in self._words and (origins := self._of_binding(binding)):
                    found.setdefault(binding.name, []).extend(origins)
        return found

    def _renamings(self, module: Module) -> Iterator[Binding]:
        for alias in module.all(ast.alias):
            if alias.asname and alias.name in self._words:
                yield Binding(alias.asname, alias)
        for assignment in module.all(ast.Assign):
            if self._words.intersection(syntax.dotted(assignment.value).split(".")):
                yield from (Binding(name.id, name) for name in assignment.targets if isinstance(name, ast.Name))

    def _references_in(self, module: Module) -> Iterator[Reference]:
        for alias in module.all(ast.alias):
            if alias.name in self._words and not legacy_import(alias):
                for origin in self._of_binding(Binding(alias.name, alias)):
                    origin.source.relays.append(alias)
        names_read = (name for word in self._words for name in module.reads.get(word, []))
        attributes = (node for node in module.all(ast.Attribute) if node.attr in self._words)
        for node in sorted([*names_read, *attributes], key=syntax.start):
            if origins := self._named_by(node):
                reference = _extend(node, origins)
                for source in reference.imports:
                    source.uses.append(reference)
                yield reference

    def _named_by(self, node: ast.expr, depth: int = 0) -> list[_Origin]:
        """The imports behind a name, or behind an attribute of one of the project's modules."""
        head, *attributes = syntax.dotted(node).split(".")
        if not head:
            return []
        name = head_of(node)
        bindings = reaching.bindings_for(name) or self._project.globals_named(syntax.module_of(name), head)
        if attributes:
            aliases = [b.node for b in bindings if isinstance(b.node, ast.alias)]
            holders = [module for alias in aliases for module in self._project.modules_for(alias, attributes[:-1])]
            bindings = [b for module in holders for b in self._project.globals_named(module, attributes[-1])]
        return [origin for binding in bindings for origin in self._of_binding(binding, depth)]

    def _of_binding(self, binding: Binding, depth: int = 0) -> list[_Origin]:
        node = binding.node
        if depth > 20:  # Circular imports.
            return []
        if source := legacy_import(node):
            if not source.is_star:
                return [_Origin(source)]
            return [_Origin(source, (binding.name,))] if binding.name in _words_of(source) else []
        if isinstance(node, ast.alias) and node.name in self._words:
            found = []
            for module in self._project.sources_of(node):
                for exported in self._project.globals_named(module, node.name):
                    if exported.node is not node:
                        found += self._of_binding(exported, depth + 1)
            return found
        # A variable that holds a module is as good as an import; other values are left to the flow analysis.
        if (value := syntax.assigned_value(node)) and syntax.dotted(value):
            attributes = tuple(syntax.dotted(value).split(".")[1:])
            heads = self._named_by(head_of(value), depth + 1) if head_of(value).id in self._words else []
            origins = (_Origin(origin.source, origin.attributes + attributes) for origin in heads)
            return [origin for origin in origins if origin.is_module]
        return []


def _words_of(source: LegacyImport) -> set[str]:
    if not source.is_star:
        return {syntax.bound_name(source.alias)}
    words = set(names.names_in(source.module))
    for path in missing.BY_PATH:
        module, _, name = path.rpartition(".")
        if module == source.module:
            words.add(name)
    return words


def head_of(node: ast.expr) -> ast.Name:
    while isinstance(node, ast.Attribute):
        node = node.value
    assert isinstance(node, ast.Name)
    return node


def _extend(node: ast.expr, origins: list[_Origin]) -> Reference:
    """Take in attributes for as long as they lead through modules. Of several imports, one that we lack decides."""
    head = head_of(node)
    attributes: tuple[str, ...] = ()
    while True:
        symbol, path = min((origin.follow(attributes) for origin in origins), key=lambda found: found[0] is not None)
        above = syntax.parent(node)
        if (symbol and symbol.name) or not isinstance(above, ast.Attribute):
            return Reference(node, head, list(dict.fromkeys(origin.source for origin in origins)), path, symbol)
        node, attributes = above, (*attributes, above.attr)
