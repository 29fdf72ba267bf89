"""Entries that end up in a package's metadata, where they must suit its build and PyPI."""

import re
from collections.abc import Iterator, Sequence

from codemods.files.dependencies.manifest import Manifest
from codemods.files.dependencies.requirement import Requirement
from codemods.files.text import Edit, mentions

BUILD_FILES = ("setup.py", "setup.cfg", "pyproject.toml")
_HATCH_SETTING = "allow-direct-references = true"
_HATCH_ALLOWS = re.compile(r"(?m)^[^#\n]*allow-direct-references\s*=\s*true")
# A setup.py that cuts a requirements file at every space, or drops the lines that hold a URL.
_MISREADS_URLS = [".split()", '"@"', "'@'", '"git+', "'git+", '"://"', "'://'"]


def builds_of(manifest: Manifest, manifests: Sequence[Manifest]) -> Iterator[Manifest]:
    """The build files that put this file's entry for fairscale in a package: itself, or those that read it."""
    if manifest.path.name in BUILD_FILES:
        groups = [entry.group for entry in manifest.named("fairscale")]
        if manifest.path.suffix != ".toml" or any(not group or group.startswith("project.") for group in groups):
            yield manifest
        return
    for build in manifests:
        if build.path.name in BUILD_FILES and build.path.parent in manifest.path.parents:
            relative = manifest.path.relative_to(build.path.parent)
            words = [relative.as_posix()]
            if build.path.name == "setup.py" and len(relative.parts) > 1:  # It may put the path together.
                words += [relative.parts[0] + end for end in "/'\""]
            if mentions(build.path, words):
                yield build


def obstacle(manifest: Manifest, builds: Sequence[Manifest], compat: Requirement | None) -> str | None:
    """Why fairscale's entry cannot be edited, and `compat` added if there is one, without harm to these builds."""
    for build in builds:
        name, is_reader = build.path.name, build is not manifest
        if is_reader and any(entry.removal is None for entry in build.named("fairscale")):
            return f"{name} reads this file, and names fairscale itself"
        if is_reader and compat and not compat.standard:
            return f"{name} reads this file, and a package cannot require a path"
        if not (compat and compat.url):
            continue
        if is_reader and name == "setup.py" and mentions(build.path, _MISREADS_URLS):
            return "setup.py reads this file in a way that may not suit a URL"
        # A metadata table in hatch.toml replaces that of pyproject.toml.
        if _refuses_urls(build) and (is_reader or mentions(build.path.with_name("hatch.toml"), ["[metadata"])):
            return f"hatchling first needs `{_HATCH_SETTING}` in its metadata table"
    return None


def allow_urls(manifest: Manifest) -> list[Edit]:
    """The setting that hatchling needs before it builds a package that requires a URL."""
    if not _refuses_urls(manifest):
        return []
    text = manifest.source.text
    if header := re.search(r"(?m)^[ \t]*\[tool\.hatch\.metadata\].*", text):
        return [Edit(header.end(), header.end(), f"\n{_HATCH_SETTING}")]
    end = len(text.rstrip("\n"))
    return [Edit(end, end, f"\n\n[tool.hatch.metadata]\n{_HATCH_SETTING}")]


def is_publishable(build: Manifest) -> bool:
    return not mentions(build.path, ["Private ::", "package-mode = false", "\npackage = false"])


def _refuses_urls(build: Manifest) -> bool:
    if "hatchling.build" not in build.source.text or _HATCH_ALLOWS.search(build.source.text):
        return False
    return not mentions(build.path.with_name("hatch.toml"), [_HATCH_SETTING])
