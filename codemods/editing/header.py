"""Add imports at the top of a file, sorted in among their neighbours, and helpers below them."""

import ast
import collections
import re
import sys
from collections.abc import Collection, Iterable
from itertools import takewhile

from codemods.editing.editor import Editor
from codemods.editing.helpers import Helpers
from codemods.engine import syntax
from codemods.engine.emitted import NewImport, SortKey, import_statements, name_order
from codemods.engine.project import LIBRARIES


def import_lines(editor: Editor, imports: Iterable[NewImport]) -> list[str]:
    return [line for key, lines in import_statements(imports) for line in _spelled(editor, key, lines)]


def _spelled(editor: Editor, key: SortKey, lines: list[str]) -> list[str]:
    """A file that also runs as a script has no package then, and finds the helpers beside itself."""
    route = editor.surroundings.route
    if not (route and route.may_be_script and key[1].startswith(".")):
        return lines
    as_script = [line.replace("from . import", "import").replace("from .", "from ") for line in lines]
    return [
        "if __package__:",
        *(editor.indent + each for each in lines),
        "else:",
        *(editor.indent + each for each in as_script),
    ]


def _sort_key(statement: syntax.Import) -> SortKey:
    if isinstance(statement, ast.Import):
        return False, statement.names[0].name
    return True, "." * statement.level + (statement.module or "")


def _order(key: SortKey) -> tuple[bool, int, str]:
    """Relative imports come last, the farthest first."""
    is_from, module = key
    level = len(module) - len(module.lstrip("."))
    return is_from, 100 - level if level else 0, module.lower()


def _package(key: SortKey) -> str:
    """Empty for a relative import."""
    return key[1].partition(".")[0]


def add_to_header(editor: Editor, rewritten: set[ast.stmt], removed: set[ast.stmt]) -> set[int]:
    """Return the offsets at which lines were added."""
    helpers = ""
    if editor.helpers and not editor.surroundings.route:
        helpers = Helpers(editor.helpers, typed=False).text(editor.name, editor.style)
    header = [statement for statement in editor.module.tree.body if syntax.end(statement) <= editor.header_end]
    additions: dict[int, list[tuple[int, str]]] = collections.defaultdict(list)
    for key, lines in import_statements(editor.imports[None]):
        is_standard = _package(key) in sys.stdlib_module_names
        neighbours = _below_other_code(editor, header, is_standard)
        twin = next((each for each in neighbours if _sort_key(each) == key and each not in rewritten), None)
        if isinstance(twin, ast.ImportFrom) and _merge(editor, twin, lines[0]):
            lines = lines[1:]
        if lines:
            offset, before, after = _place(editor, header, neighbours, key, removed)
            section = 0 if is_standard else 1 if _package(key) == "torch" else 2
            additions[offset].append((section, before + "\n".join(_spelled(editor, key, lines)) + "\n" + after))
    for offset, entries in additions.items():
        sections = ["".join(line for section, line in entries if section == wanted) for wanted in range(3)]
        text = "\n".join(re.sub(r"(?<=.)\n+(?=.)", "\n", section) for section in sections if section)
        editor.splice(offset, offset, re.sub(r"\n{3,}", "\n\n", text))
    if helpers:
        _add_helpers(editor, helpers, header, is_first=not additions and removed.issuperset(header))
    return set(additions)


def _merge(editor: Editor, statement: ast.ImportFrom, line: str) -> bool:
    if " as " in line or any(alias.asname or alias.name == "*" for alias in statement.names):
        return False
    first = statement.names[0]
    gap = f"\n{editor.margin(first)}" if first.lineno > statement.lineno else " "
    for name in line.partition(" import ")[2].split(", "):
        later = [alias for alias in statement.names if name_order(alias.name) > name_order(name)]
        start, end = editor.module.span(later[0] if later else statement.names[-1])
        editor.splice(*((start, start, f"{name},{gap}") if later else (end, end, f",{gap}{name}")))
    return True


