"""What git knows about a folder: its submodules, the ignore files above it, and ignored files that it tracks."""

import os
import re
from pathlib import Path

from codemods.files.patterns import Patterns

_SUBMODULE_PATH = re.compile(rb"""(?im)^[ \t]*path[ \t]*=[ \t]*(?:"([^"]+)"|([^#;\r\n]+))""")


def repository_of(folder: Path) -> Path | None:
    return next((parent for parent in (folder, *folder.parents) if os.path.lexists(parent / ".git")), None)


def submodules_of(repository: Path) -> set[str]:
    """The folders that .gitmodules lists, checked out or not. A source archive has that file too, and no git."""
    try:
        listed = _SUBMODULE_PATH.findall((repository / ".gitmodules").read_bytes())
    except OSError:
        return set()
    return {str(repository / os.fsdecode(quoted or plain.strip())) for quoted, plain in listed}


def inherited_ignores(folder: Path) -> list[Patterns]:
    """The patterns that reach `folder` from its repository, outermost first; its own .gitignore is not among them."""
    repository = repository_of(folder)
    if repository is None:
        return []
    above = [parent for parent in reversed(folder.parents) if parent.is_relative_to(repository)]
    files = [(repository, repository / ".git/info/exclude"), *((parent, parent / ".gitignore") for parent in above)]
    return [Patterns.from_file(str(base), str(path)) for base, path in files]


def tracked_although_ignored(folder: Path) -> set[str]:
    """Such files, and the folders that lead to them. git does not ignore them, whatever the patterns say."""
    if repository_of(folder) is None:
        return set()
    import subprocess  # Slow to import, and most runs never get here.

    # A repository's own configuration may name a file monitor, which git would run.
    command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]
    try:
        listed = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL).stdout
    except OSError:
        return set()
    files = [Path(os.fsdecode(name)) for name in listed.split(b"\0") if name]
    return {str(folder / path) for file in files for path in (file, *file.parents)}
