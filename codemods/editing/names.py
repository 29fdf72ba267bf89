"""Replace single names: the library's, and fairscale's by torch's."""

import ast
import re

from codemods.analysis.changes import DropExport, OldTorchName, RenameLibrary, Todo, UseHelper, UseTorchName
from codemods.editing.editor import WHOLE_MODULE, Editor
from codemods.editing.imports import keeps_its_place
from codemods.editing.registry import rule
from codemods.engine import syntax
from codemods.engine.emitted import EMITTED

_LIBRARY = re.compile(r"fairscale|fs[_-]compat")


@rule(RenameLibrary)
def rename_library(editor: Editor, change: RenameLibrary) -> None:
    if change.library == "torch":  # A probe for any of the library's modules.
        editor.rewrite(change.node, lambda text: re.sub(rf"(?:{_LIBRARY.pattern})[\w.]*", "torch", text, count=1))
    else:
        editor.rewrite(change.node, lambda text: _LIBRARY.sub(change.library, text, count=1))


@rule(UseTorchName)
def use_torch_name(editor: Editor, change: UseTorchName) -> None:
    own = [item.statement for item in change.reference.imports if syntax.module_of(item.alias) is editor.module]
    if change.name == "FSDP":
        editor.prefer(change.name, syntax.last_name(change.node))

    def spell(_: str) -> str:
        places = [statement if keeps_its_place(editor, statement) else None for statement in own]
        names = [editor.name(change.name, at) for at in places]
        return names[0] if names else editor.name(change.name)

    editor.rewrite(change.node, spell)


@rule(UseHelper)
def use_helper(editor: Editor, change: UseHelper) -> None:
    if change.name.isupper():  # A variable, which must be read afresh.
        editor.helpers.add(change.name)
        editor.rewrite(change.node, lambda _: f"{editor.name(WHOLE_MODULE)}.{change.name}")
    else:
        use_torch_name(editor, change)


@rule(OldTorchName)
def rename_old_torch_name(editor: Editor, change: OldTorchName) -> None:
    editor.rewrite(change.node, lambda text: text.replace(f"{change.name}_wrapper", change.name, 1))


@rule(DropExport)
def drop_export(editor: Editor, change: DropExport) -> None:
    holder = syntax.parent(change.node)
    if isinstance(holder, ast.List | ast.Tuple):
        editor.rewrite(holder, lambda text: _without(text, syntax.text_of(change.node)))


def _without(text: str, item: str) -> str:
    quoted = re.escape(item)
    for pattern in (rf"(?m)^[ \t]*{quoted},?[ \t]*\n", rf"{quoted}[ \t]*,[ \t]*", rf",[ \t]*{quoted}(?=\s*\])", quoted):
        shorter, count = re.subn(pattern, "", text, count=1)
        if count:
            return shorter.rstrip(" ") or "()"
    return text


@rule(Todo)
def mark_doubt(editor: Editor, change: Todo) -> None:
    edit = editor.comment_above(change.node, f"# TODO(fs-migrate): {change.text}")
    editor.splice(edit.start, edit.end, edit.text)


def rename_fallbacks(editor: Editor, changes: list[UseTorchName]) -> None:
    """`FSDP = None` in an except clause follows its name, if that became a single import."""
    keys: dict[ast.AST, set[str]] = {}
    for change in changes:
        for binding in (binding for item in change.reference.imports for binding in item.fallbacks):
            keys.setdefault(binding.node, set()).add(change.name)
    for node, (key, *others) in keys.items():
        is_imported = key in EMITTED or editor.surroundings.route
        if isinstance(node, ast.Name) and syntax.module_of(node) is editor.module and not others and is_imported:
            editor.splice(*editor.module.span(node), editor.local_names[key])
