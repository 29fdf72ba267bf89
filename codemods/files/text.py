"""Bytes to text and back, keeping the encoding, the byte order mark and every line end."""

import bisect
import codecs
import dataclasses
import os
import re
import stat
import tokenize
from collections.abc import Iterable, Sequence
from pathlib import Path

from codemods.files.errors import SourceError, about_file, cannot_read
from codemods.report.catalog import files as codes

MEBIBYTE = 1 << 20
MAX_FILE_BYTES = 10 * MEBIBYTE
MAX_PARSED_BYTES = 5 * MEBIBYTE  # Dense code takes 400 times its size to parse, edit and check.

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_LINE_END = re.compile(r"\r\n?|\n")


@dataclasses.dataclass(frozen=True)
class Edit:
    """Replace `text[start:end]`. Offsets count characters, and every line end on either side is "\\n"."""

    start: int
    end: int
    text: str


@dataclasses.dataclass(frozen=True)
class Decoded:
    """A file's characters, with its line ends as they were saved."""

    path: Path
    data: bytes
    mark: bytes
    encoding: str
    raw: str

    def encode(self, raw: str) -> bytes:
        try:
            if self.mark + self.raw.encode(self.encoding) == self.data:
                return self.mark + raw.encode(self.encoding)
        except UnicodeError:
            pass
        message = f"cannot be written back in {self.encoding} without changing other bytes"
        raise SourceError(about_file(codes.UNRENDERABLE, self.path, message))


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would block.
            raise SourceError(about_file(codes.UNREADABLE, path, "is not a regular file"))
        if status.st_size > limit:
            message = f"is {status.st_size / MEBIBYTE:.1f} MiB, past the limit of {limit // MEBIBYTE} MiB"
            raise SourceError(about_file(codes.TOO_LARGE, path, message))
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise SourceError(cannot_read(path, error)) from None


def mentions(path: Path, words: Iterable[str]) -> bool:
    """Whether a file of any size or encoding holds one of these ASCII words. False if it cannot be opened."""
    needles = [word.encode() for word in words]
    overlap = max(map(len, needles), default=0)
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return False
        with open(path, "rb", buffering=0) as file:
            tail = b""
            while block := file.read(MEBIBYTE):
                window = tail + block.replace(b"\0", b"")  # Without its nulls, UTF-16 spells ASCII as ASCII.
                if any(needle in window for needle in needles):
                    return True
                tail = window[-overlap:]
    except OSError:
        pass
    return False


def decode(path: Path, data: bytes, *, strict: bool = True) -> Decoded:
    """Decode by the byte order mark, else the coding line, else as UTF-8.

    Unless `strict`, undeclared bytes that are not UTF-8 are read as Latin-1, which writes them back unchanged.
    """
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    encoding = _MARKS.get(mark, "utf-8")
    if b"\0" in data and encoding == "utf-8":
        raise SourceError(about_file(codes.BINARY, path, "is a binary file: it holds null bytes"))
    try:
        if not mark:
            # tokenize refuses a first line that is not UTF-8, which Python itself accepts before a coding line.
            lines = (line.decode("ascii", "replace").encode() for line in data.splitlines(keepends=True))
            encoding, _ = tokenize.detect_encoding(lines.__next__)
        return Decoded(path, data, mark, encoding, data[len(mark) :].decode(encoding))
    except UnicodeDecodeError as error:
        if not strict and not mark:
            return Decoded(path, data, b"", "latin-1", data.decode("latin-1"))
        message = f"byte {error.object[error.start]:#04x} is not valid in the encoding {encoding}"
        line = len(error.object[: error.start + 1].splitlines())
    except (SyntaxError, LookupError, UnicodeError) as error:
        message, line = f"its coding line is wrong: {error}", 1
    raise SourceError(about_file(codes.UNDECODABLE, path, message, line))


def unify_line_ends(raw: str) -> str:
    return raw.replace("\r\n", "\n").replace("\r", "\n") if "\r" in raw else raw


def splice(raw: str, edits: Sequence[Edit]) -> str:
    """Apply edits whose offsets refer to `unify_line_ends(raw)` to `raw` itself."""
    doubled = [match.start() - count for count, match in enumerate(re.finditer("\r\n", raw))]
    has_returns = "\r" in raw
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        start, end = (offset + bisect.bisect_left(doubled, offset) for offset in (edit.start, edit.end))
        if not done <= start <= end <= len(raw):
            raise ValueError(f"{edit} overlaps another edit or lies outside the text")
        text = _with_line_ends(edit.text, raw[start:end], _line_end_at(raw, start)) if has_returns else edit.text
        pieces += [raw[done:start], text]
        done = end
    return "".join([*pieces, raw[done:]])


def _line_end_at(raw: str, offset: int) -> str:
    own = _LINE_END.search(raw, offset)
    return own[0] if own else str(_LINE_END.findall(raw)[-1])


def _with_line_ends(new: str, old: str, neighbour: str) -> str:
    """Lines of `new` that stand in `old` keep their end; the others take that of the line they replace or follow."""
    old_ends = _LINE_END.findall(old)
    if set(old_ends) <= {neighbour}:
        return new.replace("\n", neighbour)
    import difflib  # Only mixed line ends need it.

    *lines, rest = new.split("\n")
    matcher = difflib.SequenceMatcher(None, _LINE_END.split(old)[:-1], lines, autojunk=False)
    ends = [
        old_ends[max(min(old_start + step, old_stop - 1), 0)]
        for _, old_start, old_stop, start, stop in matcher.get_opcodes()
        for step in range(stop - start)
    ]
    return "".join(line + end for line, end in zip(lines, ends, strict=True)) + rest
