"""Replacing several files so that each is wholly old or wholly new, and so that a later run can even out the group.

Every file is staged beside its target. A journal with both contents of each is then written, the staged files are
renamed, and the journal is removed. Whoever finds a journal brings its group to one side.
"""

import base64
import contextlib
import dataclasses
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from codemods.files.errors import SourceError, about_file
from codemods.files.roles import JOURNAL_PREFIX, JOURNAL_SUFFIX
from codemods.report.catalog import files as codes
from codemods.report.findings import Finding


@dataclasses.dataclass(frozen=True)
class Change:
    path: Path
    old: bytes | None = dataclasses.field(repr=False)  # None for a file that is new.
    new: bytes = dataclasses.field(repr=False)


@contextlib.contextmanager
def locked(root: Path) -> Iterator[None]:
    """Keep two runs on one project from taking each other's staged files for leftovers."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                descriptor = os.open(root, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def why_unwritable(change: Change) -> Finding | None:
    path = change.path
    try:
        # A rename would get past the mode, and the superuser past os.access.
        if change.old is not None and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
            return about_file(codes.WRITE_FAILED, path, "cannot be written: it is read-only")
    except OSError as error:
        return _cannot_write(path, error)
    if not os.access(path.parent, os.W_OK):
        return about_file(codes.WRITE_FAILED, path, "cannot be written: its folder is read-only")
    return None


def write_together(changes: Sequence[Change]) -> None:
    """Write all of `changes` or none. Raises SourceError."""
    journal = changes[0].path.with_name(f"{JOURNAL_PREFIX}{os.urandom(6).hex()}{JOURNAL_SUFFIX}")
    at = changes[0]
    try:
        for index, at in enumerate(changes):
            _check_unchanged(at)
            _stage(_staged(journal, index, at), at.new, like=at.path)
        if len(changes) > 1:
            _write_journal(journal, changes)
        for index, at in enumerate(changes):
            _check_unchanged(at)
            os.replace(_staged(journal, index, at), at.path)
    except BaseException as error:
        with contextlib.suppress(OSError, SourceError):  # The journal then stays, for the next run.
            if journal.exists():
                _settle(journal, changes, forward=False)
            _clear(journal, changes)
        if isinstance(error, OSError):
            raise SourceError(_cannot_write(at.path, error)) from None
        raise
    with contextlib.suppress(OSError):
        _clear(journal, changes)


def recover(leftovers: Sequence[Path], root: Path) -> list[Finding]:
    """Finish the journals among `leftovers`, or undo them where a file has been edited since; then tidy up."""
    findings = []
    for journal in leftovers:
        if journal.suffix == JOURNAL_SUFFIX and journal.exists():
            try:
                changes = _read_journal(journal, root)
                _settle(journal, changes, forward=True)
                _clear(journal, changes)
            except SourceError as error:
                findings.append(error.finding)
            except OSError as error:
                findings.append(_cannot_write(Path(error.filename or journal), error))
    if not findings:
        for path in leftovers:
            with contextlib.suppress(OSError):
                path.unlink()
    return findings


def _settle(journal: Path, changes: Sequence[Change], *, forward: bool) -> None:
    """Make every file new if `forward`, else old. An edited file decides the side instead, since it cannot move."""
    contents = [_contents(change.path) for change in changes]
    edited: dict[bool, Path] = {}  # By whether it had been renamed before the edit.
    for index, (change, content) in enumerate(zip(changes, contents, strict=True)):
        if content is not None and content not in (change.old, change.new):
            edited[not _staged(journal, index, change).exists()] = change.path
    if len(edited) == 2:
        message = f"{edited[True].name} was migrated and {edited[False].name} was not, and both have been edited since"
        raise SourceError(about_file(codes.INTERRUPTED, journal, message))
    has_begun = any(content == change.new for change, content in zip(changes, contents, strict=True))
    forward = True in edited or (forward and has_begun and not edited)
    for index, (change, content) in enumerate(zip(changes, contents, strict=True)):
        unwanted, wanted = (change.old, change.new) if forward else (change.new, change.old)
        if content != unwanted:
            continue
        # A staged file marks its target as old, so going back leaves one and going forward uses it up.
        staged = _staged(journal, index, change)
        if wanted is None:
            change.path.unlink()
        else:
            spare = staged if forward else staged.with_suffix(".old")
            _stage(spare, wanted, like=change.path)
            os.replace(spare, change.path)
        if not forward:
            staged.touch()


def _staged(journal: Path, index: int, change: Change) -> Path:
    return change.path.with_name(f"{journal.stem}-{index}.new")


def _clear(journal: Path, changes: Sequence[Change]) -> None:
    journal.unlink(missing_ok=True)
    journal.with_suffix(".new").unlink(missing_ok=True)
    for index, change in enumerate(changes):
        _staged(journal, index, change).unlink(missing_ok=True)


def _contents(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _check_unchanged(change: Change) -> None:
    path = change.path
    if path.is_symlink() or _contents(path) != change.old:
        raise SourceError(about_file(codes.EDITED_MEANWHILE, path, "changed during the run, so it was not rewritten"))
    if obstacle := why_unwritable(change):
        raise SourceError(obstacle)


def _write_new(path: Path, data: bytes, mode: int = 0o600) -> None:
    path.unlink(missing_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _stage(staged: Path, data: bytes, *, like: Path) -> None:
    if not like.exists():
        _write_new(staged, data, 0o666)
        return
    _write_new(staged, data)
    status = like.stat()
    if sys.platform != "win32":
        for owner in (-1, status.st_uid):  # Anyone may keep the group; only the superuser the owner.
            with contextlib.suppress(OSError):
                os.chown(staged, owner, status.st_gid)
    shutil.copystat(like, staged)
    # Python trusts cached bytecode if size and second agree, and "fs_compat" is as long as "fairscale".
    now = time.time()
    os.utime(staged, (now, now + 1 if int(now) == int(status.st_mtime) else now))


def _write_journal(journal: Path, changes: Sequence[Change]) -> None:
    entries = [
        {
            "path": os.path.relpath(change.path, journal.parent),  # So that a copy of the project recovers itself.
            "old": None if change.old is None else base64.b64encode(change.old).decode(),
            "new": base64.b64encode(change.new).decode(),
        }
        for change in changes
    ]
    version = 2 if any(change.old is None for change in changes) else 1  # Format 2 has files that are new.
    _write_new(journal.with_suffix(".new"), json.dumps({"format": version, "files": entries}).encode())
    os.replace(journal.with_suffix(".new"), journal)


def _read_journal(journal: Path, root: Path) -> list[Change]:
    try:
        document = json.loads(journal.read_bytes())
        changes = []
        for entry in document["files"]:
            old = None if entry["old"] is None else base64.b64decode(entry["old"])
            changes.append(Change((journal.parent / entry["path"]).resolve(), old, base64.b64decode(entry["new"])))
        problem = None if document["format"] in (1, 2) else "this journal is from a newer fs-migrate"
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise SourceError(about_file(codes.INTERRUPTED, journal, "this journal is damaged")) from None
    if not all(change.path.is_relative_to(root) for change in changes):
        problem = "this journal names files outside the project"
    if problem:
        raise SourceError(about_file(codes.INTERRUPTED, journal, problem))
    return changes


def _cannot_write(path: Path, error: OSError) -> Finding:
    return about_file(codes.WRITE_FAILED, path, f"cannot be written: {error.strerror or error}")
