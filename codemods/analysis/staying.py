"""Which features must stay as they are, because one of their uses cannot move."""

import ast
import re
from collections.abc import Collection

from codemods.analysis import references
from codemods.analysis.optional_imports import optional_use
from codemods.analysis.strings import Use
from codemods.analysis.usage import Place, Usage
from codemods.engine import syntax
from codemods.report.catalog import staying as codes
from codemods.report.findings import Finding, Kind, Location
from fs_compat._tables import missing, names
from fs_compat._tables.names import Feature

# Parts of fairscale that stay, and that look at the state of a feature.
_SHARES_STATE = {
    Feature.MODEL_PARALLEL: re.compile(r"nn\.(PipeRPC|pipe\.([Aa]sync|PipeRPC|rpc|messages))|experimental\.nn\.ampnet"),
    Feature.PIPELINE: re.compile(r"nn\.(PipeRPC|pipe\.)|experimental\.nn\.(ampnet|distributed_pipeline)"),
    Feature.CHECKPOINTING: re.compile(r"experimental\.nn\.(SyncBatchNorm|sync_batchnorm)"),
    Feature.SHARDING: re.compile(r"experimental\.(tooling|nn\.(mevo|MEVO))"),
}
_MODEL_PARALLEL_LIBRARIES = {"accessory", "llama", "llama_models", "llama_stack", "llama_toolchain"}


class Staying:
    def __init__(self, usage: Usage, accepted: Collection[Feature] = ()) -> None:
        self.features: set[Feature] = set()
        self.findings: list[Finding] = []
        self._usage, self._accepted = usage, accepted
        for path in usage.unreadable:
            for feature in usage.features:
                self._pin(feature, codes.KEPT_TOGETHER, Location(path), "this file names fairscale and cannot be read")
        for place in usage.places:
            if place.on_fairscale:
                self._examine(place)
        self._pin_groups_of_libraries()
        self._pin_shared_modules()
        for mention in usage.mentions:
            if mention.use is Use.UNCERTAIN and self.may_edit(mention.node):
                self._report(codes.UNCERTAIN_STRING, mention.node, f"{mention.node.value!r} may name the library")

    def may_edit(self, node: ast.AST) -> bool:
        return syntax.module_of(node).path in self._usage.project.writable and not references.is_ignored(node)

    def _examine(self, place: Place) -> None:
        location, name = syntax.locate(place.node), names.join("fairscale", place.path)
        if place.symbol is None:
            if self.may_edit(place.node) and not self._is_reported_at_import(place):
                self._report_missing(place)
            shared = {feature for feature, pattern in _SHARES_STATE.items() if pattern.match(place.path)}
            for feature in sorted({place.feature, *shared}, key=str):
                self._pin(feature, codes.KEPT_TOGETHER, location, f"{name} shares its state")
        elif references.is_ignored(place.node):
            self._pin(place.feature, codes.IGNORED, location, "this use is ignored")
        elif not self.may_edit(place.node):
            self._pin(place.feature, codes.NOT_SELECTED, location, "this file uses it too, and was not selected")

    def _report_missing(self, place: Place) -> None:
        message = f"fairscale.{place.path} stays on fairscale"
        part = missing.find(place.path)
        if part is missing.FUSED_ADAM:
            message += ", which has it only if built with BUILD_CUDA_EXTENSIONS=1"
        item = references.legacy_import(place.node)
        if item and (optional := optional_use(item)):
            message += f", and is needed only {optional.options}"
        advice = f"To do without it, use {part.advice}" if part else "fs_compat does not have it"
        self._report(codes.NOT_PROVIDED, place.node, f"{message}. {advice}")

    def _is_reported_at_import(self, place: Place) -> bool:
        for reference in self._usage.references:
            if reference.node is place.node and any(item.symbol is None for item in reference.imports):
                return True
        return False

    def _pin_groups_of_libraries(self) -> None:
        """A library that builds its layers on fairscale needs the project to set up fairscale's groups."""
        places = [place for place in self._usage.places if place.feature is Feature.MODEL_PARALLEL]
        if not any(place.on_fairscale for place in places):
            return
        project = self._usage.project
        for module in project.load_all(project.importing_outside(_MODEL_PARALLEL_LIBRARIES, self._usage.paths)):
            for alias in module.all(ast.alias):
                library = syntax.imported_path(alias).partition(".")[0]
                if library in _MODEL_PARALLEL_LIBRARIES:
                    reason = f"the installed `{library}` uses fairscale's groups too"
                    self._pin(Feature.MODEL_PARALLEL, codes.SHARED_WITH_LIBRARY, syntax.locate(alias), reason)

    def _pin_shared_modules(self) -> None:
        """A module imported under one name serves all of its uses from one library."""
        while True:
            before = len(self.features)
            for item in self._usage.imports:
                if item.library == "fairscale" and (kind := self._why_it_stays(item)):
                    for use in item.uses:
                        self._pin(use.feature, kind, syntax.locate(item.alias), "it comes through an import that stays")
            if len(self.features) == before:
                return

    def _why_it_stays(self, item: references.LegacyImport) -> Kind | None:
        if not self.may_edit(item.alias):
            return codes.IGNORED if references.is_ignored(item.alias) else codes.NOT_SELECTED
        can_split = item.is_star or (item.binds_library and not item.is_shared)
        is_needed = any(use.symbol is None or use.feature in self.features for use in item.uses)
        return codes.KEPT_TOGETHER if is_needed and not can_split else None

    def _pin(self, feature: Feature | None, kind: Kind, location: Location, reason: str) -> None:
        # The helpers keep no state, so they may come from both libraries.
        if feature and feature in self._usage.features and feature not in {*self.features, Feature.HELPERS}:
            self.features.add(feature)
            could_move = any(p.feature is feature and p.symbol and self.may_edit(p.node) for p in self._usage.places)
            if could_move and feature not in self._accepted:
                self.findings.append(Finding(kind, location, f"{feature.value} stays as it is: {reason}"))

    def _report(self, kind: Kind, node: ast.AST, message: str) -> None:
        self.findings.append(Finding(kind, syntax.locate(node), message))
