"""One pass over a project's folders, which sorts its files into those to rewrite and those only to read."""

import dataclasses
import errno
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from codemods.files import roles
from codemods.files.errors import about_file, cannot_read
from codemods.files.ignored import inherited_ignores, repository_of, submodules_of, tracked_although_ignored
from codemods.files.patterns import Patterns, leaves_out
from codemods.files.roles import Role
from codemods.report.catalog import files as codes
from codemods.report.findings import Finding


@dataclasses.dataclass
class Found:
    roles: dict[str, Role] = dataclasses.field(default_factory=dict)
    requested: set[str] = dataclasses.field(default_factory=set)
    links: dict[str, bool] = dataclasses.field(default_factory=dict)  # Whether each lies in a requested folder.
    leftovers: set[str] = dataclasses.field(default_factory=set)
    submodules: set[str] = dataclasses.field(default_factory=set)  # Those that were not named.
    findings: list[Finding] = dataclasses.field(default_factory=list)

    def skip(self, path: str, what: str) -> None:
        self.findings.append(about_file(codes.SKIPPED, Path(path), f"skipped: {what}"))


class _Visit(NamedTuple):
    folder: str
    requested: bool
    ignores: list[Patterns]
    ignored: bool = False
    beside_project: bool = False


class Walk:
    def __init__(self, top: Path, given: Mapping[Path, bool], excludes: Sequence[Patterns], found: Found) -> None:
        """Walk `top` into `found`. `given` says whether each path is a folder, whose files are requested."""
        self._top, self._excludes, self._found = top, excludes, found
        self._given = {str(path) for path, is_folder in given.items() if is_folder}
        self._always_read = {str(top), *(str(path if is_folder else path.parent) for path, is_folder in given.items())}
        self._on_the_way = {str(parent) for path in given for parent in path.parents} | self._always_read
        self._is_marked = any(os.path.lexists(top / marker) for marker in roles.PROJECT_MARKERS)

    def run(self) -> None:
        top, ignores = str(self._top), inherited_ignores(self._top)
        self._add_submodules(repository_of(self._top) or self._top)
        pending = [_Visit(top, False, ignores, leaves_out(ignores, top, is_folder=True))]
        while pending:
            pending += reversed(self._visit(pending.pop()))

    def _add_submodules(self, repository: Path) -> None:
        for folder in submodules_of(repository) - self._given:
            if self._top in Path(folder).parents:
                self._found.submodules.add(folder)

    @functools.cached_property
    def _tracked(self) -> set[str]:
        return tracked_although_ignored(self._top)

    def _visit(self, visit: _Visit) -> list[_Visit]:
        folder, requested, ignores, ignored, _ = visit
        if folder in self._given:
            # Naming an ignored folder also lifts the patterns, such as `*`, that would hide all that is in it.
            requested, ignores, ignored = True, [] if ignored else ignores, False
        try:
            with os.scandir(folder) as listing:
                entries = {entry.name: entry for entry in listing}
        except OSError as error:
            if requested:
                self._found.findings.append(cannot_read(Path(folder), error))
            return []
        is_project = not roles.PROJECT_MARKERS.isdisjoint(entries)
        foreign = None if folder == str(self._top) or folder in self._given else self._foreign(visit, entries)
        if foreign is not None:
            if requested:
                self._found.skip(folder, foreign)
            requested = False
            if folder not in self._always_read:
                entries = {name: entry for name, entry in entries.items() if entry.path in self._on_the_way}
        elif requested and folder in self._found.submodules:
            self._found.skip(folder, "a git submodule")
            requested = False
        if ".gitmodules" in entries:
            self._add_submodules(Path(folder))
        if ".git" in entries:  # An outer repository's patterns end here.
            ignores = inherited_ignores(Path(folder))
        if ".gitignore" in entries and entries[".gitignore"].is_file(follow_symlinks=False):
            ignores = [*ignores, Patterns.from_file(folder, entries[".gitignore"].path)]
        here = _Visit(folder, requested, ignores, ignored, is_project or folder in self._given)
        inner = []
        for name, entry in sorted(entries.items()):
            if roles.LEFTOVER.fullmatch(name):
                self._found.leftovers.add(entry.path)
            elif entry.is_symlink():
                self._link(entry, here)
            elif entry.is_dir():
                inner += self._folder(entry, here)
            elif entry.is_file() and (role := roles.role_of(entry.path, name)):
                self._file(entry.path, role, here)
        return inner

    def _foreign(self, visit: _Visit, entries: dict[str, os.DirEntry[str]]) -> str | None:
        if what := roles.foreign_folder(visit.folder, entries, beside_project=visit.beside_project):
            return what
        if visit.folder in self._on_the_way:
            return None
        # An ignored package may be imported, so it is read. Other ignored folders hold data, logs and snapshots.
        if visit.ignored and "__init__.py" not in entries and visit.folder not in self._tracked:
            return "ignored by git"
        # Around a loose script may lie a whole home folder.
        hidden = os.path.basename(visit.folder).startswith(".")
        if not (self._is_marked or visit.requested) and (hidden or not roles.PROJECT_MARKERS.isdisjoint(entries)):
            return "another project"
        return None

    def _folder(self, entry: os.DirEntry[str], parent: _Visit) -> list[_Visit]:
        if roles.is_tool_folder(entry.name) and entry.path not in self._on_the_way:
            return []
        requested = parent.requested
        if requested and leaves_out(self._excludes, entry.path, is_folder=True):
            self._found.skip(entry.path, "excluded")
            requested = False
        ignored = parent.ignored or leaves_out(parent.ignores, entry.path, is_folder=True)
        is_package = ignored and os.path.exists(os.path.join(entry.path, "__init__.py"))
        if requested and is_package and entry.path not in self._tracked and entry.path not in self._given:
            self._found.skip(entry.path, "ignored by git")
            requested = False
        return [_Visit(entry.path, requested, parent.ignores, ignored, parent.beside_project)]

    def _file(self, path: str, role: Role, parent: _Visit) -> None:
        self._found.roles[path] = role
        if not parent.requested:
            return
        if reason := self._why_left_out(path, parent):
            if role is not Role.OTHER:
                self._found.skip(path, reason)
        else:
            self._found.requested.add(path)

    def _why_left_out(self, path: str, parent: _Visit) -> str | None:
        if leaves_out(self._excludes, path, is_folder=False):
            return "excluded"
        if (parent.ignored or leaves_out(parent.ignores, path, is_folder=False)) and path not in self._tracked:
            return "ignored by git"
        return None

    def _link(self, entry: os.DirEntry[str], parent: _Visit) -> None:
        requested = parent.requested and not self._why_left_out(entry.path, parent)
        try:
            entry.stat()
        except OSError as error:
            if not requested:
                return
            is_loop = error.errno == errno.ELOOP
            if is_loop and roles.role_of(entry.path, entry.name) is Role.PYTHON:
                self._found.findings.append(cannot_read(Path(entry.path), error))
            elif is_loop or entry.name.endswith(".py"):
                self._found.skip(entry.path, "a symbolic link " + ("in a loop" if is_loop else "that leads nowhere"))
        else:
            self._found.links[entry.path] = requested
