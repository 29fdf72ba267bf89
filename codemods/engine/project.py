"""The project's files, parsed only when asked for, and the imports that join them."""

import ast
import collections
import functools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from codemods.engine import syntax
from codemods.engine.syntax import Binding, Module
from codemods.files.notebook import MAX_NOTEBOOK_BYTES
from codemods.files.selection import Selection
from codemods.files.source import SourceError, mentions, read_source
from codemods.files.text import MAX_FILE_BYTES, read_bytes
from codemods.report.findings import Finding

Graph = dict[Path, set[Path]]
LIBRARIES = ("fairscale", "fs_compat")
_NEVER_LOCAL = {*LIBRARIES, "torch"}
_IMPORT = re.compile(rb"import\b[ \t\f]*(\((?:#[^\r\n]*|[^)#])*\)|[^\r\n#;]+)")
_FROM = re.compile(rb"(?:^|[:;\r])[ \t\f\xef\xbb\xbf]*(?:from\b([\w. \t\f\x80-\xff]+))?$")
_IMPORTED = re.compile(r"([\w.]+|\*)(?:\s+as\s+\w+)?")


class Project:
    def __init__(self, selection: Selection, progress: Callable[[int, int], None] | None) -> None:
        self.root = selection.root
        self.writable = set(selection.requested)
        self.paths = sorted({*selection.requested, *selection.context}, key=str)
        self.failures: dict[Path, Finding] = {}
        self._progress = progress
        self._modules: dict[Path, Module] = {}
        self._holding: dict[str, list[Path]] = {}
        self._resolved: dict[tuple[str, str, int], list[Path]] = {}
        self._by_stem = {str(path).removesuffix(".py").removesuffix("/__init__"): path for path in self.paths}

    def load(self, path: Path) -> Module | None:
        if path not in self._modules and path not in self.failures:
            try:
                self._modules[path] = Module(read_source(path))
            except SourceError as error:
                self.failures[path] = error.finding
        return self._modules.get(path)

    @property
    def loaded(self) -> set[Path]:
        return set(self._modules)

    def load_all(self, paths: Iterable[Path]) -> list[Module]:
        return [module for path in paths if (module := self.load(path))]

    def mentioning(self, words: Iterable[str], among: Iterable[Path] | None = None) -> list[Path]:
        """The files whose bytes hold one of the words. A file that cannot be read is noted as a failure."""
        needles = [word.encode() for word in words]
        paths = self.paths if among is None else list(among)
        found = []
        for done, path in enumerate(paths if needles else (), 1):
            try:
                data = read_bytes(path, MAX_NOTEBOOK_BYTES if path.suffix == ".ipynb" else MAX_FILE_BYTES)
            except SourceError as error:
                self.failures[path] = error.finding
                continue
            data = data.replace(b"\0", b"")  # Without its nulls, UTF-16 spells ASCII as ASCII.
            if any(needle in data and _has_word(data, needle) for needle in needles):
                found.append(path)
            if self._progress and among is None:
                self._progress(done, len(paths))
        return found

    def all_mentioning(self, text: str) -> list[Path]:
        """The files that hold a piece of text, looked for once."""
        if text not in self._holding:
            self._holding[text] = [path for path in self.paths if mentions(path, [text])]
        return self._holding[text]

    def resolve(self, importer: Path, name: str, level: int = 0) -> list[Path]:
        """The project's files that an import of `name` in `importer` can mean."""
        key = (str(importer).rpartition("/")[0], name, level)
        if key not in self._resolved:
            self._resolved[key] = self._resolve(*key)
        return self._resolved[key]

    def _resolve(self, folder: str, name: str, level: int) -> list[Path]:
        tail = "".join(f"/{part}" for part in name.split(".") if part)
        if level:
            stem = folder.rsplit("/", level - 1)[0] + tail
            return [self._by_stem[stem]] if stem in self._by_stem else []
        top = name.partition(".")[0]
        if top in _NEVER_LOCAL or top in sys.stdlib_module_names:
            return []
        # sys.path is not known, so take the nearest match, or else every file that could be meant.
        while folder:
            if folder + tail in self._by_stem:
                return [self._by_stem[folder + tail]]
            folder = folder.rpartition("/")[0]
        return [
            self._by_stem[stem]
            for stem in self._stems_by_last_part.get(name.rpartition(".")[2], [])
            if stem.endswith(tail) and stem.removesuffix(tail) not in self._by_stem
        ]

    @functools.cached_property
    def _stems_by_last_part(self) -> dict[str, list[str]]:
        stems = collections.defaultdict(list)
        for stem in self._by_stem:
            stems[stem.rpartition("/")[2]].append(stem)
        return stems

    def modules_for(self, alias: ast.alias, attributes: Iterable[str] = ()) -> list[Module]:
        """The project's modules that an imported name, followed by `attributes`, stands for."""
        statement = syntax.parent(alias)
        if isinstance(statement, ast.ImportFrom):
            parts, level = [statement.module or "", alias.name], statement.level
        else:
            parts, level = [alias.name if alias.asname else syntax.bound_name(alias)], 0
        name = ".".join(filter(None, [*parts, *attributes]))
        return self.load_all(self.resolve(syntax.module_of(alias).path, name, level))

    def is_local(self, alias: ast.alias) -> bool:
        """Whether an import names one of the project's modules or packages."""
        statement = syntax.parent(alias)
        whole = isinstance(statement, ast.Import) and self.resolve(syntax.module_of(alias).path, alias.name)
        return bool(whole or self.modules_for(alias))

    def sources_of(self, alias: ast.alias) -> list[Module]:
        """The project's modules that a `from` import takes a name from."""
        statement = syntax.parent(alias)
        if not isinstance(statement, ast.ImportFrom):
            return []
        return self.load_all(self.resolve(syntax.module_of(alias).path, statement.module or "", statement.level))

    def globals_named(self, module: Module, name: str) -> list[Binding]:
        """The top-level bindings of a name, through star imports. A star import from outside stands for itself."""
        if name in module.scope.bindings:
            return module.scope.bindings[name]
        return [binding for star in module.star_imports for binding in self.starred(star, name)]

    def starred(self, star: ast.alias, name: str) -> list[Binding]:
        """The bindings of a name that a star import may bring."""
        found, stars, seen = [], [star], {syntax.module_of(star)}
        for each in stars:
            sources = self.sources_of(each)
            if not sources:
                found.append(Binding(name, each))
            for source in sources:
                if source not in seen:
                    seen.add(source)
                    found += source.scope.bindings.get(name, [])
                    stars += [] if name in source.scope.bindings else source.star_imports
        return found

    def star_importers(self, module: Module) -> list[Module]:
        """The files that get a module's names by a star import, or by a chain of them."""
        found = [module]
        for source in found:
            starring = [path for path in self.importers[source.path] if path in self._starring]
            for importer in self.load_all(sorted(starring)):
                if importer not in found and any(source in self.sources_of(star) for star in importer.star_imports):
                    found.append(importer)
        return found[1:]

    @functools.cached_property
    def _starring(self) -> set[Path]:
        return {path for path, imports in self._imports.items() if any(name.endswith("*") for name, _ in imports)}

    def is_package(self, folder: Path) -> bool:
        return str(folder) in self._by_stem and self._by_stem[str(folder)].stem == "__init__"

    def tops_for(self, importer: Path, name: str) -> list[Path]:
        """The folders, or files without their suffix, that the first part of an absolute import can mean."""
        stems = [
            path.parent if path.stem == "__init__" else path.with_suffix("") for path in self.resolve(importer, name)
        ]
        return [[stem, *stem.parents][name.count(".")] for stem in stems]

    @functools.cached_property
    def top_level(self) -> set[Path]:
        """Those that some file imports by their bare name."""
        importers = {(path.parent, name): path for path in self.paths for name in self.absolute_imports(path)}
        return {top for (_, name), path in importers.items() for top in self.tops_for(path, name)}

    def importing_outside(self, libraries: Collection[str], among: Iterable[Path]) -> list[Path]:
        """The files that import one of these, where the project has no package or module of that name."""
        own = {part for stem in self._by_stem for part in stem.removeprefix(str(self.root)).split("/")}
        outside = set(libraries) - own
        return [
            path for path in among if any(name.partition(".")[0] in outside for name in self.absolute_imports(path))
        ]

    def absolute_imports(self, path: Path) -> list[str]:
        return [name for name, level in self._imports[path] if not level]

    @functools.cached_property
    def unresolved_names(self) -> set[str]:
        """Those of one word that some file imports, and that match no file in any usual place."""
        pairs = ((path, name) for path in self.paths for name in self.absolute_imports(path))
        return {name for path, name in pairs if "." not in name and not self.resolve(path, name)}

    @functools.cached_property
    def _imports(self) -> dict[Path, list[tuple[str, int]]]:
        return {path: list(_imports_in(path)) for path in self.paths}

    @functools.cached_property
    def imported(self) -> Graph:
        return {
            path: {other for name, level in imports for other in self.resolve(path, name, level)}
            for path, imports in self._imports.items()
        }

    @functools.cached_property
    def importers(self) -> Graph:
        graph: Graph = {path: set() for path in self.paths}
        for path, others in self.imported.items():
            for other in others:
                graph[other].add(path)
        return graph

    def components(self, seeds: list[Path]) -> list[list[Path]]:
        """The sets of files joined by imports that hold a seed."""
        found: list[list[Path]] = []
        placed: set[Path] = set()
        for seed in seeds:
            if seed not in placed:
                found.append(_reached([seed], self.imported, self.importers))
                placed.update(found[-1])
        return found

    def all_importers(self, path: Path) -> list[Path]:
        """The files that import one, directly or through others."""
        return [other for other in _reached([path], self.importers) if other != path]


