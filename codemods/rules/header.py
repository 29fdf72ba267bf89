"""Add imports at the top of a file, sorted in among their neighbours, and helpers below them."""

import ast
import collections
import re
import sys

from codemods.analysis import syntax
from codemods.analysis.project import LIBRARIES
from codemods.rules.editor import Editor
from codemods.rules.emitted import EMITTED

_SortKey = tuple[bool, str]


def import_lines(editor: Editor, keys: list[str]) -> list[str]:
    return [line for _, lines in _sorted_imports(editor, keys) for line in lines]


def _sorted_imports(editor: Editor, keys: list[str]) -> list[tuple[_SortKey, list[str]]]:
    plain, lines = collections.defaultdict(list), collections.defaultdict(list)
    for key in keys:
        (module, name, _), local = EMITTED[key], editor.local_names[key]
        if not name:
            lines[False, module].append(f"import {module}" if local == module else f"import {module} as {local}")
        elif local == name:
            plain[module].append(name)
        else:
            lines[True, module].append(f"from {module} import {name} as {local}")
    for module, names in plain.items():
        lines[True, module].insert(0, f"from {module} import {', '.join(sorted(names, key=_name_order))}")
    return sorted(lines.items())


def _name_order(name: str) -> tuple[bool, bool, str]:
    return not name.isupper(), not name[0].isupper(), name.lower()


def _sort_key(statement: syntax.Import) -> _SortKey:
    if isinstance(statement, ast.Import):
        return False, statement.names[0].name
    return True, "~" * statement.level + (statement.module or "")


def _package(key: _SortKey) -> str:
    return key[1].partition(".")[0]


def add_to_header(editor: Editor, rewritten: set[ast.stmt], removed: set[ast.stmt]) -> set[int]:
    """Return the offsets at which lines were added."""
    header = [statement for statement in editor.module.tree.body if syntax.end(statement) <= editor.header_end]
    imports = [statement for statement in header if isinstance(statement, syntax.Import)]
    additions: dict[int, list[tuple[bool, str]]] = collections.defaultdict(list)
    for key, lines in _sorted_imports(editor, list(editor.imports[None])):
        twin = next((each for each in imports if _sort_key(each) == key and each not in rewritten), None)
        if isinstance(twin, ast.ImportFrom) and _merge(editor, twin, lines[0]):
            lines = lines[1:]
        is_standard = _package(key) in sys.stdlib_module_names
        offset, before, after = _place(editor, header, imports, key)
        for line in lines:
            additions[offset].append((is_standard, f"{before}{line}\n{after}"))
    for offset, entries in additions.items():
        sections = ["".join(line for is_standard, line in entries if is_standard == wanted) for wanted in (True, False)]
        text = "\n".join(re.sub(r"(?<=.)\n+(?=.)", "\n", section) for section in sections if section)
        editor.splice(offset, offset, re.sub(r"\n{3,}", "\n\n", text))
    if editor.helpers:
        _add_helpers(editor, header, is_first=not additions and removed.issuperset(header))
    return set(additions)


def _merge(editor: Editor, statement: ast.ImportFrom, line: str) -> bool:
    if " as " in line or any(alias.asname or alias.name == "*" for alias in statement.names):
        return False
    first = statement.names[0]
    gap = f"\n{editor.margin(first)}" if first.lineno > statement.lineno else " "
    for name in line.partition(" import ")[2].split(", "):
        later = [alias for alias in statement.names if _name_order(alias.name) > _name_order(name)]
        start, end = editor.module.span(later[0] if later else statement.names[-1])
        editor.splice(*((start, start, f"{name},{gap}") if later else (end, end, f",{gap}{name}")))
    return True


def _place(editor: Editor, header: list[ast.stmt], imports: list[syntax.Import], key: _SortKey) -> tuple[int, str, str]:
    """An offset, and the blank lines that an import needs before and after it if it opens a section of its own."""
    standard = [each for each in imports if _package(_sort_key(each)) in sys.stdlib_module_names - {"__future__"}]
    is_standard = _package(key) in sys.stdlib_module_names
    own, legacy = ([each for each in imports if _package(_sort_key(each)) in names] for names in (["torch"], LIBRARIES))
    kin = standard if is_standard else own or legacy
    if kin:
        earlier = [each for each in kin if _sort_key(each) <= key]
        if not earlier:
            return editor.module.source.line_starts[editor.logical_line(kin[0]) - 1], "", ""
        last = earlier[-1]
        for following in imports[imports.index(last) + 1 :]:
            if following.lineno == syntax.end(last)[0] + 1 and _sort_key(following) <= key:
                last = following
        return _after(editor, last), "", ""
    if standard:
        return _after(editor, standard[-1]), "\n", ""
    preamble = [each for index, each in enumerate(header) if _is_preamble(each, index)]
    if preamble:
        return _after(editor, preamble[-1]), "\n", ""
    first = editor.module.tree.body[0]
    line = syntax.first_line(first)
    is_definition = not header and hasattr(first, "decorator_list")
    return editor.module.source.line_starts[line - 1], "", "\n\n" if is_definition else "\n"


def _is_preamble(statement: ast.stmt, index: int) -> bool:
    is_docstring = index == 0 and isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or (isinstance(statement, ast.ImportFrom) and statement.module == "__future__")


def _after(editor: Editor, statement: ast.stmt) -> int:
    return min(editor.module.source.line_starts[_last_line(editor, statement)], len(editor.text))


def _last_line(editor: Editor, statement: ast.stmt) -> int:
    """The line to add below. If other code follows after a semicolon, the one above them all."""
    chain = [statement]
    for other in editor.module.tree.body:
        if other.lineno == syntax.end(chain[-1])[0] and syntax.start(other) > syntax.start(chain[-1]):
            chain.append(other)
    if all(isinstance(other, syntax.Import) for other in chain[1:]):
        return syntax.end(chain[-1])[0]
    return editor.logical_line(statement) - 1


def _add_helpers(editor: Editor, header: list[ast.stmt], is_first: bool) -> None:
    body = editor.module.tree.body
    following = body[len(header)]
    if not hasattr(following, "decorator_list"):  # A script: keep its statements together, below the helpers.
        importing = [each for each in header if any(isinstance(node, syntax.Import) for node in ast.walk(each))]
        header = (
            header[: header.index(importing[-1]) + 1]
            if importing
            else [e for i, e in enumerate(header) if _is_preamble(e, i)]
        )
    line = _last_line(editor, header[-1]) if header else syntax.first_line(body[0]) - 1
    blank_lines = next(count for count in range(3) if count == 2 or editor.module.lines[line + count].strip())
    code = "\n".join(editor.helpers.values()).strip("\n")
    code = re.sub(r"(?m)^(?:    )+", lambda match: editor.indent * (len(match[0]) // 4), code)
    offset = editor.module.source.line_starts[line]
    editor.splice(offset, offset, ("" if is_first else "\n\n") + code + "\n" * (3 - blank_lines))
