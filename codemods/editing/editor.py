"""Collect nested edits to one file, and the torch names that they need."""

import ast
import collections
import dataclasses
import functools
import io
import re
import sys
import tokenize
from collections.abc import Callable, Iterable, Sequence, Set

from codemods.analysis.references import legacy_import
from codemods.analysis.routes import Route
from codemods.editing.helpers import Style
from codemods.engine import syntax
from codemods.engine.emitted import EMITTED, Emitted, NewImport
from codemods.engine.project import Project
from codemods.engine.syntax import Module
from codemods.files.source import Edit

Rewrite = Callable[[str], str]  # From a node's text, with the edits inside it already made.
_PLACEHOLDER = re.compile(r"\$(\w+)")
PRAGMA = re.compile(r"\s*#\s*(noqa|type: ignore|pylint|pragma).*")
_USUAL_NAMES = ("torch", "nn")  # From a star import, they can only mean what we mean.
WHOLE_MODULE = ""  # In place of a helper's name.


@dataclasses.dataclass(frozen=True)
class Surroundings:
    leaving: Set[ast.AST] = frozenset()  # The nodes whose names are given up.
    star_importers: Sequence[Module] = ()  # They get this file's names.
    project: Project | None = None
    route: Route | None = None  # To the module of helpers. Without one, they go into the file itself.
    helper_module: str = ""


@dataclasses.dataclass(frozen=True)
class _Pending:
    start: int
    end: int
    number: int  # In the order of asking.
    rewrite: Rewrite
    node: ast.AST | None = None


def _outermost_first(pending: _Pending) -> tuple[int, ...]:
    if pending.start == pending.end:  # Insertions stand before whatever begins there, in their own order.
        return pending.start, 0, pending.number
    # The longer of two holds the shorter. Of two with one span, the later holds the earlier.
    return pending.start, 1, -pending.end, -pending.number


