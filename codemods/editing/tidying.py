"""What is left to do once a file's changes are made: remove what they left unused, and lay out the rest."""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.changes import MoveImport
from codemods.editing.editor import Editor
from codemods.engine import reaching, syntax
from codemods.engine.syntax import Module
from codemods.files.source import Edit


def unused_imports(editor: Editor, new: Module) -> list[MoveImport]:
    """Those that the rewrite added or orphaned, unless another file may take them from here."""
    old, unused = editor.module, []
    may_be_offered = bool(editor.surroundings.star_importers) or "__all__" in new.binders or new.path.stem == "__init__"
    redirected = {each.local for each in editor.redirected}
    for alias in new.all(ast.alias):
        name = syntax.bound_name(alias)
        if name == "*" or name in new.reads or name in redirected:
            continue
        is_guarded = isinstance(syntax.parent(syntax.parent(alias)), ast.Try)
        is_orphaned = name in old.reads and not may_be_offered and not _is_taken_elsewhere(editor, name)
        if not is_guarded and (name not in old.binders or is_orphaned):
            unused.append(MoveImport(alias))
    return unused


def dead_demands(new: Module) -> Iterator[Edit]:
    """`if checkpoint_wrapper is None: raise ImportError("Install fairscale")` can no longer happen."""
    starts = new.source.line_starts
    statements: list[ast.If | ast.Assert] = [*new.all(ast.If), *new.all(ast.Assert)]
    for statement in statements:
        if isinstance(statement, ast.Assert):
            demanded = re.fullmatch(r"(\w+)(?: is not None)?", syntax.text_of(statement.test))
        elif statement.orelse or len(statement.body) > 1 or not isinstance(statement.body[0], ast.Raise):
            continue
        else:
            demanded = re.fullmatch(r"if (?:not (\w+)|(\w+) is None)", new.lines[statement.lineno - 1].strip(" \t:"))
        text = syntax.text_of(statement)
        if demanded and "fairscale" in text.lower() and "#" not in text and _has_own_lines(statement):
            name = demanded[1] or demanded[2]
            is_alone = all(isinstance(each, ast.If | ast.Assert) for each in syntax.block_of(statement))
            if _is_always_there(statement, name) and not is_alone:
                yield Edit(starts[statement.lineno - 1], starts[syntax.end(statement)[0]], "")


def _is_always_there(statement: ast.stmt, name: str) -> bool:
    module = syntax.module_of(statement)
    if syntax.scope_of(statement).owner_of(name) is not module.scope or len(module.scope.bindings[name]) > 1:
        return False
    binder = module.scope.bindings[name][0].node
    if syntax.parent(syntax.statement_of(binder)) is not module.tree:
        return False
    if isinstance(binder, ast.alias):
        return syntax.imported_path(binder) == "torch" or "_torch_helpers" in syntax.imported_path(binder)
    return isinstance(binder, ast.FunctionDef) or getattr(syntax.assigned_value(binder), "value", None) is True


def emptied_options(editor: Editor, new: Module) -> Iterator[Edit]:
    """A dict whose options all went is removed, with its `**` arguments, if nothing else reads it. Comments stay."""
    was_empty = {_place(node) for node in _empty_dicts(editor.module)}
    for display in _empty_dicts(new):
        target = syntax.assigned_to(display)
        if _place(display) in was_empty or not isinstance(target, ast.Name):
            continue
        statement, reads = syntax.statement_of(display), reaching.reads_of(target)
        is_private = syntax.scope_of(target) is not new.scope or not _is_taken_elsewhere(editor, target.id)
        is_only_value = all(len(reaching.bindings_for(read)) == 1 for read in reads)
        is_alone = len(syntax.block_of(statement)) > 1 and _has_own_lines(statement)
        is_variable = not isinstance(syntax.scope_of(target).node, ast.ClassDef)
        if is_private and is_only_value and is_alone and is_variable and all(map(_is_last_unpacked, reads)):
            starts, tidier = new.source.line_starts, Editor(new, editor.surroundings)
            start, end = starts[statement.lineno - 1], starts[syntax.end(statement)[0]]
            remarks = [f"{tidier.margin(statement)}{remark}\n" for remark in tidier.remarks_between(start, end)]
            yield Edit(start, end, "".join(remarks))
            yield from map(_without_argument, reads)


def _empty_dicts(module: Module) -> list[ast.expr]:
    calls = [call for call in module.all(ast.Call) if syntax.dotted(call.func) == "dict"]
    displays: list[ast.expr] = [node for node in module.all(ast.Dict) if not node.keys]
    return displays + [call for call in calls if not call.args and not call.keywords]


def _place(display: ast.expr) -> tuple[str, str]:
    """Enough to know it again after the rewrite."""
    target = syntax.assigned_to(display)
    return getattr(syntax.function_of(display), "name", ""), syntax.dotted(target) if target else ""


def _has_own_lines(statement: ast.stmt) -> bool:
    module, (line, column) = syntax.module_of(statement), syntax.end(statement)
    rest = module.lines[line - 1][module.column(line, column) :]
    return syntax.starts_line(statement) and not rest.lstrip().startswith(";")


def _is_taken_elsewhere(editor: Editor, name: str) -> bool:
    project = editor.surroundings.project
    return project is None or bool(project.mentioning([name], project.importers[editor.module.path]))


def _is_last_unpacked(read: ast.Name) -> bool:
    """`f(x, **read)`, with no comment before the stars."""
    keyword, call = syntax.parent(read), syntax.call_taking(read)
    if call is None or not isinstance(keyword, ast.keyword) or keyword.arg or call.keywords[-1] is not keyword:
        return False
    return len(call.args) + len(call.keywords) > 1 and "#" not in syntax.text_of(call)


def _without_argument(read: ast.Name) -> Edit:
    module = syntax.module_of(read)
    start, end = module.span(syntax.parent(read))
    return Edit(module.source.text.rindex(",", 0, start), end, "")
