"""What becomes of fairscale in each dependency file. This goes by the code's state, so a rerun finishes the job."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from codemods.files.dependencies.manifest import Manifest
from codemods.files.dependencies.mentions import find_mentions, library_options
from codemods.files.dependencies.requirement import Requirement, installed_from
from codemods.files.dependencies.versions import stay_below
from codemods.files.errors import SourceError, about_file
from codemods.files.selection import Selection
from codemods.files.text import mentions
from codemods.files.writing import Change
from codemods.report.catalog import files as codes
from codemods.report.findings import Finding, Location


@dataclasses.dataclass(frozen=True)
class Needs:
    """What the project's Python code needs once it is rewritten."""

    fairscale: bool
    compat: bool
    minimum_torch: tuple[int, int] | None = None
    guarded_imports: Sequence[Location] = ()


def update_dependencies(
    selection: Selection, needs: Needs, given: str | None, rewritten: Mapping[Path, bytes]
) -> tuple[list[Change], list[Finding]]:
    """`given` is how to name fs-compat. `rewritten` holds the new code, among which may be a setup.py."""
    manifests, findings = _read_manifests(selection, needs, rewritten)
    listing = [manifest for manifest in manifests if manifest.named("fairscale")]
    found = find_mentions(selection, needs.minimum_torch)
    others = selection.other_files | selection.dependency_files
    requested = {*selection.requested, *(path for path, wanted in others.items() if wanted)}

    uses = found.uses
    if not needs.fairscale and (listing or found.installs):
        uses = [*uses, *library_options(selection)]
    # A use in a file that was not asked about matters only as the reason why a dependency stays.
    findings += [use for use in uses if use.location.path in requested or (listing and not needs.fairscale)]
    needs = dataclasses.replace(needs, fairscale=needs.fairscale or bool(uses))

    requirement = Requirement(given) if given else installed_from() if needs.compat and listing else None
    changes = []
    for manifest in listing:
        result = _update(manifest, needs, requirement, may_write=selection.dependency_files[manifest.path])
        if isinstance(result, Change):
            changes.append(result)
        else:
            findings += result
    if not needs.fairscale:
        message = "fairscale is installed here, and the code has stopped needing it"
        findings += [
            Finding(codes.STILL_INSTALLED, place, message) for place in found.installs if place.path in requested
        ]
        findings += [about_file(codes.STALE_DEPENDENCY, path, "this lock file lists fairscale") for path in found.locks]
    if rewritten and not needs.compat:
        unused = [manifest.locate(entry) for manifest in manifests for entry in manifest.named("fs-compat")]
        findings += [Finding(codes.STALE_DEPENDENCY, place, "no code imports fs_compat now") for place in unused]
    if needs.compat:
        is_asked_for = any(finding.kind is codes.ADD_REQUIREMENT for finding in findings)
        is_declared = bool(changes) or any(manifest.declares(requirement) for manifest in manifests)
        if rewritten and not (is_asked_for or is_declared):
            message = "the code imports fs_compat, and no dependency file lists it"
            findings.append(about_file(codes.INSTALL_COMPAT, selection.root, message))
        if is_asked_for or not is_declared:
            message = "if fs_compat is not installed, this `try` hides that and the feature turns off"
            findings += [Finding(codes.HIDDEN_IMPORT, place, message) for place in needs.guarded_imports]
    if needs.minimum_torch:
        pins = [*_old_torch(manifests, needs.minimum_torch), *(pin for pin in found.old_torch if pin.path in requested)]
        message = "the rewritten code needs torch {}.{} or newer, which this pin rules out".format(*needs.minimum_torch)
        findings += [Finding(codes.OLD_TORCH, place, message) for place in pins]
    return changes, findings


def _read_manifests(
    selection: Selection, needs: Needs, rewritten: Mapping[Path, bytes]
) -> tuple[list[Manifest], list[Finding]]:
    names = ["fairscale", "FairScale", "Fairscale", "FAIRSCALE"]
    words = [*names, "compat", *(["torch"] if needs.minimum_torch else [])]
    manifests, findings = [], []
    for path, requested in selection.dependency_files.items():
        try:
            if mentions(path, words) or not os.access(path, os.R_OK):
                manifests.append(Manifest(path, rewritten.get(path)))
        except SourceError as error:
            if requested and (error.finding.kind is codes.UNREADABLE or mentions(path, names)):
                findings.append(error.finding)
    return manifests, findings


def _update(
    manifest: Manifest, needs: Needs, requirement: Requirement | None, *, may_write: bool
) -> Change | list[Finding]:
    """The change to one file that lists fairscale, or else what a person must do there."""
    place = manifest.locate(manifest.named("fairscale")[0])
    if needs.compat and not manifest.declares(requirement):
        new = manifest.with_compat(requirement, keep_fairscale=needs.fairscale) if requirement and may_write else None
        what = requirement.line if requirement else "fs-compat @ git+URL"
        where = "beside fairscale, which is still needed" if needs.fairscale else "in place of fairscale"
        why = "it does not fit here as it is" if may_write else "this file was not among the given paths"
        message = f"the code imports fs_compat: add `{what}` {where}" + (f" ({why})" if requirement else "")
        problems = [Finding(codes.ADD_REQUIREMENT, place, message)]
    elif needs.fairscale:
        return []
    elif may_write:
        new = manifest.without_fairscale()
        message = "nothing needs fairscale, but this form is not one that can be edited safely"
        problems = [
            Finding(codes.STILL_INSTALLED, manifest.locate(entry), message) for entry in manifest.named("fairscale")
        ]
    else:
        return [Finding(codes.STALE_DEPENDENCY, place, "nothing needs fairscale, but this file was not asked for")]
    return problems if new is None else Change(manifest.path, manifest.source.data, new)


def _old_torch(manifests: Sequence[Manifest], minimum: tuple[int, int]) -> Iterator[Location]:
    for manifest in manifests:
        for entry in manifest.named("torch", "pytorch"):
            if stay_below(entry.versions, minimum):
                yield manifest.locate(entry)
