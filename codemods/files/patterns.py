"""Patterns in the syntax of .gitignore, which --exclude uses too."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence

_FINAL_STARS = re.compile(r"(^!?|/)(\*\*?)(?=/? *$)")
_CLASSES = {"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "digit": "0-9", "lower": "a-z", "upper": "A-Z", "space": " \t"}


class Patterns:
    """Patterns that apply below the folder `base`."""

    def __init__(self, base: str, lines: Iterable[str]) -> None:
        self._prefix = os.path.join(base, "")
        self._rules: list[tuple[re.Pattern[str], bool]] = []
        for line in lines:
            if line and not line.startswith("#"):
                self._add(line)

    @classmethod
    def from_file(cls, base: str, path: str) -> "Patterns":
        try:
            with open(path, "rb") as file:
                data = file.read()
        except OSError:
            data = b""
        return cls(base, map(os.fsdecode, data.removeprefix(b"\xef\xbb\xbf").splitlines()))

    def _add(self, line: str) -> None:
        from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern  # Slow to import.

        # git judges each folder and file by itself, so `verdict` matches whole paths. For final stars, pathspec's
        # expression covers only a path's start, unless they are spelled as a name.
        line = _FINAL_STARS.sub(lambda stars: stars[1] + {"*": "?*", "**": "**/?*"}[stars[2]], line)
        for name, members in _CLASSES.items():  # pathspec lacks these.
            line = line.replace(f"[:{name}:]", members)
        with contextlib.suppress(ValueError, re.error):  # git too lets a malformed pattern match nothing.
            pattern = GitIgnoreSpecPattern(_bytewise(line))
            if pattern.regex:
                self._rules.append((pattern.regex, bool(pattern.include)))

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """True if the last pattern that matches leaves `path` out, False if it takes it back, None without one."""
        if not self._rules or not path.startswith(self._prefix):
            return None
        relative = _bytewise(path[len(self._prefix) :].replace(os.sep, "/")) + ("/" if is_folder else "")
        for regex, is_left_out in reversed(self._rules):
            if regex.fullmatch(relative):
                return is_left_out
        return None


def leaves_out(layers: Sequence[Patterns], path: str, is_folder: bool) -> bool:
    """Later layers win, as a deeper .gitignore does."""
    for layer in reversed(layers):
        if (verdict := layer.verdict(path, is_folder)) is not None:
            return verdict
    return False


def _bytewise(text: str) -> str:
    """To git, `?` is one byte. This also keeps the locale out of it."""
    return os.fsencode(text).decode("ascii", "surrogateescape")
