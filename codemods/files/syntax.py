"""Parsing with the standard library, and saying why a file does not parse."""

import ast
import contextlib
import io
import re
import sys
import tokenize
import warnings
from collections.abc import Sequence

from codemods.report.catalog import files as codes
from codemods.report.findings import Kind

MAX_DEPTH = 500
_FRAMES_PER_LEVEL = 16  # Ample for libcst's visitors, which go through several nodes and calls for each of ast's.
_TOO_SHORT_TO_OVERFLOW = 30_000

_PYTHON_2_MESSAGE = re.compile(r"Missing parentheses in call|leading zeros in decimal|multiple exception types")
_PYTHON_2_LINE = re.compile(
    r"""^\s*(print|exec)\s+[\w"']|^\s*raise\s+[\w.]+\s*,|^\s*except\s+[\w.]+\s*,\s*\w+\s*:"""
    r"""|\bur["']|\w\s*<>\s*\w|\b\d+L\b|[=(+]\s*`[\w.]+`"""
)
_NEWER_SYNTAX = [
    ((3, 11), r"^\s*except\s*\*"),
    ((3, 12), r"^\s*(type\s+\w+\s*[=\[]|(class|def|async\s+def)\s+\w+\s*\[)"),
    ((3, 12), r"""\b[rR]?[fF][rR]?(["'])(?:(?!\1).)*\{(?:(?!\1)[^{}])*(\1|\\).*\}.*\1"""),
    ((3, 14), r"""(?<![\w"'\\%])[rR]?[tT][rR]?["']"""),
    ((3, 15), r"^\s*lazy\s+(import|from)\s"),
]


class ParseError(Exception):
    """`line` counts from 1 (0 for the whole file) and `column` from 0."""

    def __init__(self, kind: Kind, message: str, line: int = 0, column: int = 0) -> None:
        super().__init__(message)
        self.kind, self.line, self.column = kind, line, column


def parse_quietly(code: str | bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if sys.version_info < (3, 11) and len(code) > _TOO_SHORT_TO_OVERFLOW:
            # Here ast.parse segfaults on a very long chain, while the compiler raises RecursionError.
            with contextlib.suppress(SyntaxError):
                compile(code, "", "exec", dont_inherit=True)
        return ast.parse(code)


def parses(code: str | bytes) -> bool:
    try:
        parse_quietly(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def parse(text: str, line_starts: Sequence[int]) -> ast.Module:
    """Parse `text`, and leave room on the stack to visit the result recursively."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), MAX_DEPTH * _FRAMES_PER_LEVEL))
    try:
        tree = parse_quietly(text)
    except SyntaxError as error:
        raise _diagnose(error, text) from None
    except (RecursionError, MemoryError):  # The parser reports its own stack's overflow as a lack of memory.
        raise _too_deep(0) from None
    except ValueError as error:
        raise ParseError(codes.SYNTAX_ERROR, f"does not parse: {error}") from None
    _check_depth(tree, text, line_starts)
    return tree


def _too_deep(line: int) -> ParseError:
    return ParseError(codes.TOO_DEEP, f"is nested past the limit of {MAX_DEPTH} levels", line)


def _diagnose(error: SyntaxError, text: str) -> ParseError:
    lines = text.split("\n")
    number = min(error.lineno or 0, len(lines))
    place = number, max((error.offset or 1) - 1, 0)
    line = lines[number - 1][:500] if number else ""
    running = "Python {}.{}".format(*sys.version_info)
    if re.search("too many (nested|levels)", error.msg):
        return ParseError(codes.TOO_DEEP, f"is nested too deeply for {running}: {error.msg}", *place)
    if _PYTHON_2_MESSAGE.search(error.msg) or _PYTHON_2_LINE.search(line):
        return ParseError(codes.PYTHON_2, f"looks like Python 2; syntax error: {error.msg}", *place)
    for version, pattern in _NEWER_SYNTAX:
        if sys.version_info < version and re.search(pattern, line):
            message = "this syntax needs Python {}.{} or newer, and fs-migrate runs on {}".format(*version, running)
            return ParseError(codes.NEWER_SYNTAX, message, *place)
    return ParseError(codes.SYNTAX_ERROR, f"syntax error on {running}: {error.msg}", *place)


def _check_depth(tree: ast.Module, text: str, line_starts: Sequence[int]) -> None:
    """Measure depth as libcst will meet it: it nests what ast flattens, such as `or`, adjacent strings and paths."""
    pending: list[tuple[ast.AST, int]] = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, ast.stmt | ast.expr) and not getattr(node, "decorator_list", None):
            start, end = line_starts[node.lineno - 1], line_starts[node.end_lineno or node.lineno]
            if depth + end - start <= MAX_DEPTH:  # Each level takes a character at least.
                continue
            if isinstance(node, ast.BoolOp):
                depth += len(node.values) - 2
            elif isinstance(node, ast.Constant | ast.JoinedStr):
                depth += _adjacent_strings(node, text, start, end)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                depth += max(path.count(".") for path in paths)
            if depth > MAX_DEPTH:
                raise _too_deep(node.lineno)
            if isinstance(node, ast.JoinedStr) and sys.version_info < (3, 12):
                # Its constant parts all claim the position of the whole, and would each be counted again.
                pending += [(part, depth + 1) for part in node.values if isinstance(part, ast.FormattedValue)]
                continue
        pending += [(child, depth + 1) for child in ast.iter_child_nodes(node)]


def _adjacent_strings(node: ast.expr, text: str, start: int, end: int) -> int:
    """How many more literals than one make up `node`, whose lines are `text[start:end]`."""
    if node.lineno == node.end_lineno and (node.end_col_offset or 0) - node.col_offset < 100:
        return 0
    data = text[start:end].encode()  # ast's columns count bytes.
    last_line = data.rfind(b"\n", 0, -1) + 1
    literal = data[node.col_offset : last_line + (node.end_col_offset or 0)].decode(errors="ignore")
    quotes = literal.count('"') + literal.count("'")
    if quotes < 100:
        return quotes // 2
    try:
        tokens = tokenize.generate_tokens(io.StringIO(f"({literal})").readline)
        return sum(tokenize.tok_name[token.type] in ("STRING", "FSTRING_START") for token in tokens) - 1
    except (tokenize.TokenError, SyntaxError):
        return quotes // 2
