"""Move, split and drop import statements, and put torch's in their place."""

import ast
import collections
import re
from collections.abc import Sequence
from itertools import takewhile

from codemods.analysis import syntax
from codemods.analysis.changes import LocalImports, MoveImport
from codemods.rules import header
from codemods.rules.editor import Editor
from codemods.rules.emitted import EMITTED
from codemods.rules.items import Item, Items
from codemods.rules.registry import rule


@rule(LocalImports)
def import_locally(editor: Editor, change: LocalImports) -> None:
    assert isinstance(change.node, ast.FunctionDef | ast.AsyncFunctionDef)
    names: dict[str, list[str]] = collections.defaultdict(list)
    lines = []
    for source, name in change.sources:
        module, attribute = f"fs_compat.{source.module}".rstrip("."), name if source.is_star else source.attribute
        if attribute:
            names[module].append(attribute if attribute == name else f"{attribute} as {name}")
        else:
            lines.append(f"import {'fs_compat' if source.binds_library else module} as {name}")
    lines += [f"from {module} import {', '.join(sorted(listed))}" for module, listed in sorted(names.items())]
    body = change.node.body
    has_docstring = ast.get_docstring(change.node) is not None
    first = body[has_docstring]
    start = editor.module.span(first)[0]
    if not _starts_line(editor, first):
        editor.splice(start, start, "".join(f"{line}; " for line in lines))
        return
    start = editor.module.source.line_starts[syntax.first_line(first) - 1]
    editor.splice(start, start, "".join(f"{editor.margin(first)}{line}\n" for line in lines) + "\n")


def rewrite_imports(editor: Editor, moves: list[MoveImport]) -> None:
    """Run last, when the other rules have asked for their names."""
    by_statement: dict[ast.stmt, dict[ast.AST, MoveImport]] = {at: {} for at in editor.imports if at}
    for move in moves:
        by_statement.setdefault(syntax.statement_of(move.node), {})[move.node] = move
    _gather_guarded_imports(editor)
    replacements = {statement: _replacements(editor, statement, own) for statement, own in by_statement.items()}
    removed = {statement for statement, lines in replacements.items() if not lines}
    added_at = header.add_to_header(editor, set(by_statement), removed)
    for statement, lines in replacements.items():
        block = syntax.block_of(statement)
        is_nested = syntax.parent(statement) is not editor.module.tree
        if not lines and is_nested and statement is block[0] and removed.issuperset(block):
            lines = ["pass"]
        _replace(editor, statement, lines, removed, added_at)


def _gather_guarded_imports(editor: Editor) -> None:
    """Neighbouring statements import each name once. A `try` at the top also takes the names from its modules."""
    firsts: dict[tuple[int, int], ast.stmt] = {}
    editor.imports.setdefault(None, {})
    for statement in sorted(filter(None, editor.imports), key=syntax.start):
        block = syntax.block_of(statement)
        run = takewhile(lambda each: isinstance(each, syntax.Import), block[block.index(statement) :: -1])
        is_at_top = syntax.parent(statement) is editor.module.tree
        first = statement if is_at_top else firsts.setdefault(syntax.start([*run][-1]), statement)
        if first is not statement:
            editor.imports[first] |= editor.imports.pop(statement)
    at_top: dict[str, None] = {}
    for statement in sorted(filter(None, editor.imports), key=syntax.start):
        keys, above = editor.imports[statement], syntax.parent(statement)
        is_try = isinstance(above, ast.Try) and statement in above.body
        holder = syntax.parent(above) if is_try else above
        if holder is editor.module.tree and syntax.end(statement) <= editor.header_end:
            modules = {EMITTED[key].module for key in keys}
            keys |= {key: None for key in editor.imports[None] if EMITTED[key].module in modules}
            editor.imports[statement] = {key: None for key in keys if is_try or key not in at_top}
            at_top |= keys
        elif not is_try:
            editor.imports[statement] = {key: None for key in keys if key not in editor.imports[None] | at_top}
    editor.imports[None] = {key: None for key in editor.imports[None] if key not in at_top}


def _replacements(editor: Editor, statement: ast.stmt, moves: dict[ast.AST, MoveImport]) -> list[str]:
    assert isinstance(statement, syntax.Import)
    kept = {alias: syntax.text_of(alias) for alias in statement.names if alias not in moves or moves[alias].keep}
    moved = [alias for alias in statement.names if alias in moves and moves[alias].compat_as]
    lines = []
    if isinstance(statement, ast.Import):
        spelled = {alias: _compat_imports(alias, moves[alias]) for alias in moved}
        in_place = {alias: names.pop(0) for alias, names in spelled.items() if alias not in kept}
        lines += [_restricted(editor, statement, kept | in_place)] if kept or in_place else []
        lines += [f"import {name}" for names in spelled.values() for name in names]
    else:
        lines += [_restricted(editor, statement, kept, elsewhere=moved)] if kept else []
        if moved:
            spellings = {alias: syntax.text_of(alias) for alias in moved}
            text = _restricted(editor, statement, spellings, elsewhere=list(kept))
            lines.append(text.replace("fairscale", "fs_compat", 1))
    comments = [] if lines else re.findall(r"#.*", syntax.text_of(statement))
    lines += header.import_lines(editor, list(editor.imports.get(statement, ())))
    is_alone = not any(each in editor.imports for each in syntax.block_of(statement))
    is_probe = is_alone and any(move.is_probe for move in moves.values())
    if not lines and is_probe and syntax.function_of(statement) is editor.module.tree:
        lines.append("import torch.distributed.fsdp")
    if comments:
        lines = [*comments, *(lines or ["pass"] * (syntax.parent(statement) is not editor.module.tree))]
    return lines


