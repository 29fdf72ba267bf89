"""Collect nested edits to one file, and the torch names that they need."""

import ast
import collections
import dataclasses
import functools
import io
import re
import tokenize
from collections.abc import Callable

from codemods.analysis import syntax
from codemods.analysis.syntax import Module
from codemods.files.source import Edit
from codemods.rules.emitted import EMITTED
from codemods.rules.helpers import HELPERS, PREFERRED_NAMES

Rewrite = Callable[[str], str]  # From a node's text, with the edits inside it already made.
_PLACEHOLDER = re.compile(r"\$(\w+)")


@dataclasses.dataclass(frozen=True)
class _Pending:
    start: int
    end: int
    rewrite: Rewrite
    node: ast.AST | None = None


class Editor:
    def __init__(self, module: Module, leaving: set[ast.AST], neighbours: list[Module]) -> None:
        """`leaving` are the nodes whose names are given up. `neighbours` get this file's names by a star import."""
        self.module, self.text = module, module.source.text
        self.imports: dict[ast.stmt | None, dict[str, None]] = collections.defaultdict(dict)  # Where -> emitted names.
        self.helpers: dict[str, str] = {}
        self.local_names: dict[str, str] = {}
        self._leaving, self._neighbours = leaving, neighbours
        self._pending: list[_Pending] = []

    def rewrite(self, node: ast.AST, rewrite: Rewrite) -> None:
        """Of two rewrites of one node, the later one gets the earlier one's result."""
        self._pending.append(_Pending(*self.module.span(node), rewrite, node))

    def splice(self, start: int, end: int, text: str) -> None:
        self._pending.append(_Pending(start, end, lambda _: text))

    def take_edits(self) -> list[Edit]:
        edits = self._edits(self._pending)
        nodes = {each.start: each.node for each in self._pending if each.node}
        for edit in [edit for edit in edits if edit.start in nodes and "#" in self.text[edit.start : edit.end]]:
            lost = [text for at, text in self._comments if edit.start <= at < edit.end and text not in edit.text]
            edits += [self.comment_above(nodes[edit.start], text) for text in lost]
        self._pending = []
        return edits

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
        order = {id(each): index for index, each in enumerate(pending)}
        queue = sorted(
            pending, key=lambda p: (p.start, p.start < p.end, -p.end, order[id(p)] * (-1 if p.start < p.end else 1))
        )
        edits, index = [], 0
        while index < len(queue):
            outer, first = queue[index], index + 1
            index = next((later for later in range(first, len(queue)) if queue[later].start >= outer.end), len(queue))
            inner = sorted(queue[first:index], key=lambda each: order[id(each)])
            edits.append(Edit(outer.start, outer.end, outer.rewrite(self._apply(outer.start, outer.end, inner))))
        return edits

    def _apply(self, start: int, end: int, pending: list[_Pending]) -> str:
        pieces = []
        for edit in self._edits(pending):
            pieces += [self.text[start : edit.start], edit.text]
            start = edit.end
        return "".join([*pieces, self.text[start:end]])

    def expand(self, template: str, /, **values: str) -> str:
        """Fill in `$name`: from `values`, or else with an emitted name or a helper, which the file then gets."""
        if self.text.count("'") > 2 * self.text.count('"') and '"""' not in template:
            template = template.replace('"', "'")
        return _PLACEHOLDER.sub(lambda match: values[match[1]] if match[1] in values else self.name(match[1]), template)

    def name(self, key: str, at: ast.stmt | None = None) -> str:
        """The file's spelling of an emitted name or a helper. It is imported in place of `at`, or else at the top."""
        if key in HELPERS:
            if key not in self.local_names:
                preferred = PREFERRED_NAMES.get(key, key)
                self.local_names[key] = self._first_free(key, preferred, f"_{preferred}")
                self.helpers[key] = ""  # Holds its place ahead of the helpers that it needs.
                self.helpers[key] = self.expand(HELPERS[key])
            return self.local_names[key]
        if key not in self.local_names:
            emitted = EMITTED[key]
            name = emitted.name or emitted.module
            prefixed = f"Torch{name}" if name[0].isupper() else f"torch_{name}"
            self.local_names[key] = self._imported_already(key) or self._first_free(
                key, name, *emitted.aliases, prefixed
            )
        if not self._imported_already(key):
            self.imports[at][key] = None
        return self.local_names[key]

    def prefer(self, key: str, name: str) -> None:
        if key not in self.local_names and not self._imported_already(key) and self._is_free(key, name):
            self.local_names[key] = name

    def _imported_already(self, key: str) -> str:
        for alias in self.module.all(ast.alias):
            statement, name = syntax.parent(alias), syntax.bound_name(alias)
            is_at_top = syntax.parent(statement) is self.module.tree and syntax.end(statement) <= self.header_end
            if is_at_top and _imports(alias, key) and self._is_free(key, name):
                return name
        return ""

    @functools.cached_property
    def header_end(self) -> tuple[int, int]:
        """Where the first statement that is edited, or that defines something, begins."""
        edited = [each.start for each in self._pending]
        for statement in self.module.tree.body:
            start, end = self.module.span(statement)
            is_edited = not isinstance(statement, syntax.Import) and any(start <= offset < end for offset in edited)
            is_definition = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            if is_definition or is_edited:
                return syntax.start(statement)
        return len(self.module.lines) + 1, 0

    def _first_free(self, key: str, *names: str) -> str:
        candidates = (name + "_" * count for count in range(10) for name in names)
        return next(name for name in candidates if self._is_free(key, name))

    def _is_free(self, key: str, name: str) -> bool:
        if name in self.local_names.values() and self.local_names.get(key) != name:
            return False
        for module in [self.module, *self._neighbours]:
            binders = [node for node in module.binders.get(name, []) if node not in self._leaving]
            if not all(isinstance(node, ast.alias) and _imports(node, key) for node in binders):
                return False
            # A name that is read but never bound comes from a star import.
            is_read = any(node not in self._leaving for node in module.reads.get(name, []))
            if is_read and not binders and name not in ("torch", "partial"):
                return False
        return True

    @functools.cached_property
    def indent(self) -> str:
        """One level, as the file writes it."""
        blocks = (getattr(statement, "body", None) for statement in self.module.tree.body)
        margins = (self.margin(block[0]) for block in blocks if isinstance(block, list))
        return next(filter(None, margins), "    ")

    def margin(self, node: ast.AST) -> str:
        line = self.module.lines[syntax.start(node)[0] - 1].lstrip("\f")
        return line[: len(line) - len(line.lstrip(" \t"))]


def _imports(alias: ast.alias, key: str) -> bool:
    return key in EMITTED and syntax.imported_path(alias) == ".".join(filter(None, EMITTED[key][:2]))
