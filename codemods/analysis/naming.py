"""Uses of a name that rule out plain torch whatever the values are. They are found without following any value."""

import ast

from codemods.analysis import unused_imports
from codemods.analysis.changes import DropExport
from codemods.analysis.references import LegacyImport, Reference, is_ignored
from codemods.analysis.review import Review, quote
from codemods.analysis.staying import Staying
from codemods.analysis.strings import Use
from codemods.analysis.usage import Usage
from codemods.engine import reaching, syntax
from codemods.report.catalog import held_back
from fs_compat._tables.names import Feature


def review_names(
    usage: Usage, staying: Staying, feature: Feature, known: set[str], references: list[Reference]
) -> Review:
    review = Review()
    for reference in references:
        above = syntax.parent(reference.node)
        if reference.name not in known:
            review.refuse(held_back.NO_EQUIVALENT, reference.node, f"torch has no `{reference.name}`")
        elif isinstance(above, ast.ClassDef):
            message = f"this class extends fairscale's `{reference.name}`, which torch has no class to match"
            review.refuse(held_back.NO_EQUIVALENT, reference.node, message)
        elif isinstance(above, ast.Attribute):
            review.refuse(held_back.NO_EQUIVALENT, above, f"{quote(above)} has no equivalent in torch")
        elif not isinstance(getattr(reference.node, "ctx", None), ast.Load):
            review.refuse(held_back.DYNAMIC_NAME, reference.node, f"{quote(reference.node)} is replaced or deleted")
    for item in usage.imports:
        if item.feature is feature or any(use in references for use in item.uses):
            review_import(usage, item, staying, review)
    for reference in usage.references:
        is_module = reference.symbol is not None and not reference.name
        if is_module and not syntax.is_tested(reference.node) and not syntax.assigned_to(reference.node):
            review.refuse(held_back.DYNAMIC_NAME, reference.node, f"the module {quote(reference.node)} is passed on")
    for mention in usage.mentions:
        is_lookup = mention.use is Use.IMPORT or (mention.use is Use.UNCERTAIN and mention.path)
        if is_lookup and mention.symbol and mention.feature in (feature, None) and not is_ignored(mention.node):
            review.refuse(held_back.DYNAMIC_NAME, mention.node, f"{quote(mention.node)} is looked up at run time")
    return review


def review_import(usage: Usage, item: LegacyImport, staying: Staying, review: Review) -> None:
    name = syntax.bound_name(item.alias)
    for alias in [item.alias, *item.relays]:
        module = syntax.module_of(alias)
        exports = unused_imports.exports_named(module, syntax.bound_name(alias))
        if not staying.may_edit(alias):
            review.refuse(held_back.DYNAMIC_NAME, alias, "this import may not be changed")
        elif (exports or _only_offers_names(usage, item, module)) and not item.uses:
            review.refuse(held_back.DYNAMIC_NAME, alias, f"`{syntax.bound_name(alias)}` is offered to other projects")
        review.changes += map(DropExport, exports)
    for relay in item.relays:
        names = getattr(syntax.parent(relay), "names", [])
        is_last_import = all(any(name in other.relays for other in usage.imports) for name in names)
        if is_last_import and any(map(_acts_on_import, usage.project.sources_of(relay))):
            review.refuse(held_back.DYNAMIC_NAME, relay, "without this import, its module's own code would not run")
    if not item.is_star:
        for fallback in item.fallbacks:
            reaches_a_use = any(fallback in reaching.bindings_for(use.head) for use in item.uses)
            if reaches_a_use and not _is_dead_fallback(fallback.node, item.alias):
                review.refuse(held_back.DYNAMIC_NAME, fallback.node, f"`{name}` may also be this")
    for node in syntax.module_of(item.alias).all(ast.Constant):
        is_annotation = isinstance(node.value, str) and name in node.value.replace("[", " ").replace("]", " ").split()
        if is_annotation and syntax.is_annotation(node):
            review.refuse(held_back.DYNAMIC_NAME, node, f"`{name}` is named in a quoted annotation")


def _acts_on_import(module: syntax.Module) -> bool:
    stores = [each for each in module.all(ast.Assign) if not isinstance(each.targets[0], ast.Name)]
    effects = [*module.all(ast.Call), *stores]
    is_decorating = any(getattr(statement, "decorator_list", None) for statement in module.tree.body)
    return is_decorating or any(syntax.function_of(node) is module.tree for node in effects)


def _only_offers_names(usage: Usage, item: LegacyImport, module: syntax.Module) -> bool:
    return module.path.stem == "__init__" or unused_imports.is_offered(usage.project, item)


def _is_dead_fallback(fallback: ast.AST, alias: ast.alias) -> bool:
    """An import of torch does not fail, so what an except clause or an earlier line binds instead is never used."""
    attempts = [above for _, above in syntax.steps_up(alias) if isinstance(above, ast.Try)]
    if not attempts or any(
        isinstance(above, ast.If) for _, above in syntax.steps_up(alias) if not syntax.contains(above, fallback)
    ):
        return False
    in_handler = any(syntax.contains(handler, fallback) for handler in attempts[0].handlers)
    return in_handler or syntax.end(fallback) < syntax.start(attempts[0])
