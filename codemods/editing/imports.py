"""Move, split and drop import statements, and put torch's in their place."""

import ast
import collections
import re
from collections.abc import Sequence
from itertools import takewhile

from codemods.analysis.changes import LocalImports, MoveImport, RedirectImport
from codemods.analysis.references import legacy_import
from codemods.editing import blocks, header
from codemods.editing.editor import PRAGMA, Editor
from codemods.editing.items import Item, Items
from codemods.editing.registry import rule
from codemods.engine import syntax
from codemods.engine.emitted import NewImport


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
    if not syntax.starts_line(first):
        editor.splice(start, start, "".join(f"{line}; " for line in lines))
        return
    start = editor.module.source.line_starts[syntax.first_line(first) - 1]
    editor.splice(start, start, "".join(f"{editor.margin(first)}{line}\n" for line in lines) + "\n")


@rule(RedirectImport)
def redirect_import(editor: Editor, change: RedirectImport) -> None:
    assert isinstance(change.node, ast.alias)
    statement, local = syntax.statement_of(change.node), syntax.bound_name(change.node)
    editor.helpers |= change.needed
    route = editor.surroundings.route
    assert route is not None
    must_move = route.follows_path_change
    stays = not must_move and (keeps_its_place(editor, statement) or not _is_order_free(editor, local))
    if isinstance(syntax.parent(statement), ast.Try):  # Ahead of any import that can still fail.
        block = syntax.block_of(statement)
        statement = list(takewhile(_is_legacy_import, block[block.index(statement) :: -1]))[-1]
    editor.redirect(change.helper, local, statement if stays else None)


def _is_legacy_import(statement: ast.stmt) -> bool:
    return isinstance(statement, syntax.Import) and any(map(legacy_import, statement.names))


def keeps_its_place(editor: Editor, statement: ast.stmt) -> bool:
    """An import that is guarded, local, late or commented is replaced where it stands. Others are sorted in."""
    module = editor.module
    lines = module.lines[statement.lineno - 1 : syntax.end(statement)[0]]
    has_heading = statement is not module.tree.body[0] and module.lines[statement.lineno - 2].startswith("#")
    is_in_header = syntax.parent(statement) is module.tree and syntax.end(statement) <= editor.header_end
    return not is_in_header or has_heading or any("#" in line for line in lines)


def _is_order_free(editor: Editor, name: str) -> bool:
    """Whether the import of a name may move among the others at the top of the file."""
    module = editor.module
    last = max(syntax.end(each) for each in syntax.leading_statements(module) if isinstance(each, syntax.Import))
    is_read_early = any(syntax.start(read) < last for read in module.reads.get(name, []))
    return len(module.scope.bindings[name]) == 1 and not module.star_imports and not is_read_early


def rewrite_imports(editor: Editor, moves: list[MoveImport]) -> None:
    """Run last, when the other rules have asked for their names."""
    by_statement: dict[ast.stmt, dict[ast.AST, MoveImport]] = {}
    for at in list(filter(None, editor.imports)):
        if isinstance(at, syntax.Import):
            by_statement[at] = {}
        else:
            lines = header.import_lines(editor, editor.imports.pop(at))
            start = editor.module.source.line_starts[syntax.first_line(at) - 1]
            editor.splice(start, start, "".join(f"{editor.margin(at)}{line}\n" for line in lines) + "\n")
    for move in moves:
        by_statement.setdefault(syntax.statement_of(move.node), {})[move.node] = move
    _gather_guarded_imports(editor)
    replacements = {statement: _replacements(editor, statement, own) for statement, own in by_statement.items()}
    blocks.clear_away(editor, replacements)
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
        first = statement
        if syntax.parent(statement) is not editor.module.tree:
            first = firsts.setdefault(syntax.start([*run][-1]), statement)
        if first is not statement:
            editor.imports[first] |= editor.imports.pop(statement)
    at_top: dict[NewImport, None] = {}
    for statement in sorted(filter(None, editor.imports), key=syntax.start):
        keys, above = editor.imports[statement], syntax.parent(statement)
        is_try = isinstance(above, ast.Try) and statement in above.body
        holder = syntax.parent(above) if is_try else above
        if holder is editor.module.tree and syntax.end(statement) <= editor.header_end:
            modules = {key.module for key in keys if key not in editor.redirected}
            keys |= {key: None for key in editor.imports[None] if key.module in modules}
            repeated = at_top.keys() - editor.redirected
            editor.imports[statement] = {key: None for key in keys if is_try or key not in repeated}
            at_top |= keys
        elif not is_try:
            repeated = (editor.imports[None] | at_top).keys() - editor.redirected
            editor.imports[statement] = {key: None for key in keys if key not in repeated}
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
    added = header.import_lines(editor, editor.imports.get(statement, ()))
    lines = added + lines if isinstance(syntax.parent(statement), ast.Try) else lines + added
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


def _replace(editor: Editor, statement: ast.stmt, lines: list[str], removed: set[ast.stmt], added_at: set[int]) -> None:
    (start, end), text = editor.module.span(statement), editor.text
    rest = text[end:].partition("\n")[0]
    if not syntax.starts_line(statement) or rest.lstrip().startswith(";"):
        code = "; ".join(line for line in lines if not line.startswith("#"))
        block = syntax.block_of(statement)
        stays = [each for each in block if each not in removed and syntax.end(each)[0] == statement.lineno]
        following = block[block.index(statement) + 1 :][:1]
        if not code and following and following[0].lineno == syntax.end(statement)[0]:
            editor.splice(start, editor.module.span(following[0])[0], "")
        elif not code and stays and block[block.index(statement) - 1] in stays:
            editor.splice(editor.module.span(block[block.index(statement) - 1])[1], end, "")
        else:
            is_whole_line = not stays and syntax.starts_line(block[0]) and not rest.strip()
            editor.splice(start, end, code or ("" if is_whole_line else "pass"))
    elif lines:
        # A comment at the end of the line stays with the first import, and `noqa` goes on all of them.
        marks = [rest, *[rest if "noqa" in rest else ""] * (len(lines) - 1)]
        commented = (line + mark for line, mark in zip(lines, marks, strict=True))
        editor.splice(start, end + len(rest), f"\n{editor.margin(statement)}".join(commented))
    elif rest.strip() and not PRAGMA.fullmatch(rest):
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
            gaps = (
                2 if top > 2 and not lines[top - 3].strip() and not "".join(lines[bottom : bottom + 2]).strip() else 1
            )
            first -= gaps if first == top else 0
        elif last == bottom and (top == 1 or lines[top - 2].rstrip().endswith(":")):
            while last + 1 < len(lines) and not lines[last].strip():
                last += 1
    editor.splice(starts[first - 1], min(starts[last], len(editor.text)), "")
