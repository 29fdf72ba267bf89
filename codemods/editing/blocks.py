"""Clear away the `try` and `if` statements that guarded nothing but imports of fairscale."""

import ast
import functools

from codemods.analysis.references import legacy_import
from codemods.editing.editor import Editor
from codemods.engine import syntax

Replacements = dict[ast.stmt, list[str]]  # No lines means that the statement goes.


def clear_away(editor: Editor, replacements: Replacements) -> None:
    """Add the blocks that go to `replacements`, in place of what they held. Others lose their `try`."""
    guards = {above for statement in replacements for _, above in syntax.steps_up(statement)}
    for guard in sorted(guards, key=syntax.start, reverse=True):  # Inner ones first.
        if not isinstance(guard, ast.Try | ast.If) or not syntax.starts_line(guard):
            continue
        if _is_left_empty(guard, replacements):
            for statement in [each for each in replacements if syntax.contains(guard, each)]:
                del replacements[statement]
            remarks = editor.remarks_between(*editor.module.span(guard))
            others = [each for each in syntax.block_of(guard) if each not in replacements and each not in guards]
            needs_statement = remarks and not others and syntax.parent(guard) is not editor.module.tree
            replacements[guard] = [*remarks, "pass"] if needs_statement else remarks
        elif isinstance(guard, ast.Try) and _has_plain_layout(guard) and _cannot_fail(editor, guard, replacements):
            for statement in [each for each in replacements if _is_in_handler(guard, each)]:
                del replacements[statement]
            editor.rewrite(guard, functools.partial(_without_try, editor.margin(guard)))


def _is_left_empty(guard: ast.Try | ast.If, replacements: Replacements) -> bool:
    if guard.orelse or any(replacements.get(statement) != [] for statement in guard.body):
        return False
    if isinstance(guard, ast.Try):
        return not guard.finalbody
    is_elif = syntax.text_of(guard).startswith("elif")
    acts = any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(guard.test))
    return not is_elif and (not acts or "fairscale" in syntax.text_of(guard.test))


def _has_plain_layout(guard: ast.Try) -> bool:
    """`_without_try` works on whole lines."""
    firsts = [guard.body[0], *guard.orelse[:1]]
    return all(map(syntax.starts_line, firsts)) and ":" in syntax.text_of(guard).partition("\n")[0]


def _cannot_fail(editor: Editor, guard: ast.Try, replacements: Replacements) -> bool:
    """Whether it imports at most the helpers, in a file that never runs without torch."""
    imports = [statement for statement in guard.body if isinstance(statement, syntax.Import)]
    if not imports or not syntax.only_imports_and_flags(guard):
        return False
    stem = editor.surroundings.helper_module
    for statement in imports:
        if statement not in replacements or not all(map(legacy_import, statement.names)):
            return False
        for line in replacements[statement]:
            if "import " in line and not (stem and stem in line and _needs_torch(editor)):
                return False
    return True


def _needs_torch(editor: Editor) -> bool:
    if _imports_torch(editor.module):
        return True
    project = editor.surroundings.project
    if project is None or not (importers := project.importers[editor.module.path]):
        return False
    return all(_imports_torch(project.load(path)) for path in importers)


def _imports_torch(module: syntax.Module | None) -> bool:
    if module:
        for alias in module.all(ast.alias):
            is_at_top = isinstance(syntax.parent(syntax.parent(alias)), ast.Module)
            if is_at_top and syntax.imported_path(alias).split(".")[0] == "torch":
                return True
    return False


def _is_in_handler(guard: ast.Try, statement: ast.stmt) -> bool:
    return any(syntax.contains(handler, statement) for handler in guard.handlers)


def _without_try(margin: str, text: str) -> str:
    """The body and the `else` of a `try`, one level further out."""
    lines = ["if True:", *(" " + line for line in (margin + text).split("\n"))]
    guard = ast.parse("\n".join(lines)).body[0].body[0]  # type: ignore[attr-defined]
    kept = lines[guard.lineno : guard.handlers[0].lineno - 1]
    if guard.orelse:
        kept += lines[guard.orelse[0].lineno - 1 :]
    depth = guard.body[0].col_offset
    kept = [margin + line[depth:] if not line[:depth].strip() else line[1:] for line in kept]
    code = [line.rstrip() for line in kept if line.strip() != "pass"] or ["pass"]
    return "\n".join(code).strip()
