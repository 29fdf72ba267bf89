"""Lay out rewritten code with ruff's formatter.

A file that ruff would have left alone is formatted whole, with the project's settings, which moves only what was
rewritten. In any other file, only the statements that a rewrite made too long or misaligned are touched.
"""

import ast
import difflib
import re
import subprocess
from collections.abc import Iterator

from ruff.__main__ import find_ruff_bin

from codemods.engine import syntax
from codemods.engine.syntax import Module
from codemods.files.source import Edit, Source, load_source

_USUAL_WIDTHS = (79, 88, 100, 120)


def edits_for(old: Module, new: Module, indent: str) -> list[Edit]:
    if old.path.suffix in (".py", ".pyi"):
        text = formatted(new.source)
        if text == new.source.text:
            return []
        if text and formatted(old.source) == old.source.text:
            return list(_differences(new, text))
    old_lines, width = set(old.lines), width_of(old)
    statements = [node for node in ast.walk(new.tree) if isinstance(node, ast.stmt)]
    awkward = [statement for statement in statements if _is_awkward(statement, old_lines, width)]
    settings = [f"line-length = {width}", "format.quote-style = 'preserve'"]
    settings.append("format.indent-style = 'tab'" if "\t" in indent else f"indent-width = {len(indent)}")
    if not awkward or not (text := formatted(new.source, settings)):
        return []
    whole = Module(load_source(new.path.with_suffix(".py"), b"#\n#\n" + text.encode()))  # Hides any coding line.
    twins = dict(zip(statements, (node for node in ast.walk(whole.tree) if isinstance(node, ast.stmt)), strict=True))
    return sorted((_replaced(statement, twins[statement]) for statement in awkward), key=lambda edit: edit.start)


def width_of(module: Module) -> int:
    """The narrowest usual limit that a file keeps to. A short file shows none, and gets black's."""
    lengths = sorted(len(line) for line in module.lines if "://" not in line) or [0]
    longest = lengths[-1 - len(lengths) // 200]
    keeps_to_pep_8 = len(lengths) > 100 and 75 <= longest <= 79
    return next((width for width in _USUAL_WIDTHS[not keeps_to_pep_8 :] if longest <= width), _USUAL_WIDTHS[-1])


def formatted(source: Source, settings: list[str] | None = None) -> str | None:
    """With the project's settings, unless others are given. None if ruff refuses those, or the code."""
    name = source.path if settings is None else "module.py"
    command = [find_ruff_bin(), "format", "--no-cache", f"--stdin-filename={name}", *["--isolated"] * bool(settings)]
    command += [f"--config={setting}" for setting in [*(settings or []), "format.line-ending = 'lf'"]]
    text = source.text.encode(errors="surrogateescape")
    done = subprocess.run(command, input=text, capture_output=True)
    return None if done.returncode else done.stdout.decode()


def _differences(module: Module, text: str) -> Iterator[Edit]:
    """Line by line, so that all other lines keep their bytes."""
    lines, starts, end = text.split("\n"), module.source.line_starts, len(module.source.text)
    matcher = difflib.SequenceMatcher(None, module.lines[:-1], lines[:-1])
    for tag, first, last, new_first, new_last in matcher.get_opcodes():
        if tag != "equal":
            replacement = "".join(f"{line}\n" for line in lines[new_first:new_last])
            yield Edit(min(starts[first], end), min(starts[last], end), replacement)


def _own_lines(statement: ast.stmt) -> range:
    """Their indices. Of a compound statement, only those of its first clause's header."""
    module, last = syntax.module_of(statement), syntax.end(statement)[0]
    if body := getattr(statement, "body", None):
        last = syntax.first_line(body[0]) - 1
        while last > statement.lineno and module.lines[last - 1].strip()[:1] in ("", "#"):
            last -= 1
    return range(statement.lineno - 1, last)


def _is_awkward(statement: ast.stmt, old_lines: set[str], width: int) -> bool:
    module = syntax.module_of(statement)
    lines = [module.lines[index] for index in _own_lines(statement)]
    if not lines or isinstance(statement, ast.Match):
        return False
    is_too_long = any(len(line) > width and line not in old_lines for line in lines)
    is_misaligned = len(lines) > 1 and lines[0] not in old_lines and not isinstance(statement, syntax.Import)
    if not (is_too_long or is_misaligned) or not syntax.starts_line(statement):
        return False
    shares_line = module.source.text[module.span(statement)[1] :][:80].lstrip(" \t").startswith(";")
    has_long_string = any('"""' in line or "'''" in line for line in lines)
    return not shares_line and not has_long_string


def _replaced(statement: ast.stmt, twin: ast.stmt) -> Edit:
    module, own, theirs = syntax.module_of(statement), _own_lines(statement), _own_lines(twin)
    lines = syntax.module_of(twin).lines[theirs.start : theirs.stop]
    margin = module.lines[own.start][: statement.col_offset]
    text = "\n".join(margin + line[twin.col_offset :] if line else "" for line in lines)
    return Edit(module.source.line_starts[own.start], module.source.line_starts[own.stop] - 1, text)


def remarks_moved_up(old: Module, new: Module) -> Iterator[Edit]:
    """If only a remark at its end makes a rewritten statement too long, the remark goes above it."""
    old_lines, width = set(old.lines), width_of(old)
    for statement in [*new.all(ast.Assign), *new.all(ast.Expr), *new.all(ast.Return)]:
        (start, end), line = new.span(statement), new.lines[statement.lineno - 1]
        margin, _, comment = line.partition(new.source.text[start:end])
        is_pragma = re.search(r"noqa|type:|pylint|pragma|fmt:|fs-migrate", comment)
        is_remark = comment.lstrip().startswith("#") and not is_pragma and not margin.strip()
        if is_remark and len(line) > width and line not in old_lines:
            yield Edit(start, end + len(comment), f"{comment.strip()}\n{margin}{new.source.text[start:end]}")
