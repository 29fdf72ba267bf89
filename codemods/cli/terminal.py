"""Safe text, colours and a progress bar."""

import argparse
import os
import sys
import time
from typing import Literal, NoReturn, TextIO

from codemods.report.escaping import clean

__all__ = ["Palette", "Parser", "ProgressBar", "clean", "print_error"]

Style = Literal["bold", "dim", "red", "green", "yellow", "blue", "cyan"]
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "cyan": 36}


class Palette:
    """`Palette(sys.stdout)("done", "green")` is coloured in a terminal, or by FORCE_COLOR, and never under NO_COLOR."""

    def __init__(self, stream: TextIO | None = None) -> None:
        wanted = bool(os.environ.get("FORCE_COLOR")) or _is_terminal(stream or sys.stdout)
        self.enabled = wanted and not os.environ.get("NO_COLOR")

    def __call__(self, text: str, *styles: Style) -> str:
        if not (self.enabled and text and styles):
            return text
        return f"\x1b[{';'.join(str(_CODES[style]) for style in styles)}m{text}\x1b[0m"


class ProgressBar:
    """A context whose value is called with `(done, total)`. It draws only in a terminal, on long runs."""

    _WIDTH = 30

    def __init__(self, label: str, stream: TextIO | None = None, *, enabled: bool = True, delay: float = 0.5) -> None:
        self._label = label
        self._stream = stream or sys.stderr
        self._enabled = enabled and _is_terminal(self._stream)
        self._next_draw = time.monotonic() + delay
        self._drawn = 0

    def __call__(self, done: int, total: int) -> None:
        if not self._enabled or (now := time.monotonic()) < self._next_draw:
            return
        self._next_draw = now + 0.1
        filled = self._WIDTH * min(done, total) // max(total, 1)
        self._draw(f"{self._label} [{'#' * filled:-<{self._WIDTH}}] {done}/{total}")

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            self._draw("")

    def _draw(self, line: str) -> None:
        self._stream.write(f"\r{line:<{self._drawn}}\r")
        self._stream.flush()
        self._drawn = len(line)


class Parser(argparse.ArgumentParser):
    """argparse repeats wrong arguments in its errors, and those may be file names."""

    def error(self, message: str) -> NoReturn:
        super().error(clean(message))


def print_error(message: str) -> None:
    """Print `fs-migrate: error: message` on standard error."""
    print(f"fs-migrate: {Palette(sys.stderr)('error:', 'bold', 'red')} {clean(message)}", file=sys.stderr)


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
