"""Find every use of fairscale, and decide where each feature of each group of files can go. Nothing is edited here."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from codemods.analysis import old_torch, references, strings, syntax
from codemods.analysis.changes import Change
from codemods.analysis.moves import Moves
from codemods.analysis.outcomes import Destination, Outcome, Target
from codemods.analysis.project import LIBRARIES, Project
from codemods.analysis.staying import Staying
from codemods.analysis.usage import Usage
from codemods.files.selection import Selection
from codemods.files.source import mentions
from codemods.report.findings import Finding, Location
from fs_compat._tables.names import Feature


@dataclasses.dataclass
class Group:
    """Files joined by imports. They are written together."""

    outcomes: list[Outcome]
    changes: list[Change]
    star_importers: dict[syntax.Module, list[syntax.Module]] = dataclasses.field(default_factory=dict)

    @property
    def has_edits(self) -> bool:
        return bool(self.changes)


@dataclasses.dataclass
class Analysis:
    groups: list[Group] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    needs_fairscale: bool = False
    needs_compat: bool = False
    minimum_torch: tuple[int, int] | None = None
    guarded_imports: list[Location] = dataclasses.field(default_factory=list)


def analyse(
    selection: Selection, target: Target, unsafe: bool, progress: Callable[[int, int], None] | None = None
) -> Analysis:
    project, analysis = Project(selection, progress), Analysis()
    words = [*LIBRARIES, "fs-compat", *(() if target is Target.COMPAT else old_torch.WORDS)]
    modules = project.load_all(sorted({*project.mentioning(words), *selection.named}, key=str))
    for usage in _groups(project, modules, target):
        _decide(usage, target, unsafe, analysis)
    if target is not Target.COMPAT:
        for module in modules:
            if module.path in project.writable and (changes := old_torch.changes_in(module)):
                _group_editing(module, analysis.groups).changes += changes
    analysis.findings += [finding for path, finding in project.failures.items() if path in project.writable]
    return analysis


def _groups(project: Project, modules: list[syntax.Module], target: Target) -> list[Usage]:
    imports = {module.path: references.legacy_imports(module) for module in modules}
    mentioned = {module.path: list(strings.mentions(module)) for module in modules}
    unreadable = [path for path in project.failures if mentions(path, ["fairscale"])]

    def usage_in(paths: list[Path]) -> Usage:
        own = [item for path in paths for item in imports.get(path, [])]
        found = references.Resolver(project, own).references(paths, modules_only=target is Target.COMPAT)
        texts = [mention for path in paths for mention in mentioned.get(path, [])]
        return Usage(project, paths, own, found, texts, sorted(set(paths).intersection(unreadable)))

    seeds = [module.path for module in modules if imports[module.path] or mentioned[module.path]] + unreadable
    if not seeds:
        return []
    if target is Target.COMPAT and not Staying(whole := usage_in(project.paths)).features:
        return [whole]  # Everything moves, so there is no need to tell the groups apart.
    usages = [usage_in(paths) for paths in project.components(seeds)]
    # A `wrap` with no `enable_wrap` in sight may be loaded by name from any group that has one.
    halves = {usage: {"wrap", "enable_wrap"} & {p.symbol.name for p in usage.places if p.symbol} for usage in usages}
    linked = [usage for usage in usages if halves[usage]]
    if {"wrap"} in halves.values() and any(Feature.SHARDING in Staying(usage).features for usage in linked):
        joined = usage_in([path for usage in linked for path in usage.paths])
        return [joined, *(usage for usage in usages if usage not in linked)]
    return usages


def _decide(usage: Usage, target: Target, unsafe: bool, analysis: Analysis) -> None:
    staying = Staying(usage)
    destinations = {f: Destination.FAIRSCALE if f in staying.features else Destination.COMPAT for f in usage.features}
    group, dead = Group([], []), {}
    if target is not Target.COMPAT:
        from codemods.analysis.plain_torch import (
            PlainTorch,
        )  # Most of the analysis; the compat target needs none of it.

        plain = PlainTorch(usage, staying, target, unsafe)
        destinations.update(dict.fromkeys(plain.features, Destination.TORCH))
        group.changes, group.star_importers, dead = plain.changes, plain.star_importers, plain.dead
        analysis.findings += plain.findings
        analysis.minimum_torch = max(filter(None, [analysis.minimum_torch, plain.minimum_torch]), default=None)
    moves = Moves(usage, staying, destinations, dead)
    group.changes += moves.changes
    for feature, destination in destinations.items():
        files = sorted({place.file for place in usage.places if place.feature is feature} & usage.project.writable)
        group.outcomes += [Outcome(feature, destination, tuple(files))] if files else []
    analysis.groups.append(group)
    analysis.findings += staying.findings
    analysis.needs_fairscale |= "fairscale" in moves.libraries
    analysis.needs_compat |= "fs_compat" in moves.libraries
    analysis.guarded_imports += [syntax.locate(guard) for guard in dict.fromkeys(moves.guards)]


def _group_editing(module: syntax.Module, groups: list[Group]) -> Group:
    for group in groups:
        if any(syntax.module_of(change.node) is module for change in group.changes):
            return group
    groups.append(Group([], []))
    return groups[-1]