class Editor:
    def __init__(self, module: Module, surroundings: Surroundings, edited: Iterable[ast.AST] = ()) -> None:
        """`edited` are the nodes, other than imports, that will change."""
        self.module, self.text, self.surroundings = module, module.source.text, surroundings
        # The statement that they replace or precede, or None for the top of the file.
        self.imports: dict[ast.stmt | None, dict[NewImport, None]] = collections.defaultdict(dict)
        self.redirected: set[NewImport] = set()  # They bind the file's own names, so each must stay where it is.
        self.helpers: set[str] = set()  # With their options.
        self.local_names: dict[str, str] = {}
        self.header_end = _header_end(module, edited)
        self.anchor = _anchor(module, self.header_end)
        self._pending: list[_Pending] = []
        self._being_rewritten: ast.AST | None = None

    def rewrite(self, node: ast.AST, rewrite: Rewrite) -> None:
        """Of two rewrites of one node, the later one gets the earlier one's result."""
        self._pending.append(_Pending(*self.module.span(node), len(self._pending), rewrite, node))

    def splice(self, start: int, end: int, text: str) -> None:
        self._pending.append(_Pending(start, end, len(self._pending), lambda _: text))

    def take_edits(self) -> list[Edit]:
        edits = self._edits(self._pending)
        nodes = {each.start: each.node for each in self._pending if each.node}
        for edit in [edit for edit in edits if edit.start in nodes and "#" in self.text[edit.start : edit.end]]:
            lost = [text for text in self.remarks_between(edit.start, edit.end) if text not in edit.text]
            edits += [self.comment_above(nodes[edit.start], text) for text in lost]
        self._pending = []
        return edits

    def remarks_between(self, start: int, end: int) -> list[str]:
        """The comments, without those that only speak to a linter about their own line."""
        return [text for at, text in self._comments if start <= at < end and not PRAGMA.fullmatch(text)]

    @functools.cached_property
    def _comments(self) -> list[tuple[int, str]]:
        tokens = tokenize.generate_tokens(io.StringIO(self.text).readline)
        starts = self.module.source.line_starts
        return [(starts[t.start[0] - 1] + t.start[1], t.string) for t in tokens if t.type == tokenize.COMMENT]

    def comment_above(self, node: ast.AST, comment: str) -> Edit:
        """A line of its own above the logical line that holds `node`."""
        statement = syntax.statement_of(node)
        start = self.module.source.line_starts[self.logical_line(statement) - 1]
        return Edit(start, start, f"{self.margin(statement)}{comment}\n")

    def logical_line(self, statement: ast.stmt) -> int:
        """Where the statement begins, or the first one that semicolons and backslashes join it to."""
        line = syntax.first_line(statement)
        for earlier in reversed(syntax.block_of(statement)):
            line = min(line, earlier.lineno) if syntax.end(earlier)[0] == line else line
        while line > 1 and self.module.lines[line - 2].endswith("\\"):
            line -= 1
        return line

    def rewritten(self, node: ast.AST) -> str:
        start, end = self.module.span(node)
        return self._apply(start, end, [each for each in self._pending if start <= each.start and each.end <= end])

    def _edits(self, pending: list[_Pending]) -> list[Edit]:
        """One edit for each outermost rewrite, which gets its text with those inside it already made."""
        edits = []
        queue = collections.deque(sorted(pending, key=_outermost_first))
        while queue:
            outer, inner = queue.popleft(), []
            while queue and queue[0].start < outer.end:
                inner.append(queue.popleft())
            text = self._apply(outer.start, outer.end, inner)
            self._being_rewritten = outer.node
            edits.append(Edit(outer.start, outer.end, outer.rewrite(text)))
        self._being_rewritten = None
        return edits

    def _apply(self, start: int, end: int, pending: list[_Pending]) -> str:
        pieces = []
        for edit in self._edits(pending):
            pieces += [self.text[start : edit.start], edit.text]
            start = edit.end
        return "".join([*pieces, self.text[start:end]])

    def expand(self, template: str, /, **values: str) -> str:
        """Fill in `$name`: from `values`, or else with an emitted name or a helper, which the file then gets."""
        if self.style.single_quotes:
            template = template.replace('"', "'")
        return _PLACEHOLDER.sub(lambda match: values[match[1]] if match[1] in values else self.name(match[1]), template)

    def name(self, key: str, at: ast.stmt | None = None) -> str:
        """The file's spelling of an emitted name or a helper. It is imported in place of `at`, or else at the top."""
        if key not in EMITTED:
            self.helpers.add(key)
        emitted = self._emitted(key)
        if key not in self.local_names:
            self.local_names[key] = self._imported_already(key) or self._first_free(key, *_spellings(key, emitted))
        if emitted and not self._imported_already(key):
            place = at or self._place_for_import(emitted)
            self.imports[place][NewImport(emitted.module, emitted.name, self.local_names[key])] = None
        return self.local_names[key]

    def redirect(self, helper: str, local: str, at: ast.stmt | None) -> None:
        """Bind a name that the file has already to a helper."""
        emitted = self._emitted(helper)
        assert emitted is not None
        self.redirected.add(new := NewImport(emitted.module, emitted.name, local))
        self.imports[at][new] = None

    def _emitted(self, key: str) -> Emitted | None:
        """None for a helper that is defined in the file."""
        route, stem = self.surroundings.route, self.surroundings.helper_module
        if key in EMITTED or route is None:
            return EMITTED.get(key)
        if key == WHOLE_MODULE:
            return Emitted(route.package, stem) if route.package else Emitted(stem)
        return Emitted(f"{route.package}.{stem}" if route.package.strip(".") else route.package + stem, key)

    def _place_for_import(self, emitted: Emitted) -> ast.stmt | None:
        """A file that does not load torch at its top may put that off on purpose, so neither do we."""
        node, first = self._being_rewritten, syntax.first_import_of_torch(self.module)
        is_loaded = node is None or (first is not None and syntax.end(first) <= self.header_end)
        if node is None or is_loaded or emitted.module.partition(".")[0] in sys.stdlib_module_names:
            return None
        statements = (above for above in (node, *syntax.ancestors(node)) if isinstance(above, ast.stmt))
        return next((each for each in statements if _opens_line(each)), None)

    def prefer(self, key: str, name: str) -> None:
        if key not in self.local_names and not self._imported_already(key) and self._is_free(key, name):
            self.local_names[key] = name

    def _imported_already(self, key: str) -> str:
        for alias in self.module.all(ast.alias):
            statement, name = syntax.parent(alias), syntax.bound_name(alias)
            is_at_top = syntax.parent(statement) is self.module.tree and syntax.end(statement) <= self.header_end
            if is_at_top and self._imports(alias, key) and self._is_free(key, name):
                return name
        return ""

    def _imports(self, node: ast.AST, key: str) -> bool:
        emitted = self._emitted(key)
        path = ".".join(filter(None, emitted[:2])) if emitted else None
        return isinstance(node, ast.alias) and syntax.imported_path(node) == path

    def _first_free(self, key: str, *names: str) -> str:
        candidates = (name + "_" * count for count in range(10) for name in names)
        return next(name for name in candidates if self._is_free(key, name))

    def _is_free(self, key: str, name: str) -> bool:
        if name in self.local_names.values() and self.local_names.get(key) != name:
            return False
        leaving = self.surroundings.leaving
        for module in [self.module, *self.surroundings.star_importers]:
            binders = [node for node in module.binders.get(name, []) if node not in leaving]
            if not all(self._imports(node, key) for node in binders):
                return False
            # A name that is read but never bound comes from a star import.
            is_read = any(node not in leaving for node in module.reads.get(name, []))
            stars = module.star_imports
            if is_read and not binders and (not stars or any(self._may_bring_another(s, key, name) for s in stars)):
                return False
        later = [star for star in self.module.star_imports if syntax.end(star) > syntax.start(self.anchor)]
        return not any(self._may_bring_another(star, key, name) for star in later)

    def _may_bring_another(self, star: ast.alias, key: str, name: str) -> bool:
        """Whether a star import may bind the name to something else."""
        if star in self.surroundings.leaving:
            return False
        project = self.surroundings.project
        if project:
            for _, node in project.starred(star, name):
                # What a library offers is unknown, but star imports leave out private names.
                if getattr(node, "name", "") == "*":
                    if name not in _USUAL_NAMES and not name.startswith("_") and node not in self.surroundings.leaving:
                        return True
                elif node not in self.surroundings.leaving and not self._imports(node, key):
                    return True
        return False

    @functools.cached_property
    def style(self) -> Style:
        return Style(self.indent, single_quotes=self.text.count("'") > 2 * self.text.replace('"""', "").count('"'))

    @functools.cached_property
    def indent(self) -> str:
        """One level, as the file writes it."""
        blocks = (getattr(statement, "body", None) for statement in self.module.tree.body)
        margins = (self.margin(block[0]) for block in blocks if isinstance(block, list))
        return next(filter(None, margins), "    ")

    def margin(self, node: ast.AST) -> str:
        line = self.module.lines[syntax.start(node)[0] - 1].lstrip("\f")
        return line[: len(line) - len(line.lstrip(" \t"))]


