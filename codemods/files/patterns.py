"""Patterns in the syntax of .gitignore, which --exclude uses too."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_PIECE = re.compile(r"\\.|(?<![^/])\*\*+(?:/|$)|\*+|\[[!^]?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|.", re.DOTALL)
_CLASSES = {"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "digit": "0-9", "lower": "a-z", "upper": "A-Z", "space": r"\s"}


class _Rule(NamedTuple):
    regex: re.Pattern[str]
    negated: bool
    folders_only: bool
    anchored: bool


class Patterns:
    """Patterns that apply below the folder `base`."""

    def __init__(self, base: str, lines: Iterable[str]) -> None:
        self._prefix = os.path.join(base, "")
        self._rules = [rule for line in lines if (rule := _compile(_bytewise(line)))][::-1]

    @classmethod
    def from_file(cls, base: str, path: str) -> "Patterns":
        try:
            with open(path, "rb") as file:
                data = file.read()
        except OSError:
            data = b""
        return cls(base, map(os.fsdecode, data.removeprefix(b"\xef\xbb\xbf").splitlines()))

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """True if the last pattern that matches leaves `path` out, False if it takes it back, None without one."""
        if not self._rules or not path.startswith(self._prefix):
            return None
        relative = _bytewise(path[len(self._prefix) :].replace(os.sep, "/"))
        name = relative.rpartition("/")[2]
        for regex, negated, folders_only, anchored in self._rules:
            if (is_folder or not folders_only) and regex.fullmatch(relative if anchored else name):
                return not negated
        return None


def leaves_out(layers: Sequence[Patterns], path: str, is_folder: bool) -> bool:
    """Later layers win, as a deeper .gitignore does."""
    for layer in reversed(layers):
        if (verdict := layer.verdict(path, is_folder)) is not None:
            return verdict
    return False


def _bytewise(text: str) -> str:
    """To git, `?` is one byte. This also keeps the locale out of it."""
    return text if text.isascii() else os.fsencode(text).decode("latin-1")


def _compile(line: str) -> _Rule | None:
    stripped = line.rstrip(" ")
    pattern = f"{stripped} " if stripped.endswith("\\") and stripped != line else stripped
    if not pattern or pattern.startswith("#"):
        return None
    negated, folders_only = pattern.startswith("!"), pattern.endswith("/")
    pattern = pattern.removeprefix("!").removesuffix("/")
    pattern_from_base = re.sub(r"(?<=[^/*\\])\*+|\*+(?=[^/*])", "*", pattern.removeprefix("/"))  # `a**b` is `a*b`.
    try:
        regex = re.compile("".join(map(_translate, _PIECE.findall(pattern_from_base))), re.DOTALL)
    except re.error:  # git too lets a malformed pattern match nothing.
        return None
    return _Rule(regex, negated, folders_only, anchored="/" in pattern)


def _translate(piece: str) -> str:
    if piece.startswith("**"):
        return "(?:.*/)?" if piece.endswith("/") else ".+"
    if piece.startswith("[") and len(piece) > 1:
        negated = piece[1] in "!^"
        members = re.findall(r"\[:\w+:\]|\\.|.", piece[1 + negated : -1])
        body = "".join(_CLASSES.get(m[2:-2]) or (m if m == "-" else re.escape(m[-1])) for m in members)
        return f"(?!/)[{'^' * negated}{body}]"
    return {"*": "[^/]*", "?": "[^/]"}.get(piece[0]) or re.escape(piece[-1])
