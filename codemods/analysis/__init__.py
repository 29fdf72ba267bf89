"""Find every use of fairscale, and decide where each feature of each group of files can go. Nothing is edited here."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path

from codemods.analysis import old_torch, references, strings, to_helpers, unused_imports
from codemods.analysis.changes import Change
from codemods.analysis.decision import Decision
from codemods.analysis.homes import Home, choose_homes
from codemods.analysis.moves import Moves
from codemods.analysis.outcomes import Choices, Destination, Outcome, Target
from codemods.analysis.staying import Staying
from codemods.analysis.usage import Usage
from codemods.engine import syntax
from codemods.engine.project import LIBRARIES, Project
from codemods.files.selection import Selection
from codemods.files.source import mentions
from codemods.report.findings import Finding, Location
from fs_compat._tables.names import Feature


@dataclasses.dataclass(eq=False)
class Group:
    """Files joined by imports, or by a module of helpers. They are written together."""

    project: Project
    outcomes: list[Outcome]
    changes: list[Change]
    homes: list[Home] = dataclasses.field(default_factory=list)

    @property
    def has_edits(self) -> bool:
        return bool(self.changes)

    @property
    def modules(self) -> set[syntax.Module]:
        return {syntax.module_of(change.node) for change in self.changes}


@dataclasses.dataclass
class Analysis:
    groups: list[Group] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    needs_fairscale: bool = False
    needs_compat: bool = False
    minimum_torch: tuple[int, int] | None = None
    guarded_imports: list[Location] = dataclasses.field(default_factory=list)


def analyse(
    selection: Selection,
    target: Target,
    unsafe: bool,
    progress: Callable[[int, int], None] | None = None,
    accepted: Collection[Feature] = (),
) -> Analysis:
    project, analysis = Project(selection, progress), Analysis()
    words = [*LIBRARIES, "fs-compat", *(() if target is Target.COMPAT else old_torch.WORDS)]
    modules = project.load_all(sorted({*project.mentioning(words), *selection.named}, key=str))
    clients = []
    for usage in _groups(project, modules, target):
        decision = Decision(usage, Choices(target, unsafe, accepted))
        _record(usage, decision, analysis)
        clients += decision.clients
    if target is not Target.COMPAT:
        for module in modules:
            if module.path in project.writable and (changes := old_torch.changes_in(module)):
                _group_editing(project, {module}, analysis.groups).changes += changes
        for home in choose_homes(project, clients):
            _group_editing(project, set(home.routes), analysis.groups).homes.append(home)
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
        unused = [item for item in own if target is not Target.COMPAT and unused_imports.is_unused(project, item)]
        used = [item for item in own if item not in unused]
        return Usage(project, paths, used, found, texts, sorted(set(paths).intersection(unreadable)), unused)

    seeds = [module.path for module in modules if imports[module.path] or mentioned[module.path]] + unreadable
    if not seeds:
        return []
    if target is Target.COMPAT and not Staying(whole := usage_in(project.paths)).features:
        return [whole]  # Everything moves, so there is no need to tell the groups apart.
    usages = [usage_in(paths) for paths in project.components(seeds)]
    links = [_halves_of_wrapping] + ([] if target is Target.COMPAT else [_sharing_flags, _sharing_groups])
    for link in links:
        if len(linked := link(usages)) > 1:
            joined = usage_in([path for usage in linked for path in usage.paths])
            usages = [joined, *(usage for usage in usages if usage not in linked)]
    return usages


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


def _record(usage: Usage, decision: Decision, analysis: Analysis) -> None:
    moves = Moves(usage, decision)
    files: dict[tuple[Feature, Destination], set[Path]] = {}
    for feature in usage.features:
        for place in usage.places:
            if place.feature is feature and place.file in usage.project.writable:
                files.setdefault((feature, decision.destination(feature, place.on_fairscale)), set()).add(place.file)
    outcomes = [Outcome(feature, destination, tuple(sorted(paths))) for (feature, destination), paths in files.items()]
    analysis.groups.append(Group(usage.project, outcomes, [*decision.changes, *moves.changes]))
    analysis.findings += [*decision.findings, *moves.stale_hints()]
    analysis.minimum_torch = max(filter(None, [analysis.minimum_torch, *decision.minimum_torch]), default=None)
    analysis.needs_fairscale |= "fairscale" in moves.libraries
    analysis.needs_compat |= "fs_compat" in moves.libraries
    analysis.guarded_imports += [syntax.locate(guard) for guard in dict.fromkeys(moves.guards)]


def _group_editing(project: Project, modules: set[syntax.Module], groups: list[Group]) -> Group:
    """The one group that edits these files. Several that do are joined."""
    joined = Group(project, [], [])
    for group in [group for group in groups if not modules.isdisjoint(group.modules)]:
        joined.outcomes += group.outcomes
        joined.changes += group.changes
        joined.homes += group.homes
        groups.remove(group)
    groups.append(joined)
    return joined
