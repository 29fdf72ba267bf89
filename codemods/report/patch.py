"""Changes as a patch that `git apply` accepts, whatever the files' encodings, line ends and names."""

import base64
import difflib
import os
import re
import zlib
from collections.abc import Iterator

from codemods.report.escaping import clean

# What a terminal or a CI runner would obey. A patch cannot escape it, so such a file goes in git's binary form.
_ACTIVE = re.compile(rb"[\x00-\x08\x0b\x0e-\x1f\x7f]|\r(?!\n)|\xc2[\x80-\x9f]|##\w*\[|^\s*::[\w-]+.*::", re.MULTILINE)
_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f"\\\x7f-\xff]|#(?=#)')
_BINARY_LINE = 52


def patch(name: str, name_in_repository: str, old: bytes | None, new: bytes) -> bytes:
    """git reads the names of a plain patch from the working folder, and those of its own form from the top."""
    hunks = b"".join(_hunks(old or b"", new))
    if old is None:  # A module of helpers, whose text is ours.
        return b"--- /dev/null\n+++ %s\n%s" % (_header("b", name), hunks)
    if not _ACTIVE.search(hunks):
        return b"--- %s\n+++ %s\n%s" % (_header("a", name), _header("b", name), hunks)
    readable = "".join(f"# {line}\n" for line in readable_lines(name, old.replace(b"\0", b""), new.replace(b"\0", b"")))
    names = _quoted("a", name_in_repository), _quoted("b", name_in_repository)
    header = b"diff --git %s %s\nindex %s..%s\nGIT binary patch\n" % (*names, _blob_id(old), _blob_id(new))
    return readable.encode() + header + _literal(new) + _literal(old)


def readable_lines(name: str, old: bytes, new: bytes) -> list[str]:
    """The same changes for a person: harmless, and so no longer exact."""
    lines = [line.decode(errors="backslashreplace") for line in b"".join(_hunks(old, new)).splitlines()]
    return [clean(line) for line in (f"--- a/{name}", f"+++ b/{name}", *lines)]


def _hunks(old: bytes, new: bytes) -> Iterator[bytes]:
    before, after = (re.findall(rb"[^\n]*\n|[^\n]+", data) for data in (old, new))  # To git, only \n ends a line.
    for line in list(difflib.diff_bytes(difflib.unified_diff, before, after))[2:]:
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _quoted(side: str, name: str) -> bytes:
    raw = os.fsencode(f"{side}/{name}")
    escaped = _NEEDS_QUOTES.sub(lambda match: b"\\%03o" % match[0][0], raw)
    return raw if escaped == raw else b'"%s"' % escaped


def _header(side: str, name: str) -> bytes:
    return _quoted(side, name) + (b"\t" if " " in name else b"")


def _blob_id(data: bytes) -> bytes:
    import hashlib  # Slow to import, and rarely needed.

    return hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest().encode()


def _literal(data: bytes) -> bytes:
    packed = zlib.compress(data)
    chunks = [packed[start : start + _BINARY_LINE] for start in range(0, len(packed), _BINARY_LINE)]
    lengths = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
    lines = [b"%c%s\n" % (lengths[len(chunk) - 1], base64.b85encode(chunk, pad=True)) for chunk in chunks]
    return b"literal %d\n%s\n" % (len(data), b"".join(lines))
