"""Which files a run may rewrite, and which others it must read."""

import dataclasses
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from codemods.files import roles
from codemods.files.errors import about_file, cannot_read
from codemods.files.patterns import Patterns, leaves_out
from codemods.files.roles import Role
from codemods.files.walk import Found, Walk
from codemods.report.catalog import files as codes
from codemods.report.findings import Finding


@dataclasses.dataclass(frozen=True)
class Selection:
    """Every path is absolute. A file that several links lead to is listed once, under its real path."""

    root: Path
    requested: list[Path]  # Python files, stubs, scripts and notebooks that may be rewritten.
    named: list[Path]  # Those of them that were given one by one.
    context: list[Path]  # The project's other Python files, read so that no feature is half migrated.
    findings: list[Finding]
    links: dict[Path, Path]  # Link -> the listed file, or walked folder, that it gives a second module name.
    dependency_files: dict[Path, bool]  # Whether each may be rewritten.
    other_files: dict[Path, bool]  # Scripts and configuration, and whether each was requested.
    documents: list[Path]  # Those that were requested.
    leftovers: list[Path]  # The journals and staged files of interrupted runs.
    submodules: list[Path]  # Those that were not named. Their files are only read.


def select(paths: Sequence[Path], exclude: Sequence[str]) -> Selection:
    """`exclude` holds .gitignore patterns, relative to each project and to the working folder."""
    found = Found()
    given = _existing(paths, found)
    homes = {folder: project_of(folder) for folder in {path if given[path] else path.parent for path in given}}
    projects = sorted(set(homes.values()))
    tops = [project for project in projects if not any(other in project.parents for other in projects)]
    excludes = _exclude_patterns(exclude, [*projects, Path.cwd()])
    kept = {
        path: is_folder
        for path, is_folder in given.items()
        if not _refuse(path, homes[path if is_folder else path.parent], excludes, found)
    }
    for top in tops:
        Walk(top, kept, excludes, found).run()
    named = [path for path, is_folder in kept.items() if not is_folder and _add_named(path, found)]
    links = _resolve_links(found, tops)

    files = {Path(path): (role, path in found.requested) for path, role in sorted(found.roles.items())}
    python = {path: wanted for path, (role, wanted) in files.items() if role is Role.PYTHON}
    return Selection(
        root=Path(os.path.commonpath(tops)) if tops else Path.cwd(),
        requested=[path for path, wanted in python.items() if wanted],
        named=[path for path in named if path in python],
        context=[path for path, wanted in python.items() if not wanted],
        findings=[
            finding
            for finding in dict.fromkeys(found.findings)
            if not (finding.kind is codes.SKIPPED and str(finding.location.path) in found.requested)
        ],
        links=links,
        dependency_files={
            path: wanted
            for path, (role, wanted) in files.items()
            if role is Role.DEPENDENCIES or path.name == "setup.py"
        },
        other_files={path: wanted for path, (role, wanted) in files.items() if role is Role.OTHER},
        documents=[path for path, (role, wanted) in files.items() if role is Role.DOCUMENT and wanted],
        leftovers=sorted(map(Path, found.leftovers)),
        submodules=sorted(map(Path, found.submodules)),
    )


def project_of(path: Path) -> Path:
    """The nearest folder with a project's marker, else the top package's parent, else the path's own folder."""
    folder = path if os.path.isdir(path) else path.parent
    for candidate in (folder, *folder.parents):
        markers = {marker for marker in roles.PROJECT_MARKERS if os.path.lexists(candidate / marker)}
        # Inside a package, setup.py is a module like any other.
        if markers - {"setup.py"} or (markers and not _is_package(candidate.parent, candidate)):
            return candidate
    while _is_package(folder) and folder != folder.parent:
        folder = folder.parent
    return folder


def _is_package(*folders: Path) -> bool:
    return any(os.path.isfile(folder / "__init__.py") for folder in folders)


def _existing(paths: Sequence[Path], found: Found) -> dict[Path, bool]:
    """The real path of each one that exists, and whether it is a folder."""
    given = {}
    for path in paths:
        try:
            mode = os.stat(path).st_mode
        except OSError as error:
            found.findings.append(cannot_read(path.absolute(), error))
            continue
        if stat.S_ISDIR(mode) or stat.S_ISREG(mode):
            given[path.resolve()] = stat.S_ISDIR(mode)
        else:
            found.findings.append(about_file(codes.UNREADABLE, path.absolute(), "is not a regular file"))
    return given


def _exclude_patterns(exclude: Sequence[str], bases: Sequence[Path]) -> list[Patterns]:
    def relative(pattern: str, base: Path) -> str:
        inside = os.path.join(base, "")
        if pattern.startswith(inside):
            return "/" + pattern[len(inside) :]
        return pattern[1:] if pattern.startswith("./") else pattern

    return [Patterns(str(base), [relative(pattern, base) for pattern in exclude]) for base in bases if exclude]


def _refuse(path: Path, project: Path, excludes: Sequence[Patterns], found: Found) -> bool:
    """pre-commit names every file, so naming one overrides neither a pattern nor a vendored library."""
    for step in (path, *path.parents):
        if not step.is_relative_to(project):
            break
        is_folder = step != path or path.is_dir()
        # A project's own patterns are not about the project's own name.
        if (step != project or not (project / "pyproject.toml").exists()) and leaves_out(
            excludes, str(step), is_folder
        ):
            found.skip(str(step), "excluded")
            return True
        if is_folder and step != project and (what := roles.vendored_library(str(step))):
            found.skip(str(step), what)
            return True
    return False


def _add_named(path: Path, found: Found) -> bool:
    role = roles.role_of(str(path), path.name, named=True)
    if role is None or role is Role.DOCUMENT:
        found.skip(str(path), "neither Python nor a dependency file")
        return False
    found.roles[str(path)] = role
    found.requested.add(str(path))
    return True


def _resolve_links(found: Found, tops: Sequence[Path]) -> dict[Path, Path]:
    """A link is never written through: its target is rewritten if it was itself requested, and else only read."""
    links = {}
    for link, requested in found.links.items():
        target = Path(link).resolve()
        if target.is_dir():
            inside = any(target.is_relative_to(top) for top in tops)
            if target in Path(link).parents:
                what = "a symbolic link in a loop: it leads to a folder above itself"
            elif inside:
                links[Path(link)] = target
                continue
            else:
                what = "a symbolic link to a folder outside the project"
        elif not target.is_file() or not (role := roles.role_of(link, os.path.basename(link))):
            continue
        elif found.roles.get(str(target)) is role:
            links[Path(link)] = target
            continue
        else:
            found.roles[link] = role
            what = "a symbolic link to a file that was not chosen"
        if requested:
            found.skip(link, what)
    return links
