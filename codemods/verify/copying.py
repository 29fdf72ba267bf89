"""Copy a project's code, and link its data. The probe replaces a link before the script writes through it."""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from codemods.verify.request import VerifyError

_LARGEST_COPIED_FILE = 1 << 20
_MOST_COPIED_BYTES = 16 << 20
_MOST_BYTES_WITHOUT_LINKS = 4 << 30
_MOST_ENTRIES_IN_A_FOLDER = 1000
_MOST_ENTRIES = 20_000
_ENVIRONMENT_MARKERS = {"pyvenv.cfg", "conda-meta"}
_ALWAYS_LINKED = {".git", "node_modules"}

Contents = Mapping[str, bytes | None]


def copy_project(project: Path, tree: Path, contents: Contents, writable: Sequence[Path] = ()) -> Path:
    """Make a copy within the new folder `tree`, in which the files named in `contents` are replaced or absent."""
    copy = tree / (project.name or "project")
    copy.mkdir(parents=True)
    neighbours = _entries(project.parent)
    if len(neighbours) <= _MOST_ENTRIES_IN_A_FOLDER:  # For arguments such as ../data.
        for entry in neighbours:
            if entry.name != copy.name:
                (tree / entry.name).symlink_to(entry.path)
    _Copier(project, copy, contents, writable).copy_all()
    for name, data in contents.items():
        if data is not None:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(data)
            if (project / name).is_file():
                shutil.copymode(project / name, copy / name)
    return copy


def twins(project: Path, copy: Path, root: Path) -> dict[str, str]:
    """What stands for each real path. The new link `root` stands for all that the copy does not reach."""
    root.symlink_to("/")
    found = {"/": str(root)}
    for link in _links(copy.parent):
        target = Path(os.path.realpath(link))
        if not target.is_relative_to(project) and target.exists():
            found[str(target)] = str(link)
    return found | {str(project): str(copy)}


def copy_without_links(
    project: Path, tree: Path, contents: Contents, writable: Sequence[Path], command: Sequence[str]
) -> Path:
    """For a system with no isolation, where compiled code could write through any link that leads out."""
    copy = copy_project(project, tree, contents, writable)
    named = re.findall(r"\.\./([^/\0]+)", "\0".join(command))
    copied, size = {project: copy, tree: tree}, 0  # Links may lead in circles.
    links = _links(tree)
    for link in links:
        target = Path(os.path.realpath(link))
        if link.readlink().is_relative_to(tree) or any(map(target.is_relative_to, writable)):
            continue
        link.unlink()
        is_wanted = link.parent != tree or link.name in named or any(path.is_relative_to(target) for path in writable)
        if not is_wanted or not os.access(target, os.R_OK) or _is_environment(target):
            continue
        if target in copied:
            link.symlink_to(copied[target])
        elif target.is_dir():
            copied[target] = link
            link.mkdir()
            for entry in _entries(target):
                (link / entry.name).symlink_to(entry.path)
                links.append(link / entry.name)
        elif target.is_file():
            size += target.stat().st_size
            if size > _MOST_BYTES_WITHOUT_LINKS:
                raise VerifyError(
                    f"with no isolation the data has to be copied, and {target} takes it over "
                    f"{_MOST_BYTES_WITHOUT_LINKS >> 30} GiB. Move the data out of the project and give the script its "
                    "absolute path, or pass --writable FOLDER to link a folder that the script may then change"
                )
            shutil.copy2(target, link)
    return copy


class _Copier:
    def __init__(self, project: Path, copy: Path, contents: Contents, writable: Sequence[Path]) -> None:
        self._project, self._copy, self._writable = project, copy, writable
        self._replaced = set(map(Path, contents))
        self._needed = {folder for name in self._replaced for folder in name.parents}
        self._bytes_left, self._entries_left = _MOST_COPIED_BYTES, _MOST_ENTRIES

    def copy_all(self) -> None:
        folders = [Path()]
        for folder in folders:  # Breadth first, so that the budgets go to what lies near the top.
            for entry in _entries(self._project / folder):
                name = folder / entry.name
                self._entries_left -= 1
                if name in self._replaced or entry.name == "__pycache__":
                    continue
                if entry.is_dir() and (name in self._needed or (not entry.is_symlink() and self._is_walked(entry))):
                    (self._copy / name).mkdir()
                    folders.append(name)
                elif not self._copy_file(entry, name):
                    (self._copy / name).symlink_to(self._link_target(entry))

    def _is_walked(self, folder: os.DirEntry[str]) -> bool:
        if folder.name in _ALWAYS_LINKED or _is_environment(Path(folder)) or Path(folder) in self._writable:
            return False
        names = {entry.name for entry in _entries(Path(folder))}
        is_small = len(names) <= _MOST_ENTRIES_IN_A_FOLDER and self._entries_left > 0
        return is_small or any(name.endswith(".py") for name in names)

    def _copy_file(self, entry: os.DirEntry[str], name: Path) -> bool:
        if not entry.is_file(follow_symlinks=False):
            return False
        if name.suffix != ".py":
            if (size := entry.stat().st_size) > min(_LARGEST_COPIED_FILE, self._bytes_left):
                return False
            self._bytes_left -= size
        with contextlib.suppress(PermissionError):  # Then the script cannot read it either.
            shutil.copy2(entry, self._copy / name)
        return True

    def _link_target(self, entry: os.DirEntry[str]) -> Path:
        """The project's links to itself must lead to the copy."""
        target = Path(os.path.realpath(entry))
        if entry.is_symlink() and target.is_relative_to(self._project) and target != Path(entry):
            return self._copy / target.relative_to(self._project)
        return target


def _is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / marker) for marker in _ENVIRONMENT_MARKERS)


def _links(tree: Path) -> list[Path]:
    paths = (Path(parent, name) for parent, folders, files in os.walk(tree) for name in folders + files)
    return [path for path in paths if path.is_symlink()]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except PermissionError:
        return []
