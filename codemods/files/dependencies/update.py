"""What becomes of fairscale in each dependency file. This goes by the code's state, so a rerun finishes the job."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from codemods.files.dependencies import builds
from codemods.files.dependencies.libraries import calls_install, launches_with_alias, library_uses
from codemods.files.dependencies.manifest import Manifest
from codemods.files.dependencies.mentions import find_mentions, search
from codemods.files.dependencies.requirement import Requirement, installed_from
from codemods.files.dependencies.versions import start_from, stay_below
from codemods.files.errors import SourceError, about_file
from codemods.files.selection import Selection
from codemods.files.text import mentions
from codemods.files.writing import Change
from codemods.report.catalog import files as codes
from codemods.report.findings import Finding, Location

COMPAT_TORCH, COMPAT_PYTHON = (2, 8), (3, 10)
_INSTALL_LINE = r"\b(pip3?|conda|mamba|poetry|uv)\b.*\b(install|add)\b.*(?<![\w\[.-])fairscale\b"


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
    is_aliased = launches_with_alias(selection) or (needs.compat and calls_install(selection))
    if needs.compat or is_aliased:
        minimum = max(needs.minimum_torch or COMPAT_TORCH, COMPAT_TORCH)
        needs = dataclasses.replace(needs, compat=True, minimum_torch=minimum)
    manifests, findings = _read_manifests(selection, needs, rewritten)
    listing = [manifest for manifest in manifests if manifest.named("fairscale")]
    found = find_mentions(selection, needs.minimum_torch)
    others = selection.other_files | selection.dependency_files
    requested = {*selection.requested, *(path for path, wanted in others.items() if wanted)}

    uses, submodules = found.uses, []
    if listing or found.installs:
        submodules = list(_submodule_uses(selection))
        if not (needs.fairscale or is_aliased):
            has_own_use = bool(rewritten or needs.compat or uses or submodules)
            uses = [*uses, *library_uses(selection, manifests, has_own_use=has_own_use)]
    # A use in a file that was not asked about matters only as the reason why a dependency stays.
    findings += [use for use in uses if use.location.path in requested or (listing and not needs.fairscale)]
    findings += submodules
    needs = dataclasses.replace(needs, fairscale=needs.fairscale or bool(uses or submodules))

    requirement = Requirement(given) if given else installed_from() if needs.compat and listing else None
    orphans = _orphans(selection, bool(rewritten)) if listing and not needs.fairscale else []
    changes = []
    for manifest in listing:
        new, remarks = _update(manifest, manifests, needs, requirement, orphans, manifest.path in requested)
        changes += [Change(manifest.path, manifest.source.data, new)] if new is not None else []
        findings += remarks
    if not needs.fairscale:
        message = "fairscale is installed here, and the code has stopped needing it"
        findings += [
            Finding(codes.STILL_INSTALLED, place, message) for place in found.installs if place.path in requested
        ]
        findings += [about_file(codes.STALE_DEPENDENCY, path, "this lock file lists fairscale") for path in found.locks]
        hubs = [path for path in selection.requested if path.name == "hubconf.py"]
        for place, _ in search(hubs, ["fairscale"], r"""["']fairscale["']"""):
            findings.append(Finding(codes.STILL_INSTALLED, place, "torch.hub will go on demanding fairscale"))
        for place, _ in search(selection.documents if rewritten else [], ["fairscale"], _INSTALL_LINE):
            findings.append(Finding(codes.INSTALL_LINE_IN_DOCS, place, "this tells readers to install fairscale"))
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
        findings += _old_python(listing)
    if needs.minimum_torch:
        pins = [pin for pin in found.old_torch if pin.path in requested]
        pins += _pins(manifests, ["torch", "pytorch"], needs.minimum_torch)
        message = "the rewritten code needs torch {}.{} or newer, which this pin rules out".format(*needs.minimum_torch)
        findings += [Finding(codes.OLD_TORCH, place, message) for place in pins]
    return changes, findings


def _read_manifests(
    selection: Selection, needs: Needs, rewritten: Mapping[Path, bytes]
) -> tuple[list[Manifest], list[Finding]]:
    names = ["fairscale", "FairScale", "Fairscale", "FAIRSCALE"]
    is_concerned = needs.minimum_torch or any(mentions(path, [*names, "compat"]) for path in selection.dependency_files)
    words = [*names, "compat", "torch", "numpy", "lightning", "transformers"]
    manifests, findings = [], []
    for path, requested in selection.dependency_files.items():
        if not requested and any(submodule in path.parents for submodule in selection.submodules):
            continue
        is_wanted = is_concerned and (path.name in builds.BUILD_FILES or mentions(path, words))
        try:
            if is_wanted or not os.access(path, os.R_OK):
                manifests.append(Manifest(path, rewritten.get(path)))
        except SourceError as error:
            if requested and (error.finding.kind is codes.UNREADABLE or mentions(path, names)):
                findings.append(error.finding)
    return manifests, findings


def _submodule_uses(selection: Selection) -> Iterator[Finding]:
    for submodule in selection.submodules:
        files = [path for path in selection.context if submodule in path.parents]
        if not any(submodule.glob("[!.]*")):
            message = "fairscale stays: this submodule is not checked out, and may need it"
            yield about_file(codes.KEPT_FOR_SUBMODULE, submodule, message)
        elif use := next(search(files, ["fairscale"], r"\b(from|import)\s+fairscale\b"), None):
            yield Finding(codes.KEPT_FOR_SUBMODULE, use[0], "fairscale stays: this submodule imports it")


def _orphans(selection: Selection, is_rewritten: bool) -> list[str]:
    """What fairscale installs with it, and the code goes on using."""
    python = [path for path in (*selection.requested, *selection.context) if path.name != "setup.py"]
    orphans = []
    for name in ("torch", "numpy"):
        if (name == "torch" and is_rewritten) or any(mentions(path, [name]) for path in python):
            orphans.append(name)
    return orphans


def _update(
    manifest: Manifest,
    manifests: Sequence[Manifest],
    needs: Needs,
    requirement: Requirement | None,
    orphans: Sequence[str],
    may_write: bool,
) -> tuple[bytes | None, list[Finding]]:
    """The new bytes of one file that lists fairscale, or else what a person must do there."""
    entries = manifest.named("fairscale")
    place = manifest.locate(entries[0])
    lacks_compat = needs.compat and not all(manifest.declares(requirement, entry.group) for entry in entries)
    if needs.fairscale and not lacks_compat:
        return None, []
    if not (may_write or lacks_compat):
        return None, [
            Finding(codes.STALE_DEPENDENCY, place, "nothing needs fairscale, but this file was not asked for")
        ]

    compat = requirement if lacks_compat else None
    if manifest.includes_others:
        orphans = [name for name in orphans if not any(other.supplies(name) for other in manifests)]
    packages = list(builds.builds_of(manifest, manifests))
    why = builds.obstacle(manifest, packages, compat) if may_write else "this file was not among the given paths"
    if not why and (compat or not lacks_compat):
        has_url = bool(compat and compat.url)
        settings = builds.allow_urls(manifest) if has_url and packages else []
        if (new := manifest.edited(compat, orphans, settings, keep_fairscale=needs.fairscale)) is not None:
            is_refused = has_url and any(map(builds.is_publishable, packages))
            message = "this package requires fs-compat by URL: it builds and installs, but PyPI would refuse it"
            return new, [Finding(codes.URL_IN_PACKAGE, place, message)] if is_refused else []
        why = "it cannot be edited safely in this form"
    if not lacks_compat:
        message = f"nothing needs fairscale, but {why}"
        return None, [Finding(codes.STILL_INSTALLED, manifest.locate(entry), message) for entry in entries]
    what = compat.line if compat else "fs-compat @ git+URL"
    where = "beside fairscale, which is still needed" if needs.fairscale else "in place of fairscale"
    message = f"the code imports fs_compat: add `{what}` {where}" + (f" ({why})" if why else "")
    return None, [Finding(codes.ADD_REQUIREMENT, place, message)]


def _old_python(manifests: Sequence[Manifest]) -> Iterator[Finding]:
    needed = "fs_compat needs Python {}.{} or newer".format(*COMPAT_PYTHON)
    for manifest in manifests:
        path = manifest.path
        if "[tool.poetry" in manifest.source.text or path.with_name("uv.lock").exists():
            # These tools resolve for every Python that the project allows.
            for place, match in search([path], ["python"], r"""^(?:requires-)?python\s*=\s*["'](.*)["']"""):
                if not start_from(match[1], COMPAT_PYTHON):
                    yield Finding(codes.OLD_TORCH, place, f"{needed}, so locking fails while this allows an older one")
        else:
            for place in _pins([manifest], ["python"], COMPAT_PYTHON):
                yield Finding(codes.OLD_TORCH, place, f"{needed}, which this pin rules out")


def _pins(manifests: Sequence[Manifest], names: Sequence[str], minimum: tuple[int, int]) -> Iterator[Location]:
    for manifest in manifests:
        for entry in manifest.named(*names):
            if stay_below(entry.versions, minimum):
                yield manifest.locate(entry)
