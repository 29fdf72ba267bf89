"""A Jupyter notebook's code cells as one module. Edits replace only the JSON of the lines that change."""

import bisect
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from codemods.files.errors import SourceError, about_file
from codemods.files.magics import Masks
from codemods.files.text import MEBIBYTE, Edit, splice, unify_line_ends
from codemods.report.catalog import files as codes
from codemods.report.findings import Location

MAX_NOTEBOOK_BYTES = 200 * MEBIBYTE

_DECODER = json.JSONDecoder()
_PUNCTUATION = re.compile(r"[ \t\r\n,:]*")


@dataclasses.dataclass(frozen=True)
class Cell:
    number: int  # Among all cells, from 1.
    raw: str
    masked: str
    route: tuple[str | int, ...]  # The keys that lead to its source in the JSON.

    @property
    def code(self) -> str:
        return unify_line_ends(self.raw)


class Notebook:
    def __init__(self, path: Path, raw: str) -> None:
        self._path, self._raw = path, raw
        try:
            found = list(_code_cells(json.loads(raw)))
        except json.JSONDecodeError as error:
            message = f"is not a valid notebook: broken JSON ({error.msg})"
            raise SourceError(about_file(codes.BROKEN_NOTEBOOK, path, message, error.lineno)) from None
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            message = "is not a valid notebook: it has no list of cells, each with a known type and a source"
            raise SourceError(about_file(codes.BROKEN_NOTEBOOK, path, message)) from None
        stem = "_ipython_"
        while any(stem in code for _, code, _ in found):
            stem += "x"
        self.masks = Masks(stem)
        self._divider = f"# {stem}cell\n"
        self.cells = [Cell(number, code, self.masks.mask(unify_line_ends(code)), at) for number, code, at in found]
        self.text = self._divider.join(f"{cell.masked}\n" for cell in self.cells)
        self._first_lines = list(itertools.accumulate((cell.masked.count("\n") + 2 for cell in self.cells), initial=1))

    def locate(self, line: int, column: int) -> Location:
        index = min(bisect.bisect_right(self._first_lines, line), len(self.cells)) - 1
        cell = self.cells[index]
        lines, masked = cell.code.split("\n"), cell.masked.split("\n")
        row = min(line - self._first_lines[index], len(masked) - 1)
        column = len(self.masks.unmask(masked[row][:column]))
        row = max(row - (len(masked) - len(lines)), 0)
        return Location(self._path, row + 1, column + 1, lines[row], cell.number)

    def magics_of(self, cell: Cell) -> list[str]:
        """The cell's lines, with those that the analysis sees as Python left empty."""
        lines = cell.code.split("\n")
        pairs = zip(lines, cell.masked.split("\n")[-len(lines) :], strict=True)
        return ["" if line == masked or self.masks.shows_python(masked) else line for line, masked in pairs]

    def render(self, edits: Sequence[Edit]) -> str:
        if not edits:
            return self._raw
        text = splice(self.text, edits)
        parts = re.split(rf"(?m)^[ \t]*{self._divider}", text)
        if len(parts) != len(self.cells) or any(text.count(mask) != 1 for mask in self.masks.hidden):
            message = "the rewrite would merge two cells or disturb a magic"
            raise SourceError(about_file(codes.UNRENDERABLE, self._path, message))
        changed = {
            cell.route: splice(cell.raw, [Edit(0, len(cell.code), self.masks.unmask(code))])
            for cell, part in zip(self.cells, parts, strict=True)
            if (code := part.removesuffix("\n")) != cell.masked
        }
        pieces, done = [], 0
        escape = self._raw.isascii()
        for route, start, end in _spans(self._raw, self._raw.index("{"), (), set(changed)):
            pieces += [self._raw[done:start], _dump_like(self._raw[start:end], changed[route], escape)]
            done = end
        return "".join([*pieces, self._raw[done:]])


def _code_cells(document: Any) -> Iterator[tuple[int, str, tuple[str | int, ...]]]:
    metadata = document.get("metadata") or {}
    language = (metadata.get("kernelspec") or {}).get("language") or (metadata.get("language_info") or {}).get("name")
    if language and "python" not in language.lower():
        return
    # Before format 4, cells lay in worksheets and kept their code under "input".
    is_old = "cells" not in document
    sheets = [(("worksheets", n), sheet) for n, sheet in enumerate(document["worksheets"])] if is_old else []
    key = "input" if is_old else "source"
    for route, sheet in sheets if is_old else [((), document)]:
        if not isinstance(sheet["cells"], list):
            raise TypeError
        for index, cell in enumerate(sheet["cells"]):
            if cell["cell_type"] not in ("code", "markdown", "raw", "heading", "html"):
                raise ValueError
            if cell["cell_type"] == "code":
                if not isinstance(cell[key], str | list):
                    raise TypeError
                yield index + 1, "".join(cell[key]), (*route, "cells", index, key)


def _members(raw: str, start: int) -> Iterator[tuple[str | int, int, int]]:
    """The key or index, start and end of each value in the valid JSON object or array at `start`."""

    def next_item(position: int) -> int:
        gap = _PUNCTUATION.match(raw, position)
        return gap.end() if gap else position

    position = next_item(start + 1)
    for index in itertools.count():
        if raw[position] in "]}":
            return
        key: str | int = index
        if raw[start] == "{":
            key, position = _DECODER.raw_decode(raw, position)
            position = next_item(position)
        end = _DECODER.raw_decode(raw, position)[1]
        yield key, position, end
        position = next_item(end)


def _spans(
    raw: str, start: int, route: tuple[str | int, ...], wanted: set[tuple[str | int, ...]]
) -> Iterator[tuple[tuple[str | int, ...], int, int]]:
    on_the_way = {target[: len(route) + 1] for target in wanted}
    for key, value_start, value_end in _members(raw, start):
        if (inner := (*route, key)) in wanted:
            yield inner, value_start, value_end
        elif inner in on_the_way:
            yield from _spans(raw, value_start, inner, wanted)


def _dump_like(old: str, code: str, escape: bool) -> str:
    """`code` as JSON in the layout of `old`, which is one string or a list of lines."""
    if old.startswith('"'):
        return json.dumps(code, ensure_ascii=escape)
    spans = [(start, end) for _, start, end in _members(old, 0)]
    spelled = {json.loads(old[start:end]): old[start:end] for start, end in spans}
    lines = [spelled.get(line) or json.dumps(line, ensure_ascii=escape) for line in re.findall(r".*\n|.+", code)]
    if not lines or not spans:
        return f"[{', '.join(lines)}]"
    opening, closing = old[: spans[0][0]], old[spans[-1][1] :]
    comma = old[spans[0][1] : spans[1][0]] if len(spans) > 1 else f",{opening[1:] or ' '}"
    return opening + comma.join(lines) + closing
