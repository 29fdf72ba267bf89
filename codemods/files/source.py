"""One file as text to analyse, and edits to that text as the file's new bytes."""

import ast
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

from codemods.files import syntax
from codemods.files.errors import SourceError, about_file
from codemods.files.notebook import MAX_NOTEBOOK_BYTES, Notebook
from codemods.files.text import (
    MAX_FILE_BYTES,
    MAX_PARSED_BYTES,
    MEBIBYTE,
    Decoded,
    Edit,
    decode,
    mentions,
    read_bytes,
    splice,
    unify_line_ends,
)
from codemods.report.catalog import files as codes
from codemods.report.findings import Finding, Location

__all__ = ["Edit", "Source", "SourceError", "load_source", "mentions", "read_source", "read_text"]


class Source:
    """`text` has no byte order mark and only "\\n" line ends. For a notebook it is the code cells as one module."""

    def __init__(self, decoded: Decoded) -> None:
        self.path = decoded.path
        self.data = decoded.data
        self._decoded = decoded
        self.notebook = Notebook(self.path, decoded.raw) if _is_notebook(self.path) else None
        self.text = self.notebook.text if self.notebook else unify_line_ends(decoded.raw)

    @functools.cached_property
    def line_starts(self) -> list[int]:
        """The offset of each line, and one more past the last."""
        return list(itertools.accumulate((len(line) + 1 for line in self.text.split("\n")), initial=0))

    def parse(self) -> ast.Module:
        """A new tree, shallow enough for libcst and for recursive visitors."""
        if len(self.text) > MAX_PARSED_BYTES:
            message = f"its code is past the limit of {MAX_PARSED_BYTES // MEBIBYTE} MiB"
            raise SourceError(about_file(codes.TOO_LARGE, self.path, message))
        try:
            return syntax.parse(self.text, self.line_starts)
        except syntax.ParseError as error:
            raise SourceError(Finding(error.kind, self.locate(error.line, error.column), str(error))) from None

    def locate(self, line: int, column: int) -> Location:
        """The place of ast's `line` and a `column` that counts characters from 0."""
        if line < 1:
            return Location(self.path)
        if self.notebook:
            return self.notebook.locate(line, column)
        line = min(line, len(self.line_starts) - 1)
        return Location(self.path, line, column + 1, self.text[self.line_starts[line - 1] : self.line_starts[line] - 1])

    def locate_offset(self, offset: int) -> Location:
        return self.locate(self.text.count("\n", 0, offset) + 1, offset - self.text.rfind("\n", 0, offset) - 1)

    def render(self, edits: Sequence[Edit]) -> bytes:
        """The file's bytes after edits that do not overlap. Insertions at one offset keep their order."""
        return self._decoded.encode(self.notebook.render(edits) if self.notebook else splice(self._decoded.raw, edits))


def read_source(path: Path) -> Source:
    """Read a Python file, stub, script or notebook."""
    return load_source(path, read_bytes(path, MAX_NOTEBOOK_BYTES if _is_notebook(path) else MAX_FILE_BYTES))


def load_source(path: Path, data: bytes, *, strict: bool = True) -> Source:
    """What `read_source` would give if `path` held `data`; unless `strict`, what `read_text` would."""
    try:
        return Source(decode(path, data, strict=strict))
    except SourceError as error:
        # Python imports a file whose stray bytes all lie in comments.
        if error.finding.kind is codes.UNDECODABLE and not _is_notebook(path) and syntax.parses(data):
            return Source(decode(path, data, strict=False))
        raise


def read_text(path: Path) -> Source:
    """Read a file that is not Python, and so may be in any encoding without saying which."""
    return load_source(path, read_bytes(path), strict=False)


def _is_notebook(path: Path) -> bool:
    return path.name.endswith(".ipynb")
