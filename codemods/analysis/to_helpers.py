"""Checkpointing and model parallelism go to helpers that have fairscale's meaning, so no use needs to be understood.

Mostly only the import changes. All that can hold them back is a name that is looked up at run time.
"""

import ast

from codemods.analysis import checkpointing, naming, unused_imports
from codemods.analysis.changes import Change, RedirectImport, UseHelper
from codemods.analysis.references import LegacyImport, Reference, is_ignored, legacy_import
from codemods.analysis.review import Review, quote
from codemods.analysis.routes import Routes
from codemods.analysis.staying import Staying
from codemods.analysis.strings import Use
from codemods.analysis.usage import Usage
from codemods.engine import syntax
from codemods.engine.syntax import Module
from codemods.report.catalog import attention, held_back
from fs_compat._tables import names
from fs_compat._tables.names import Feature

FEATURES = (Feature.CHECKPOINTING, Feature.MODEL_PARALLEL)
# A script that binds one of these, as in `for type in types`, would change it for helpers in the same file.
BUILTINS_OF_HELPERS = {
    *("all", "any", "bool", "dict", "enumerate", "float", "getattr", "hasattr", "id", "int", "isinstance", "len"),
    *("iter", "list", "map", "min", "next", "set", "setattr", "staticmethod", "sum", "super", "tuple", "type", "vars"),
}
_PACKAGES = {Feature.CHECKPOINTING: "nn.checkpoint", Feature.MODEL_PARALLEL: "nn.model_parallel"}


