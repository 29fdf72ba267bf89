"""IPython's own syntax, masked by calls of made-up names so that a cell parses, and put back afterwards."""

import re

from codemods.files.syntax import parses

# These magics run their argument, or the rest of the cell, as Python in the notebook's own namespace.
_PYTHON_CELL = re.compile(r"%%(time|timeit|capture|prun|memit|debug|px)\b")
_PYTHON_LINE = re.compile(r"%{1,2}(time|timeit|prun|memit|debug)([ \t]+(-[nrpls][ \t]*\w+|-[a-zA-Z]+))*[ \t]+")
_ESCAPE = re.compile(r"[%!?]|[\w.*]+\?\??[ \t]*$", re.MULTILINE)
_ASSIGNED = re.compile(r"[\w.]+([ \t]*,[ \t]*[\w.]+)*[ \t]*=[ \t]*(?=[%!])")
_WITHOUT_PERCENT = re.compile(r"(pip|conda|mamba|cd|ls|cat|cp|mv|rm|mkdir|env|run|load_ext|autoreload|matplotlib) ")
_TO_LINE_END = re.compile(r"(\\\n|[^\n])*")
_INDENTED_CELL = re.compile(r"([ \t]*(#.*)?\n)*[ \t]+[^\s#]")
_INDENT = re.compile(r"[ \t\f]*")
_TOKEN = re.compile(
    r"""#[^\n]*|\\\n|(?P<quote>\"\"\"|''')(\\.|[^\\])*?(?P=quote)|"(\\.|[^\\"\n])*"|'(\\.|[^\\'\n])*'"""
    r"""|(?P<open>[(\[{])|(?P<close>[)\]}])|(?P<end>\n)""",
    re.DOTALL,
)


class Masks:
    """The masks of one notebook. `stem` occurs nowhere in its code."""

    def __init__(self, stem: str) -> None:
        self._stem = stem
        self.hidden: dict[str, str] = {}

    def mask(self, cell: str) -> str:
        """`cell` as Python, line for line. An indented cell, which IPython accepts, gains a first line."""
        first = cell.lstrip()
        if first.startswith("%%") and not _PYTHON_CELL.match(first):
            return self._hide(cell)
        pieces, position = [], 0
        while position < len(cell):
            start = _end_of(_INDENT, cell, position)
            end = _end_of(_TO_LINE_END, cell, start)
            masked = self._mask_line(cell[start:end])
            if masked is None:
                end = _statement_end(cell, start)
                masked = cell[start:end]
            pieces += [cell[position:start], masked, cell[end : end + 1]]
            position = end + 1
        masked = "".join(pieces)
        return self._hide("", "if {}:\n") + masked if _INDENTED_CELL.match(masked) else masked

    def unmask(self, text: str) -> str:
        pattern = rf"if {self._stem}\d+\(\):\n|{self._stem}\d+\(\n*\)(; )?"
        return re.sub(pattern, lambda match: self.hidden.get(match[0], match[0]), text)

    def shows_python(self, masked_line: str) -> bool:
        """Whether only a prefix such as `%time` is hidden."""
        return bool(re.search(rf"{self._stem}\d+\(\); ", masked_line))

    def _mask_line(self, line: str) -> str | None:
        assigned = _ASSIGNED.match(line)
        target, magic = line[: assigned.end() if assigned else 0], line[assigned.end() if assigned else 0 :]
        if (timed := _PYTHON_LINE.match(magic)) and parses(f"pass; {magic[timed.end() :]}"):
            return target + self._hide(timed[0], "{}; ") + magic[timed.end() :]
        if assigned:
            return target + self._hide(magic)
        if _ESCAPE.match(line) or (_WITHOUT_PERCENT.match(line) and "= " not in line and not parses(line)):
            return self._hide(line)
        return None

    def _hide(self, original: str, frame: str = "{}") -> str:
        line_ends = "\n" * original.count("\n")
        mask = frame.format(f"{self._stem}{len(self.hidden)}({line_ends})")
        self.hidden[mask] = original
        return mask


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _statement_end(cell: str, start: int) -> int:
    """Where the logical line ends. Inside brackets and strings, a leading `%` or `!` is plain Python."""
    depth = 0
    for token in _TOKEN.finditer(cell, start):
        depth += bool(token["open"]) - bool(token["close"])
        if token["end"] and depth <= 0:
            return token.start()
    return len(cell)