def _compat_imports(alias: ast.alias, move: MoveImport) -> list[str]:
    moved = "fs_compat" if move.compat_path == "" else syntax.text_of(alias).replace("fairscale", "fs_compat", 1)
    if move.compat_as == "fs_compat":
        return [moved]
    return ["fs_compat as fairscale", *([moved] if "." in moved else [])]


def _restricted(
    editor: Editor, statement: syntax.Import, spellings: dict[ast.alias, str], elsewhere: Sequence[ast.alias] = ()
) -> str:
    """The statement with only some of its names. Those that go `elsewhere` take their comments along."""
    (start, end), text = editor.module.span(statement), editor.text
    spans = [editor.module.span(alias) for alias in statement.names]
    is_bracketed = text[end - 1] == ")"
    stops = [*(first for first, _ in spans[1:]), end - is_bracketed]
    items = [
        Item("", spellings.get(alias, ""), "", text[last:stop])
        for alias, (_, last), stop in zip(statement.names, spans, stops, strict=True)
    ]
    head = text[start : spans[0][0]]
    cut = head.index("(") + 1 if is_bracketed else len(head)
    listing = Items(head[:cut], head[cut:], list(items), ")" * is_bracketed)
    for alias, item in zip(statement.names, items, strict=True):
        if not item.code:
            item.after = re.sub(r"^(,?)[ \t]*#.*", r"\1", item.after) if alias in elsewhere else item.after
            listing.remove(item)
    return str(listing)


def _starts_line(editor: Editor, statement: ast.stmt) -> bool:
    line, column = syntax.start(statement)
    return not editor.module.lines[line - 1][: editor.module.column(line, column)].strip()


def _replace(editor: Editor, statement: ast.stmt, lines: list[str], removed: set[ast.stmt], added_at: set[int]) -> None:
    (start, end), text = editor.module.span(statement), editor.text
    rest = text[end:].partition("\n")[0]
    if not _starts_line(editor, statement) or rest.lstrip().startswith(";"):
        code = "; ".join(line for line in lines if not line.startswith("#"))
        block = syntax.block_of(statement)
        stays = [each for each in block if each not in removed and syntax.end(each)[0] == statement.lineno]
        following = block[block.index(statement) + 1 :][:1]
        if not code and following and following[0].lineno == syntax.end(statement)[0]:
            editor.splice(start, editor.module.span(following[0])[0], "")
        elif not code and stays and block[block.index(statement) - 1] in stays:
            editor.splice(editor.module.span(block[block.index(statement) - 1])[1], end, "")
        else:
            is_whole_line = not stays and _starts_line(editor, block[0]) and not rest.strip()
            editor.splice(start, end, code or ("" if is_whole_line else "pass"))
    elif lines:
        # A comment at the end of the line stays with the first import, and `noqa` goes on all of them.
        marks = [rest, *[rest if "noqa" in rest else ""] * (len(lines) - 1)]
        commented = (line + mark for line, mark in zip(lines, marks, strict=True))
        editor.splice(start, end + len(rest), f"\n{editor.margin(statement)}".join(commented))
    elif rest.strip() and not re.fullmatch(r"\s*#\s*(noqa|type: ignore|pylint).*", rest):
        editor.splice(start, end + len(rest), rest.lstrip())
    else:
        _delete_lines(editor, statement, removed, added_at)


def _delete_lines(editor: Editor, statement: ast.stmt, removed: set[ast.stmt], added_at: set[int]) -> None:
    """If a whole paragraph of imports goes, so does one of the gaps round it."""
    lines, starts = editor.module.lines, editor.module.source.line_starts
    gone = {line for each in removed for line in range(each.lineno, syntax.end(each)[0] + 1)}
    first, last = statement.lineno, syntax.end(statement)[0]
    top, bottom = first, last
    while top - 1 in gone:
        top -= 1
    while bottom + 1 in gone:
        bottom += 1
    is_refilled = any(starts[top - 1] <= offset <= starts[bottom] for offset in added_at)
    is_gap_below = bottom + 1 < len(lines) and not lines[bottom].strip()
    if not is_refilled and (is_gap_below or bottom + 1 >= len(lines)):
        if top > 1 and not lines[top - 2].strip():
            first -= first == top
        elif last == bottom and (top == 1 or lines[top - 2].rstrip().endswith(":")):
            while last + 1 < len(lines) and not lines[last].strip():
                last += 1
    editor.splice(starts[first - 1], min(starts[last], len(editor.text)), "")
