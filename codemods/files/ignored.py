"""What git knows about a folder: the ignore files above it, and which ignored files it tracks all the same."""

import os
from pathlib import Path

from codemods.files.patterns import Patterns


def repository_of(folder: Path) -> Path | None:
    return next((parent for parent in (folder, *folder.parents) if os.path.lexists(parent / ".git")), None)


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
