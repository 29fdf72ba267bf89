"""The pipeline: find, decide, edit and check in `plan`; write in `apply`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from codemods.analysis import analyse, optional_imports
from codemods.analysis.outcomes import Outcome, Target
from codemods.files import config
from codemods.files.dependencies.builds import BUILD_FILES
from codemods.files.dependencies.mentions import installs_from_git, search
from codemods.files.dependencies.update import Needs, update_dependencies
from codemods.files.errors import SourceError, about_file
from codemods.files.roles import JOURNAL_SUFFIX
from codemods.files.selection import Selection, select
from codemods.files.writing import Change, locked, recover, why_unwritable, write_together
from codemods.report.catalog import attention, staying
from codemods.report.catalog import files as codes
from codemods.report.faults import describe_fault
from codemods.report.findings import Finding, Severity
from fs_compat._tables.names import Feature

Progress = Callable[[int, int], None]
_KEEP_FAIRSCALE = (codes.NAMED_OUTSIDE_PYTHON, codes.USED_BY_LIBRARY, codes.KEPT_FOR_SUBMODULE)
_TRUE_ONCE_WRITTEN = (
    *(codes.STILL_INSTALLED, codes.STALE_DEPENDENCY, codes.INSTALL_LINE_IN_DOCS),
    *(attention.HELPER_MODULE, staying.ONLY_FOR_AN_OPTION),
)


@dataclasses.dataclass(frozen=True)
class Settings:
    target: Target = Target.FSDP2
    unsafe: bool = False
    exclude: Sequence[str] = ()
    requirement: str | None = None
    source: Path | None = None  # The pyproject.toml that they came from.
    accept: Sequence[Feature] = ()  # These are not taken on to plain torch.


@dataclasses.dataclass(frozen=True)
class Batch:
    """Files that are written together or not at all, and where their features end up."""

    changes: list[Change]
    outcomes: list[Outcome]


@dataclasses.dataclass(frozen=True)
class Migration:
    paths: Sequence[Path]
    settings: Settings
    selection: Selection
    findings: list[Finding]
    batches: list[Batch] = dataclasses.field(default_factory=list)
    dependency_changes: list[Change] = dataclasses.field(default_factory=list)  # Written only after every batch.
    needs_fairscale: bool = True  # Whether the project's code imports it afterwards.

    @property
    def changes(self) -> list[Change]:
        """One for each file, in the order of their paths."""
        merged: dict[Path, Change] = {}
        for change in [*(change for batch in self.batches for change in batch.changes), *self.dependency_changes]:
            merged[change.path] = Change(change.path, merged.get(change.path, change).old, change.new)
        return [merged[path] for path in sorted(merged)]

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for batch in self.batches for outcome in batch.outcomes]

    def has(self, severity: Severity) -> bool:
        return any(finding.kind.severity is severity for finding in self.findings)


def plan(paths: Sequence[Path], settings: Settings, progress: Progress | None = None) -> Migration:
    """Work out every change, and write nothing."""
    return _plan(paths, select(paths, settings.exclude), settings, progress)


def _plan(paths: Sequence[Path], selection: Selection, settings: Settings, progress: Progress | None) -> Migration:
    findings = [*selection.findings, *_unused_settings(selection, settings)]
    if journals := _journals(selection):
        findings += [about_file(codes.INTERRUPTED, path, "an earlier run was interrupted") for path in journals]
        return Migration(paths, settings, selection, findings)
    try:
        analysis = analyse(selection, settings.target, settings.unsafe, progress, settings.accept)
    except Exception as error:
        return Migration(paths, settings, selection, [*findings, _failure(error, selection.root)])
    findings += analysis.findings

    batches = []
    for done, group in enumerate(analysis.groups):
        changes = []
        if group.has_edits:
            from codemods.editing import rewrite  # It brings libcst.

            if progress:
                progress(done, len(analysis.groups))
            try:
                changes = [Change(source.path, source.data or None, new) for source, new in rewrite(group)]
            except Exception as error:
                first = next((path for outcome in group.outcomes for path in outcome.paths), selection.root)
                findings.append(_failure(error, first))
                continue
        findings += [finding for change in changes if change.old is None for finding in _about_new_module(change.path)]
        batches.append(Batch(changes, list(group.outcomes)))

    # With code out of sight, or none at all, nothing shows that fairscale can go.
    has_code = any(path.name != "setup.py" for path in (*selection.requested, *selection.context))
    unread = any(finding.kind is codes.UNREADABLE for finding in findings) or not (has_code or analysis.groups)
    is_partial = unread or len(batches) < len(analysis.groups)
    needs = Needs(
        fairscale=analysis.needs_fairscale or is_partial,
        compat=analysis.needs_compat,
        minimum_torch=analysis.minimum_torch,
        guarded_imports=analysis.guarded_imports,
    )
    rewritten = {change.path: change.new for batch in batches for change in batch.changes}
    dependency_changes, remarks = update_dependencies(selection, needs, settings.requirement, rewritten)
    if rewritten:
        remarks += installs_from_git(selection)
    findings += [remark for remark in remarks if remark not in findings]  # A broken setup.py is found twice.
    is_needed_elsewhere = any(remark.kind in _KEEP_FAIRSCALE for remark in remarks)
    if analysis.optional_uses and not (analysis.always_needs_fairscale or is_partial or is_needed_elsewhere):
        findings.append(optional_imports.summary(analysis.optional_uses))
    return Migration(paths, settings, selection, findings, batches, dependency_changes, analysis.needs_fairscale)


def apply(migration: Migration, progress: Progress | None = None) -> Migration:
    """Write the changes. The result holds those that were written, and findings about the others."""
    selection = migration.selection
    with locked(selection.root):
        if failures := recover(selection.leftovers, selection.root):
            return Migration(migration.paths, migration.settings, selection, [*selection.findings, *failures])
        if journals := _journals(selection):
            migration = plan(migration.paths, migration.settings, progress)
        migration = _around_read_only_files(migration, progress)
        findings = [about_file(codes.RECOVERED, path.parent, "made good an interrupted run") for path in journals]
        findings += migration.findings

        def written(changes: Sequence[Change]) -> bool:
            try:
                write_together(changes)
            except SourceError as error:
                findings.append(error.finding)
                return False
            return True

        batches = [batch for batch in migration.batches if not batch.changes or written(batch.changes)]
        complete = len(batches) == len(migration.batches)
        dependency_changes = [change for change in migration.dependency_changes if complete and written([change])]
    if not complete:  # What was left unwritten still needs fairscale.
        findings = [finding for finding in findings if finding.kind not in _TRUE_ONCE_WRITTEN]
    return dataclasses.replace(migration, findings=findings, batches=batches, dependency_changes=dependency_changes)


def _around_read_only_files(migration: Migration, progress: Progress | None) -> Migration:
    """Plan again with such files only read, so that they hold back no more than the features that they share."""
    changes = [change for batch in migration.batches for change in batch.changes]
    obstacles = {change.path: finding for change in changes if change.old and (finding := why_unwritable(change))}
    if not obstacles:
        return migration
    before = migration.selection
    selection = dataclasses.replace(
        before,
        requested=[path for path in before.requested if path not in obstacles],
        named=[path for path in before.named if path not in obstacles],
        context=[*before.context, *obstacles],
        findings=[*before.findings, *obstacles.values()],
    )
    return _plan(migration.paths, selection, migration.settings, progress)


def _about_new_module(path: Path) -> Iterator[Finding]:
    yield about_file(attention.HELPER_MODULE, path, "this new module holds the helpers that the rewritten code imports")
    for place, _ in search([path.with_name(name) for name in BUILD_FILES], ["modules"], r"\bpy[-_]modules\b"):
        yield Finding(attention.MODULE_NOT_PACKAGED, place, f"add `{path.stem}` to these modules")


def _journals(selection: Selection) -> list[Path]:
    return [path for path in selection.leftovers if path.suffix == JOURNAL_SUFFIX]


def _unused_settings(selection: Selection, settings: Settings) -> list[Finding]:
    def has_table(path: Path) -> bool:
        try:
            return bool(config.table_in(path))
        except ValueError:
            return True

    inner = [
        path
        for path, requested in selection.dependency_files.items()
        if requested and path.name == "pyproject.toml" and path != settings.source and path.parent != selection.root
    ]
    return [
        about_file(codes.UNUSED_SETTINGS, path, "these settings were not used") for path in inner if has_table(path)
    ]


def _failure(error: Exception, path: Path) -> Finding:
    if isinstance(error, SourceError):
        return error.finding
    return about_file(codes.INTERNAL_ERROR, path, describe_fault(error))
