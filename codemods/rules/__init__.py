"""Carry out the changes that the analysis asked for. Only the nodes concerned are touched; all other bytes stay."""

import ast
import collections
import importlib

from codemods.analysis import Group, references, syntax
from codemods.analysis.changes import Change, LocalImports, MoveImport, RenameLibrary, UseTorchName
from codemods.analysis.syntax import Module
from codemods.files.errors import about_file
from codemods.files.source import Edit, Source, SourceError, load_source
from codemods.report.catalog import files as codes
from codemods.rules import imports, layout, names
from codemods.rules.editor import Editor
from codemods.rules.registry import RULES

# They take calls apart with libcst, which is slow to import. Moving to fs_compat needs none of them.
_CALL_RULES = ("checkpointing", "options", "auto_wrap", "members", "zero")
_DEEPEST_BREAK = 6


def rewrite(group: Group) -> list[tuple[Source, bytes]]:
    """The checked new contents of the group's files."""
    if not all(isinstance(change, (*RULES, MoveImport)) for change in group.changes):
        for name in _CALL_RULES:
            importlib.import_module(f"{__name__}.{name}")
    by_module: dict[Module, list[Change]] = collections.defaultdict(list)
    for change in group.changes:
        by_module[syntax.module_of(change.node)].append(change)
    leaving = {node for change in group.changes for node in _given_up(change)}
    width = max((layout.width_of(module.lines) for module in by_module), default=0)
    results = []
    for module in sorted(by_module, key=lambda module: module.path):
        editor = Editor(module, leaving, group.star_importers.get(module, []))
        source = _edited(module, _edits(editor, by_module[module]))
        if all(isinstance(change, RenameLibrary) or getattr(change, "compat_as", "") for change in by_module[module]):
            _checked(source)
        else:
            source = _tidied(editor, _checked(source), width, may_be_reexported=module in group.star_importers)
        results += [(module.source, source.data)] if source.data != module.source.data else []
    return results


def _given_up(change: Change) -> list[ast.AST]:
    if isinstance(change, UseTorchName):
        fallbacks = (binding.node for item in change.reference.imports for binding in item.fallbacks)
        return [change.reference.head, *fallbacks]
    if isinstance(change, LocalImports):
        return [use.head for source, _ in change.sources for use in source.uses]
    return [change.node] if isinstance(change, MoveImport) and not change.keep and not change.compat_as else []


def _edits(editor: Editor, changes: list[Change]) -> list[Edit]:
    order = list(RULES)
    others = (change for change in dict.fromkeys(changes) if not isinstance(change, MoveImport))
    for change in sorted(others, key=lambda change: (order.index(type(change)), syntax.start(change.node))):
        RULES[type(change)](editor, change)
    _ = editor.header_end  # It is measured from the edits so far.
    edits = editor.take_edits()
    names.rename_fallbacks(editor, [change for change in changes if isinstance(change, UseTorchName)])
    imports.rewrite_imports(editor, [change for change in changes if isinstance(change, MoveImport)])
    return sorted([*editor.take_edits(), *edits], key=lambda edit: (edit.start, edit.end))


def _edited(module: Module, edits: list[Edit]) -> Source:
    return load_source(module.path, module.source.render(edits))


def _checked(source: Source) -> Module:
    try:
        return Module(source)
    except SourceError as error:
        raise _failed_check(source, error.finding.message) from None


def _failed_check(source: Source, cause: str) -> SourceError:
    return SourceError(about_file(codes.INTERNAL_ERROR, source.path, f"the rewrite failed its own check: {cause}"))


def _tidied(editor: Editor, new: Module, width: int, may_be_reexported: bool) -> Source:
    """Drop the imports that the rewrite left unused, and break its long lines."""
    old = editor.module
    unused = [
        MoveImport(alias)
        for alias in new.all(ast.alias)
        if (name := syntax.bound_name(alias)) not in new.reads
        and (name in old.reads or name not in old.binders)
        and name != "*"
        and not isinstance(syntax.parent(syntax.parent(alias)), ast.Try)
        and not (name in old.binders and (may_be_reexported or "__all__" in new.binders or new.path.stem == "__init__"))
    ]
    if unused:
        new = _checked(_edited(new, _edits(Editor(new, set(), []), [*unused])))
    meaning = ast.dump(new.tree)
    for _ in range(_DEEPEST_BREAK):
        if edits := layout.breaks(new, set(old.lines), width, editor.indent):
            new = _checked(_edited(new, sorted(edits, key=lambda edit: edit.start)))
    lacking = [item for item in references.legacy_imports(new) if item.library == "fs_compat" and item.symbol is None]
    if ast.dump(new.tree) != meaning or any(item.path not in old.source.text for item in lacking):
        raise _failed_check(new.source, "breaking lines changed the code, or fs_compat lacks an imported name")
    return new.source
