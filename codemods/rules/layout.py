"""Break the lines that a rewrite made too long, as their neighbours would be broken."""

import ast
import re

from codemods.analysis import syntax
from codemods.analysis.syntax import Module
from codemods.files.source import Edit

_USUAL_WIDTHS = (79, 88, 100, 120)


def width_of(lines: list[str]) -> int:
    """The narrowest usual limit that a file keeps to. A short file shows none, and gets black's."""
    lengths = sorted(len(line) for line in lines if "://" not in line) or [0]
    longest = lengths[-1 - len(lengths) // 200]
    keeps_to_pep_8 = len(lines) > 100 and 75 <= longest <= 79
    return next((width for width in _USUAL_WIDTHS[not keeps_to_pep_8 :] if longest <= width), _USUAL_WIDTHS[-1])


def breaks(module: Module, old_lines: set[str], width: int, indent: str) -> list[Edit]:
    """One more level of breaking for each new line that is too long."""
    edits = []
    by_line: dict[int, list[ast.AST]] = {}
    for kind in (ast.ImportFrom, ast.IfExp, ast.Call, ast.Dict, ast.List):
        for node in module.all(kind):
            if (number := syntax.start(node)[0]) == syntax.end(node)[0]:
                by_line.setdefault(number, []).append(node)
    for number, nodes in by_line.items():
        line = module.lines[number - 1]
        if len(line) > width and line not in old_lines:
            if edit := _comment_moved_up(module, nodes[0], width):
                edits.append(edit)
                continue
            margin = line[: len(line) - len(line.lstrip())]
            for node in sorted(
                nodes, key=lambda node: (syntax.start(node)[1] - syntax.end(node)[1], -syntax.end(node)[1])
            ):
                is_in_string = any(isinstance(above, ast.JoinedStr) for _, above in syntax.steps_up(node))
                if not is_in_string and (text := _broken(module, node, margin, indent, width)):
                    edits.append(Edit(*module.span(node), text))
                    break
    return edits


def _comment_moved_up(module: Module, node: ast.AST, width: int) -> Edit | None:
    """If only a remark at its end makes a statement too long, the remark goes above it."""
    statement = syntax.statement_of(node)
    (start, end), line = module.span(statement), module.lines[statement.lineno - 1]
    margin, _, comment = line.partition(module.source.text[start:end])
    is_remark = comment.lstrip().startswith("#") and not re.search(r"noqa|type:|pylint|pragma|fmt:|fs-migrate", comment)
    if not is_remark or margin.strip() or len(margin) + end - start > width:
        return None
    return Edit(start, end + len(comment), f"{comment.strip()}\n{margin}{module.source.text[start:end]}")


def _broken(module: Module, node: ast.AST, margin: str, indent: str, width: int) -> str:
    text, inner = syntax.text_of(node), margin + indent
    if isinstance(node, ast.IfExp):
        return _broken_conditional(module, node, margin, indent, width)
    if isinstance(node, ast.ImportFrom):
        head = text.partition(" import ")[0]
        return f"{head} import (\n" + "".join(f"{inner}{ast.unparse(alias)},\n" for alias in node.names) + f"{margin})"
    start = module.span(node)[0]
    opening = text.index("(", module.span(node.func)[1] - start) if isinstance(node, ast.Call) else 0
    content = text[opening + 1 : -1].strip().rstrip(",")
    if len(content) < len(indent) * 3:
        return ""
    pieces = _pieces(module, node, start + opening + 1)
    is_exploded = len(pieces) > 1 and (not isinstance(node, ast.Call) or len(inner + content) > width)
    body = "".join(f"{inner}{piece},\n" for piece in pieces) if is_exploded else f"{inner}{content}\n"
    return f"{text[: opening + 1]}\n{body}{margin}{text[-1]}"


def _pieces(module: Module, node: ast.AST, start: int) -> list[str]:
    """The text between the commas. Only brackets and spaces can lie between an item's end and its comma."""
    if isinstance(node, ast.Call):
        items: list[ast.AST] = sorted([*node.args, *node.keywords], key=syntax.start)
    else:
        items = [*(node.values if isinstance(node, ast.Dict) else getattr(node, "elts", []))]
    text, pieces = module.source.text, []
    for item in items[:-1]:
        comma = text.index(",", module.span(item)[1])
        pieces.append(text[start:comma].strip())
        start = comma + 1
    return [*pieces, text[start : module.span(node)[1] - 1].strip().rstrip(",")]


def _broken_conditional(module: Module, node: ast.IfExp, margin: str, indent: str, width: int) -> str:
    text, inner = module.source.text, margin + indent
    (start, end), line = module.span(node), module.lines[node.lineno - 1]
    is_alone = line.strip().rstrip(",") == text[start:end]
    if is_alone and not isinstance(syntax.parent(node), ast.Expr):
        inner = margin
    elif len(inner) + end - start <= width:
        return f"(\n{inner}{text[start:end]}\n{margin})"
    cuts = [start]
    for part, word in ((node.body, "if"), (node.test, "else")):
        match = re.compile(rf"\b{word}\b").search(text, module.span(part)[1])
        assert match is not None
        cuts.append(match.start())
    parts = f"\n{inner}".join(text[first:last].strip() for first, last in zip(cuts, [*cuts[1:], end], strict=True))
    return parts if inner == margin else f"(\n{inner}{parts}\n{margin})"
