"""Imports of fairscale that nothing uses. They are removed, and hold nothing back."""

import ast
import re

from codemods.analysis.references import LegacyImport, legacy_import
from codemods.engine import syntax
from codemods.engine.project import Project
from codemods.engine.syntax import Module
from codemods.files.source import mentions
from fs_compat._tables import missing


def is_unused(project: Project, item: LegacyImport) -> bool:
    if item.uses or item.relays or is_offered(project, item):
        return False
    if item.binds_library and any(other.uses for other in _siblings(item)):
        return False  # `import fairscale.a` and `import fairscale.b` bind one name.
    if item.is_star and item.symbol is None:
        return False  # Its names are not known, so neither are their uses.
    cuts_off_others = any(len(attempt.body) > 1 for attempt in attempts_round(item.alias))
    if not _surely_succeeded(item) and (is_probe(item) or cuts_off_others):
        return False
    return not _may_be_looked_up(project, item)


def is_probe(item: LegacyImport) -> bool:
    """Whether the program goes another way if this import fails."""
    for attempt in attempts_round(item.alias):
        imported = {syntax.bound_name(each.alias) for each in imports_in(attempt)}
        handled = [statement for handler in attempt.handlers for statement in handler.body]
        for statement in [*attempt.body, *handled, *attempt.orelse]:
            is_legacy = isinstance(statement, syntax.Import) and all(map(legacy_import, statement.names))
            is_fallback = isinstance(statement, ast.Assign) and set(map(syntax.dotted, statement.targets)) <= imported
            if not (is_legacy or is_fallback or isinstance(statement, ast.Pass)):
                return True
    return False


def imports_in(attempt: ast.Try) -> list[LegacyImport]:
    return [item for statement in attempt.body for item in map(legacy_import, ast.walk(statement)) if item]


def attempts_round(node: ast.AST) -> list[ast.Try]:
    """The `try` statements that would handle this import's failure."""
    return [above for child, above in syntax.steps_up(node) if isinstance(above, ast.Try) and child in above.body]


def is_offered(project: Project, item: LegacyImport) -> bool:
    """Whether the name seems meant for other projects to import."""
    module = syntax.module_of(item.alias)
    if not item.is_global or item.binds_library:
        return False
    if item.alias.asname == item.alias.name or exports_named(module, syntax.bound_name(item.alias)):
        return True
    only_imports = all(isinstance(each, syntax.Import | ast.Expr) for each in module.tree.body)
    is_library = project.is_package(module.path.parent) or all(map(legacy_import, module.all(ast.alias)))
    return module.path.stem == "__init__" or (only_imports and is_library and not module.all(ast.Call))


def exports_named(module: Module, name: str) -> list[ast.Constant]:
    """The name's entries in `__all__`."""
    lists = (syntax.statement_of(binding.node) for binding in module.scope.bindings.get("__all__", []))
    return [node for each in lists for node in ast.walk(each) if isinstance(node, ast.Constant) and node.value == name]


def _siblings(item: LegacyImport) -> list[LegacyImport]:
    binders = syntax.module_of(item.alias).binders[item.library]
    return [other for other in map(legacy_import, binders) if other]


def _surely_succeeded(item: LegacyImport) -> bool:
    if item.symbol:
        return True
    return missing.find(item.path) not in (None, missing.FUSED_ADAM)  # A default install lacks that one.


def _may_be_looked_up(project: Project, item: LegacyImport) -> bool:
    """By `eval`, a quoted annotation or a string such as "models.vit.Pipe", or in a file that cannot be read."""
    home, name = syntax.module_of(item.alias), syntax.bound_name(item.alias)
    if item.binds_library:
        return False
    if home.reads.keys() & {"eval", "exec", "globals"} or "sys.modules[__name__]" in home.source.text:
        return True
    if item.is_star:
        return False
    word = re.compile(rf"\b{re.escape(name)}\b")
    for node in home.all(ast.Constant):
        if isinstance(node.value, str) and word.search(node.value) and syntax.is_annotation(node):
            return True
    if not item.is_global:
        return False
    importers = project.importers[home.path]
    stem = home.path.stem
    if any(mentions(path, [f"getattr({stem},", f"vars({stem})", f"{stem}.__dict__"]) for path in importers):
        return True
    if project.mentioning([name], importers & project.failures.keys()):
        return True
    if any(
        node.value == name
        for module in project.load_all(importers & project.loaded)
        for node in module.all(ast.Constant)
    ):
        return True
    return bool(project.mentioning([f"{stem}.{name}"], project.all_mentioning(f".{name}")))
