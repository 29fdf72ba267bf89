"""Carry out the changes that the analysis asked for. Only the nodes concerned are touched; all other bytes stay."""

import ast
import collections
import dataclasses
import importlib
from collections.abc import Iterable

from codemods.analysis import Group, references
from codemods.analysis.changes import (
    Change,
    LocalImports,
    MoveImport,
    NeedOption,
    RedirectImport,
    RenameLibrary,
    UseTorchName,
)
from codemods.analysis.optional_imports import has_always_failed
from codemods.editing import imports, layout, names, tidying
from codemods.editing.editor import Editor, Surroundings
from codemods.editing.helper_module import HelperModule
from codemods.editing.registry import RULES
from codemods.engine import syntax
from codemods.engine.syntax import Module
from codemods.files.errors import about_file
from codemods.files.source import Edit, Source, SourceError, load_source
from codemods.report.catalog import files as codes

# They take calls apart with libcst, which is slow to import. Moving imports needs none of them.
_CALL_RULES = ("checkpointing", "options", "members")


def rewrite(group: Group) -> list[tuple[Source, bytes]]:
    """The checked new contents of the group's files. A file that is new has an empty source."""
    changes = [change for change in group.changes if not isinstance(change, NeedOption)]
    if not all(isinstance(change, (*RULES, MoveImport)) for change in changes):
        for name in _CALL_RULES:
            importlib.import_module(f"{__name__}.{name}")
    by_module: dict[Module, list[Change]] = collections.defaultdict(list)
    for change in changes:
        by_module[syntax.module_of(change.node)].append(change)
    options = {change.option for change in group.changes if isinstance(change, NeedOption)}
    leaving = {node for change in changes for node in _given_up(change)}
    helper_modules = {home: HelperModule(home.folder) for home in group.homes}

    results = []
    for module in sorted(by_module, key=lambda module: module.path):
        if all(isinstance(change, RenameLibrary) or getattr(change, "compat_as", "") for change in by_module[module]):
            source = _edited(module, _edits(Editor(module, Surroundings()), by_module[module]))
            results.append((module.source, _checked(source).source.data))
            continue
        surroundings = Surroundings(leaving, group.project.star_importers(module), group.project)
        home = next((home for home in group.homes if module in home.routes), None)
        if home:
            stem = helper_modules[home].path.stem
            surroundings = dataclasses.replace(surroundings, route=home.routes[module], helper_module=stem)
        edited = [change.node for change in by_module[module] if not isinstance(change.node, ast.alias)]
        editor = Editor(module, surroundings, edited)
        editor.helpers |= options
        source = _tidied(editor, _checked(_edited(module, _edits(editor, by_module[module]))))
        results.append((module.source, source.data))
        if home:
            helper_modules[home].wanted |= editor.helpers
    results += [helper_module.contents() for helper_module in helper_modules.values()]
    return [(source, data) for source, data in results if data != source.data]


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
    edits = editor.take_edits()
    names.rename_fallbacks(editor, [change for change in changes if isinstance(change, UseTorchName)])
    moves = [change for change in changes if isinstance(change, MoveImport)]
    moves += [MoveImport(change.node) for change in changes if isinstance(change, RedirectImport)]
    imports.rewrite_imports(editor, moves)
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


def _tidied(editor: Editor, new: Module) -> Source:
    def after(edits: Iterable[Edit]) -> Module:
        ordered = sorted(edits, key=lambda edit: (edit.start, edit.end))
        return _checked(_edited(new, ordered)) if ordered else new

    old = editor.module
    new = after(tidying.dead_demands(new))
    new = after(tidying.emptied_options(editor, new))
    if unused := tidying.unused_imports(editor, new):
        new = after(_edits(Editor(new, Surroundings()), [*unused]))
    new = after(layout.remarks_moved_up(old, new))
    unformatted, new = new, after(layout.edits_for(old, new, editor.indent))
    if new is not unformatted and syntax.meaning(new.tree) != syntax.meaning(unformatted.tree):
        raise _failed_check(new.source, "laying it out changed the code")
    for item in references.legacy_imports(new):
        is_lacking = item.library == "fs_compat" and item.symbol is None and not has_always_failed(item)
        if is_lacking and item.path not in old.source.text:
            raise _failed_check(new.source, f"fs_compat lacks {item.path}")
    return new.source
