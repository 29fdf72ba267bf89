"""Sort the files that name fairscale into groups. A feature moves for a whole group or not at all."""

from pathlib import Path

from codemods.analysis import references, strings, to_helpers, unused_imports
from codemods.analysis.optional_imports import has_always_failed
from codemods.analysis.outcomes import Target
from codemods.analysis.references import LegacyImport
from codemods.analysis.staying import Staying
from codemods.analysis.usage import Usage
from codemods.engine import syntax
from codemods.engine.project import Project
from codemods.files.selection import Selection
from codemods.files.source import mentions
from fs_compat._tables.names import Feature


class Grouping:
    def __init__(self, selection: Selection, project: Project, modules: list[syntax.Module], target: Target) -> None:
        self._selection, self._project = selection, project
        self._only_moves_imports = target is Target.COMPAT
        self._imports = {module.path: references.legacy_imports(module) for module in modules}
        self._mentions = {module.path: list(strings.mentions(module)) for module in modules}
        self._unreadable = [path for path in project.failures if mentions(path, ["fairscale"])]

    def groups(self) -> list[Usage]:
        """Files that import each other, and those that share state without doing so."""
        seeds = [path for path in self._imports if self._imports[path] or self._mentions[path]] + self._unreadable
        if not seeds:
            return []
        links = [_halves_of_wrapping, _sharing_flags, _sharing_groups]
        if self._only_moves_imports:
            whole = self._usage_in(self._project.paths)
            if not Staying(whole).features:
                return [whole]  # Everything moves, so there is no need to tell the groups apart.
            links = [_halves_of_wrapping]  # The others concern the helpers.

        usages = [self._usage_in(paths) for paths in self._project.components(seeds)]
        for link in links:
            linked = link(usages)
            if len(linked) > 1:
                joined = self._usage_in([path for usage in linked for path in usage.paths])
                usages = [joined, *(usage for usage in usages if usage not in linked)]
        return usages

    def _usage_in(self, paths: list[Path]) -> Usage:
        unreadable = sorted(set(paths).intersection(self._unreadable))
        usage = Usage(self._project, paths, imports=[], references=[], mentions=[], unreadable=unreadable)
        imports: list[LegacyImport] = []
        for path in paths:
            imports += self._imports.get(path, [])
            usage.mentions += self._mentions.get(path, [])

        # This also gives each import its uses, so it comes first.
        found = references.Resolver(self._project, imports).references(paths, modules_only=self._only_moves_imports)
        for item in imports:
            if not self._only_moves_imports and unused_imports.is_unused(self._project, item):
                usage.unused.append(item)
            elif has_always_failed(item) and self._may_edit(item) and not self._builds_fused_adam():
                usage.failing.append(item)
            else:
                usage.imports.append(item)
        usage.references = [reference for reference in found if not set(reference.imports).issubset(usage.failing)]
        return usage

    def _may_edit(self, item: LegacyImport) -> bool:
        return syntax.module_of(item.alias).path in self._project.writable and not references.is_ignored(item.alias)

    def _builds_fused_adam(self) -> bool:
        selection = self._selection
        instructions = [*selection.other_files, *selection.dependency_files, *selection.documents]
        return any(mentions(path, ["BUILD_CUDA_EXTENSIONS"]) for path in instructions)


def _halves_of_wrapping(usages: list[Usage]) -> list[Usage]:
    """A `wrap` with no `enable_wrap` in sight may be loaded by name from any group that has one."""
    halves = {usage: {"wrap", "enable_wrap"} & usage.names(Feature.SHARDING) for usage in usages}
    linked = [usage for usage in usages if halves[usage]]
    is_pinned = any(Feature.SHARDING in Staying(usage).features for usage in linked)
    return linked if {"wrap"} in halves.values() and is_pinned else []


def _sharing_flags(usages: list[Usage]) -> list[Usage]:
    """Any checkpoint may run the code that asks `is_recomputing()`, so all need one copy of the helpers."""
    linked = [usage for usage in usages if usage.names(Feature.CHECKPOINTING)]
    return linked if any(usage.names(Feature.CHECKPOINTING) != {"checkpoint_wrapper"} for usage in linked) else []


def _sharing_groups(usages: list[Usage]) -> list[Usage]:
    """So do the code that creates the model-parallel groups and the layers that it loads by name."""
    linked = [usage for usage in usages if usage.names(Feature.MODEL_PARALLEL)]
    return linked if not all(map(to_helpers.is_whole_program, linked)) else []