class ToHelpers:
    """One feature of one group."""

    def __init__(self, usage: Usage, staying: Staying, feature: Feature) -> None:
        self._usage, self._staying, self._feature = usage, staying, feature
        self._references = [each for each in usage.references if self._moves(each)]
        self.imports = [item for item in usage.imports if self._moves(item) or any(map(self._moves, item.uses))]
        self.redirected = [item for item in self.imports if self._can_redirect(item)]
        self._respelled = [each for each in self._references if not set(each.imports) <= set(self.redirected)]
        nodes = [*(item.alias for item in self.redirected), *(each.node for each in self._respelled)]
        self.clients: list[Module] = list(dict.fromkeys(map(syntax.module_of, nodes)))
        used = {name for item in self.imports for name in self._names_through(item)}
        self.keeps_state = feature is Feature.MODEL_PARALLEL or bool(used - {checkpointing.WRAPPER})

    def _moves(self, item: LegacyImport | Reference) -> bool:
        # fs_compat's checkpointing is non-reentrant, so the helper would change what such code does.
        is_same = item.library == "fairscale" or self._feature is not Feature.CHECKPOINTING
        return is_same and item.symbol is not None and item.feature is self._feature

    def _names_through(self, item: LegacyImport) -> set[str]:
        if item.symbol and item.symbol.name:
            return {item.symbol.name}
        return {use.name for use in item.uses if self._moves(use)}

    def _can_redirect(self, item: LegacyImport) -> bool:
        """Whether the module of helpers can stand in for what the import names, with every use left as it is."""
        if item.symbol is None or item.is_star or item.binds_library:
            return False
        if item.symbol.name:
            return True
        for use in item.uses:
            is_attribute = self._moves(use) and use.path == names.join(item.path, use.name)
            if not is_attribute and not (use.path == item.path and syntax.is_tested(use.node)):
                return False
        return not unused_imports.is_offered(self._usage.project, item)

    def review(self) -> Review:
        review = Review()
        for reference in self._references:
            if not isinstance(getattr(reference.node, "ctx", None), ast.Load) and not self._may_rebind(reference):
                review.refuse(held_back.DYNAMIC_NAME, reference.node, f"{quote(reference.node)} is replaced or deleted")
        for item in self.imports:
            if item not in self.redirected:
                naming.review_import(self._usage, item, self._staying, review)
        for mention in self._usage.mentions:
            is_lookup = mention.use is Use.IMPORT or (mention.use is Use.UNCERTAIN and mention.path)
            is_concerned = mention.feature is self._feature or self._leads_to_state(mention.symbol)
            if is_lookup and is_concerned and not is_ignored(mention.node):
                review.refuse(held_back.DYNAMIC_NAME, mention.node, f"{quote(mention.node)} is looked up at run time")
        if self.keeps_state:
            self._review_state(review)
        if self._feature is Feature.CHECKPOINTING:
            checkpointing.review_checkpointing(self._usage, self.imports, self._references, review)
        elif not is_whole_program(self._usage):
            message = "any model-parallel code outside the project that works with this must use these helpers too"
            review.note(attention.INITIALIZED_ELSEWHERE, self.imports[0].alias, message)
        for reference in self._references:
            if reference.name == "copy_to_model_parallel_region":
                review.note(attention.SHARED_GRADIENT, reference.node, "this now sums only its own input's gradient")
        return review

    def _may_rebind(self, reference: Reference) -> bool:
        """A name of the file's own, or one of the groups, which are read afresh. A patched function is not."""
        return isinstance(reference.node, ast.Name) or reference.name.isupper()

    def _leads_to_state(self, symbol: names.Symbol | None) -> bool:
        if not self.keeps_state or symbol is None or symbol.name:
            return False
        package = _PACKAGES[self._feature]
        return package.startswith(symbol.module) or symbol.module.startswith(package)

    def _review_state(self, review: Review) -> None:
        """Whatever reaches the state must reach the same copy of it."""
        for each in self._usage.references:
            is_passed_on = not syntax.is_tested(each.node) and not syntax.assigned_to(each.node)
            if is_passed_on and self._leads_to_state(each.symbol):
                review.refuse(held_back.DYNAMIC_NAME, each.node, f"the module {quote(each.node)} is passed on")
        for item in self._usage.imports:
            if self._leads_to_state(item.symbol) and unused_imports.is_offered(self._usage.project, item):
                review.refuse(held_back.DYNAMIC_NAME, item.alias, f"{quote(item.alias)} is offered to other projects")

    def changes(self, *, inline: bool) -> list[Change]:
        changes: list[Change] = []
        for item in [] if inline else self.redirected:
            assert item.symbol is not None
            changes.append(RedirectImport(item.alias, item.symbol.name, frozenset(self._names_through(item))))
        for reference in self._references if inline else self._respelled:
            changes.append(UseHelper(reference.node, reference, reference.name))
        return changes

    def can_inline(self) -> bool:
        """Whether a definition at the top of the file can take the place of each import."""
        review = Review()
        for item in self.imports:
            naming.review_import(self._usage, item, self._staying, review)
            if item.is_shared or not item.uses or not self._has_only_dead_fallbacks(item):
                return False
        is_plain = all(isinstance(getattr(each.node, "ctx", None), ast.Load) for each in self._references)
        names_state = any(each.name.isupper() for each in self._references)
        return is_plain and not names_state and not review.hazards and not review.changes

    def _has_only_dead_fallbacks(self, item: LegacyImport) -> bool:
        """Whether all other bindings of the name go with a `try` that has nothing left to guard."""
        if item.is_star or not item.fallbacks:
            return True
        guard = syntax.parent(item.statement)
        if not isinstance(guard, ast.Try) or not syntax.only_imports_and_flags(guard):
            return False
        leaving = [*self.imports, *self._usage.unused]
        aliases = [node for statement in guard.body for node in ast.walk(statement) if isinstance(node, ast.alias)]
        if not all(legacy_import(alias) in leaving for alias in aliases):
            return False
        return all(any(syntax.contains(each, fallback.node) for each in guard.handlers) for fallback in item.fallbacks)


def is_whole_program(usage: Usage) -> bool:
    """Whether the group both sets up the model-parallel groups and has layers or mappings that use them."""
    used = usage.names(Feature.MODEL_PARALLEL)
    sets_up = "initialize_model_parallel" in used or any(map(str.isupper, used))
    has_layers = used - names.names_in("nn.model_parallel.initialize").keys()
    return sets_up and bool(has_layers or "get_model_parallel_group" in used)


def is_lone_script(usage: Usage, uses: list[ast.AST]) -> bool:
    """Whether the helpers can stand in the one file that uses them, below its own import of torch."""
    modules = set(map(syntax.module_of, uses))
    if len(modules) != 1:
        return False
    module = modules.pop()
    first_import = syntax.first_import_of_torch(module)
    if first_import is None or Routes(usage.project, module).packages:
        return False
    for name in BUILTINS_OF_HELPERS:
        if not all(legacy_import(binding.node) for binding in usage.project.globals_named(module, name)):
            return False
    return all(syntax.start(node) > syntax.end(first_import) for node in uses)
