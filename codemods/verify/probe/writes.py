"""Keep the script's writes inside its copy.

Large files and folders are only linked into the copy, so a link is replaced by the real thing before a write goes
through it. Code after an abandoned training loop believes that training is complete, so it may not reach outside.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .journal import Journal
from .loops import Training
from .protocol import Job

# For each audit event: the position of a path that it changes, of that path's dir_fd, and whether it follows a link.
_CHANGES: dict[str, list[tuple[int, int | None, bool]]] = {
    "os.mkdir": [(0, 2, False)],
    "os.remove": [(0, 1, False)],
    "os.rmdir": [(0, 1, True)],
    "os.rename": [(0, 2, False), (1, 3, False)],
    "os.link": [(0, 2, True), (1, 3, False)],
    "os.symlink": [(1, 2, False)],
    "os.chmod": [(0, 2, True)],
    "os.chown": [(0, 3, True)],
    "os.utime": [(0, 3, True)],
    "os.truncate": [(0, None, True)],
    "shutil.rmtree": [(0, 1, True)],
    "sqlite3.connect": [(0, None, True)],
}
_REACHES_OUT = {
    **dict.fromkeys(["socket.connect", "socket.getaddrinfo", "http.client.send"], "use the network"),
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"], "start a program"),
}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Guard:
    def __init__(self, job: Job, journal: Journal, training: Training) -> None:
        self._folder, self._tree, self._project = Path(job["folder"]), Path(job["tree"]), Path(job["project"])
        self._harmless = [Path("/dev"), Path("/proc"), Path(os.path.realpath(os.path.expanduser("~/.cache")))]
        self._journal = journal
        self._training = training
        self._thread = threading.local()
        sys.addaudithook(self._audit)

    def may_write(self, path: Any, *, follow: bool = True, keep: bool = False) -> bool:
        """Make `path` safe to write. False if it lies outside the copy, and the training loop has been left."""
        given = Path(os.getcwd(), os.fsdecode(path))
        with self._unaudited():
            if not _real(given, follow).is_relative_to(self._folder):
                self._own_links(given, follow, keep)
        real = _real(given, follow)
        if real.is_relative_to(self._folder):
            return True
        if real.is_relative_to(self._project):
            reason = "fs-migrate verify never writes into the project itself; give the script a relative path"
            raise PermissionError(errno.EACCES, reason, str(real))
        if any(map(real.is_relative_to, self._harmless)):
            return True
        if not self._training.left_early:
            self._journal.write_once("wrote_outside", path=str(real))
        return not self._training.left_early

    def before_write(self, path: Any, *, follow: bool = True, keep: bool = False) -> None:
        if isinstance(path, str | bytes | os.PathLike) and not self.may_write(path, follow=follow, keep=keep):
            self._journal.halt("cut", reason=f"change {os.fsdecode(path)}")

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITE_FLAGS and not getattr(self._thread, "busy", False):
                self.before_write(args[0], keep=not args[2] & os.O_TRUNC)
        elif event in _CHANGES and not getattr(self._thread, "busy", False):
            for path, dir_fd, follow in _CHANGES[event]:
                relative_to_cwd = dir_fd is None or dir_fd >= len(args) or args[dir_fd] in (None, -1)
                if relative_to_cwd and not (event == "os.mkdir" and os.path.lexists(args[path])):
                    self.before_write(args[path], follow=follow, keep=True)
        elif event in _REACHES_OUT and self._training.left_early and not _is_unix_socket(event, args):
            self._journal.halt("cut", reason=_REACHES_OUT[event])

    @contextlib.contextmanager
    def _unaudited(self) -> Iterator[None]:
        self._thread.busy = True
        try:
            yield
        finally:
            self._thread.busy = False

    def _own_links(self, path: Path, follow: bool, keep: bool) -> None:
        with open(self._folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Ranks share the copy.
            for part in [*reversed(path.parents), path] if follow else reversed(path.parents):
                link = _real(part, follow=False)
                while link.is_symlink() and link.is_relative_to(self._tree) and link.exists():
                    target = _real(link.parent / link.readlink(), follow=False)
                    if target.is_relative_to(self._folder):
                        link = target
                    elif not any(map(target.resolve().is_relative_to, self._harmless[:2])):
                        _replace_link(link, keep)
                    else:
                        break


def _real(path: Path, follow: bool) -> Path:
    if follow or path.name == "..":
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def _replace_link(link: Path, keep: bool) -> None:
    target, staged = link.resolve(), link.with_name(f".fs-migrate-{os.getpid()}")
    if target.is_dir():
        staged.mkdir()
        for entry in target.iterdir():
            (staged / entry.name).symlink_to(entry)
        link.unlink()
    elif keep:
        shutil.copy(target, staged)
    else:
        staged.touch()
    staged.replace(link)


def _is_unix_socket(event: str, args: tuple[Any, ...]) -> bool:
    """Data loaders pass tensors through these."""
    return event == "socket.connect" and isinstance(args[1], str | bytes)