def _header_end(module: Module, edited: Iterable[ast.AST]) -> tuple[int, int]:
    """Where the first statement that is edited, or that defines something, begins."""
    first_edit = min(map(syntax.start, edited), default=(len(module.lines) + 1, 0))
    for statement in module.tree.body:
        if hasattr(statement, "decorator_list") or first_edit < syntax.end(statement):
            return syntax.start(statement)
    return first_edit


def _anchor(module: Module, header_end: tuple[int, int]) -> ast.stmt:
    """New imports go no higher than the paragraph of this statement, which loaded fairscale, or else torch."""
    leading = [each for each in module.tree.body if syntax.end(each) <= header_end]
    legacy = [each for each in leading if any(map(legacy_import, ast.walk(each)))]
    if legacy:
        return legacy[-1]
    return syntax.first_import_of_torch(module) or (module.tree.body or [ast.Pass()])[0]


def _spellings(key: str, emitted: Emitted | None) -> list[str]:
    if emitted is None:
        return [key, f"_{key}"]
    name = emitted.name or emitted.module
    if "." in name:
        return [*emitted.aliases, f"_{emitted.aliases[0]}"]
    if key == "FSDP":  # As everyone writes it.
        return [key, name, f"Torch{key}", f"_{key}"]
    if not emitted.module.startswith("torch"):
        return [name, *emitted.aliases, f"_{name}"]
    return [name, *emitted.aliases, f"Torch{name}" if name[0].isupper() else f"torch_{name}", f"_{name}"]


def _opens_line(statement: ast.stmt) -> bool:
    return syntax.starts_line(statement) and not syntax.text_of(statement).startswith("elif")
