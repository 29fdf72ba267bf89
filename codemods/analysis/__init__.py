"""Find every use of fairscale, and decide where each feature of each group of files can go. Nothing is edited here."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path

from codemods.analysis import old_torch
from codemods.analysis.changes import Change
from codemods.analysis.decision import Decision
from codemods.analysis.grouping import Grouping
from codemods.analysis.homes import Home, choose_homes
from codemods.analysis.moves import Moves
from codemods.analysis.optional_imports import OptionalUse, optional_use
from codemods.analysis.outcomes import Choices, Destination, Outcome, Target
from codemods.analysis.references import LegacyImport
from codemods.analysis.usage import Usage
from codemods.engine import syntax
from codemods.engine.project import LIBRARIES, Project
from codemods.files.selection import Selection
from codemods.report.catalog import staying as codes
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
    optional_uses: list[OptionalUse] = dataclasses.field(default_factory=list)  # Of what stays on fairscale.
    always_needs_fairscale: bool = False


def analyse(
    selection: Selection,
    target: Target,
    unsafe: bool,
    progress: Callable[[int, int], None] | None = None,
    accepted: Collection[Feature] = (),
) -> Analysis:
    project, analysis = Project(selection, progress), Analysis()
    words = [*LIBRARIES, "fs-compat"]
    if target is not Target.COMPAT:
        words += old_torch.WORDS
    modules = project.load_all(sorted({*project.mentioning(words), *selection.named}, key=str))
    clients = []
    for usage in Grouping(selection, project, modules, target).groups():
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
    _record_missing_parts(usage, moves, analysis)


def _record_missing_parts(usage: Usage, moves: Moves, analysis: Analysis) -> None:
    for item in usage.failing:
        if item.library == "fairscale":
            message = f"this import of `{item.attribute}` fails on a default install of fairscale, and now always does"
            analysis.findings.append(Finding(codes.FUSED_ADAM_ABSENT, syntax.locate(item.alias), message))

    analysis.always_needs_fairscale |= bool(usage.unreadable)
    for kept in moves.on_fairscale:
        if isinstance(kept, LegacyImport) and (use := optional_use(kept)):
            analysis.optional_uses.append(use)
        else:
            analysis.always_needs_fairscale = True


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