def _has_word(data: bytes, word: bytes) -> bool:
    for match in re.finditer(re.escape(word) + rb"\b", data):
        before = data[max(match.start() - 2, 0) : match.start()]
        if not re.search(rb"\w\Z", before) or before[:1] == b"\\":  # In a notebook it may follow an escape.
            return True
    return False


def _reached(starts: Iterable[Path], *graphs: Graph) -> list[Path]:
    queue = list(found := set(starts))
    for path in queue:
        for graph in graphs:
            queue += (fresh := graph[path] - found)
            found |= fresh
    return sorted(found, key=str)


def _imports_in(path: Path) -> Iterator[tuple[str, int]]:
    """Found by pattern, many times faster than parsing. An import quoted in a string only makes a group larger."""
    try:
        data = read_source(path).text.encode() if path.suffix == ".ipynb" else read_bytes(path)
    except SourceError:
        return
    data = data.replace(b"\\\r\n", b" ").replace(b"\\\n", b" ")
    for match in _IMPORT.finditer(data):
        line_start = max(data.rfind(b"\n", 0, match.start()) + 1, match.start() - 300)
        if not (head := _FROM.search(data[line_start : match.start()])):
            continue
        imported = _IMPORTED.findall(re.sub(r"#[^\r\n]*|\s*(\.)\s*", r"\1", match[1].decode(errors="replace")))
        if head[1] is None:
            for name in imported:
                yield from ((name, 0), (name.partition(".")[0], 0))
        else:
            source = "".join(head[1].decode(errors="replace").split())
            base = source.lstrip(".")
            level = len(source) - len(base)
            yield base, level
            yield from ((f"{base}.{name}".lstrip("."), level) for name in imported)
