"""Replace single names: the library's, and fairscale's by torch's."""

import ast
import re

from codemods.analysis import syntax
from codemods.analysis.changes import DropExport, OldTorchName, RenameLibrary, Todo, UseTorchName
from codemods.analysis.references import LegacyImport
from codemods.rules.editor import Editor
from codemods.rules.registry import rule

_LIBRARY = re.compile(r"fairscale|fs[_-]compat")


@rule(RenameLibrary)
def rename_library(editor: Editor, change: RenameLibrary) -> None:
    if change.library == "torch":  # A probe for any of the library's modules.
        editor.rewrite(change.node, lambda text: re.sub(rf"(?:{_LIBRARY.pattern})[\w.]*", "torch", text, count=1))
    else:
        editor.rewrite(change.node, lambda text: _LIBRARY.sub(change.library, text, count=1))


@rule(UseTorchName)
def use_torch_name(editor: Editor, change: UseTorchName) -> None:
    own = [item for item in change.reference.imports if syntax.module_of(item.alias) is editor.module]
    if change.name == "FullyShardedDataParallel":
        editor.prefer(change.name, syntax.last_name(change.node))

    def spell(_: str) -> str:
        names = [editor.name(change.name, item.statement if _keeps_its_place(editor, item) else None) for item in own]
        return names[0] if names else editor.name(change.name)

    editor.rewrite(change.node, spell)


def _keeps_its_place(editor: Editor, item: LegacyImport) -> bool:
    """An import that is guarded, local, late or commented is replaced where it stands. Others are sorted in."""
    statement = item.statement
    lines = editor.module.lines[statement.lineno - 1 : syntax.end(statement)[0]]
    has_heading = statement is not editor.module.tree.body[0] and editor.module.lines[statement.lineno - 2].startswith(
        "#"
    )
    is_in_header = syntax.parent(statement) is editor.module.tree and syntax.end(statement) <= editor.header_end
    return not is_in_header or has_heading or any("#" in line for line in lines)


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
        if (
            isinstance(node, ast.Name)
            and syntax.module_of(node) is editor.module
            and not others
            and key not in editor.helpers
        ):
            editor.splice(*editor.module.span(node), editor.local_names[key])