def _below_other_code(editor: Editor, header: list[ast.stmt], is_standard: bool) -> list[syntax.Import]:
    """The imports that a new one may stand among.

    Code that ran before torch was loaded, such as setting the environment, must still do so, and a star import must
    not come to follow a new name.
    """
    anchor, found = editor.anchor, list[syntax.Import]()
    for statement in header:
        is_barrier = statement.names[0].name == "*" if isinstance(statement, syntax.Import) else not is_standard
        if is_barrier and statement.lineno < anchor.lineno:
            found = []
        elif isinstance(statement, syntax.Import):
            found.append(statement)
    return found


def _place(
    editor: Editor, header: list[ast.stmt], imports: list[syntax.Import], key: SortKey, removed: set[ast.stmt]
) -> tuple[int, str, str]:
    """An offset, and the blank lines that an import needs before and after it if it opens a section of its own."""

    def from_packages(names: Collection[str]) -> list[syntax.Import]:
        return [each for each in imports if _package(_sort_key(each)) in names]

    standard = from_packages(sys.stdlib_module_names - {"__future__"})
    is_standard = _package(key) in sys.stdlib_module_names
    kin = standard if is_standard else from_packages([_package(key)])
    if not kin and not is_standard and _package(key) != "torch" and from_packages(LIBRARIES):
        return _place_own_module(editor, imports, from_packages(LIBRARIES)[-1], key, removed)
    kin = kin or ([] if is_standard else from_packages(LIBRARIES))
    if kin:
        earlier = [each for each in kin if _order(_sort_key(each)) <= _order(key)]
        if not earlier:
            return _before(editor, kin[0]), "", ""
        last = earlier[-1]
        for following in imports[imports.index(last) + 1 :]:
            if following.lineno == syntax.end(last)[0] + 1 and _order(_sort_key(following)) <= _order(key):
                last = following
        return _after(editor, last), "", ""
    anchor = editor.anchor
    has_star_above = any(syntax.end(star) < syntax.start(anchor) for star in editor.module.star_imports)
    if anchor in header and (has_star_above or not is_standard):
        return _after(editor, anchor), "", ""
    preamble = [each for index, each in enumerate(header) if _is_preamble(each, index)]
    if preamble:
        return _after(editor, preamble[-1]), "\n", ""
    first = editor.module.tree.body[0]
    line = syntax.first_line(first)
    is_definition = not header and hasattr(first, "decorator_list")
    return editor.module.source.line_starts[line - 1], "", "\n\n" if is_definition else "\n"


def _place_own_module(
    editor: Editor, imports: list[syntax.Import], legacy: syntax.Import, key: SortKey, removed: set[ast.stmt]
) -> tuple[int, str, str]:
    """The project's own imports follow those of libraries, in a paragraph of their own."""
    body, project = editor.module.tree.body, editor.surroundings.project
    run = list(takewhile(lambda each: each in imports, body[body.index(legacy) :]))
    is_own = False
    for statement in run:
        assert isinstance(statement, syntax.Import) and project is not None
        is_own = bool(project.sources_of(statement.names[0])) or project.is_local(statement.names[0])
        if is_own and _order(key) < _order(_sort_key(statement)):
            return _before(editor, statement), "", ""
    is_alone = removed.issuperset(run) and not editor.module.lines[legacy.lineno - 2].strip()
    is_first = legacy is body[0] and removed.issuperset(run)
    return _after(editor, run[-1]), "" if is_alone or is_first or (is_own and _package(key)) else "\n", ""


def _before(editor: Editor, statement: ast.stmt) -> int:
    return editor.module.source.line_starts[editor.logical_line(statement) - 1]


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


def _add_helpers(editor: Editor, code: str, header: list[ast.stmt], is_first: bool) -> None:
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
    source = editor.module.source
    ends_cell = source.locate(line, 0).cell != source.locate(syntax.first_line(body[len(header)]), 0).cell
    offset, gap = source.line_starts[line], "\n" * (1 if ends_cell and header else 3 - blank_lines)
    editor.splice(offset, offset, ("" if is_first else "\n\n") + code + gap)
