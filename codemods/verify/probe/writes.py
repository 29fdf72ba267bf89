"""Keep the writes that Python can see inside the script's copy, and say which were refused.

Where the kernel isolates the script, large files and folders are only linked into the copy, so a link is replaced by
the real thing before a write goes through it. Code after an abandoned training loop believes that training is
complete, so it may not reach outside.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import posix  # The functions of `os`, which `detours` leaves alone here.
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .isolation import SHARED_MEMORY
from .journal import Journal
from .loops import Training
from .paths import is_within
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
    "os.setxattr": [(0, None, True)],
    "os.removexattr": [(0, None, True)],
    "os.truncate": [(0, None, True)],
    "shutil.rmtree": [(0, 1, True)],
    "sqlite3.connect": [(0, None, True)],
}
_REACHES_OUT = {
    **dict.fromkeys(["socket.connect", "socket.getaddrinfo", "http.client.send"], "use the network"),
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"], "start a program"),
}
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Guard:
    def __init__(self, job: Job, journal: Journal, training: Training) -> None:
        self._folder = Path(job["folder"])
        self._writable = job["writable"]
        self._twins = job["twins"]
        self._diverged = self._folder / "diverged"  # Exists once a twin may differ from its real file.
        self._journal = journal
        self._training = training
        self._thread = threading.local()
        sys.addaudithook(self._audit)

    def path_to_write(self, path: Any, *, follow: bool = True) -> Any:
        """The private twin of a path outside the copy. Anything else comes back as it is."""
        if not self._is_turned(path):
            return path
        with self._alone():
            real = _real(_absolute(path), follow)
            if self._is_allowed(real):
                return path
            self._diverged.touch()
            if not real.is_dir():
                self._journal.write_once("turned", path=str(real))
            return _spelled_like(path, self._twin(str(real)))

    def path_to_read(self, path: Any) -> Any:
        """The twin, if the script has changed it."""
        if not self._is_turned(path) or not posix.access(self._diverged, os.F_OK) or self._is_unchanged(path):
            return path
        with self._alone():
            real = _real(_absolute(path), follow=True)
            if self._is_allowed(real):
                return path
            twin = self._twin(str(real))
            return path if _real(Path(twin), follow=True) == real else _spelled_like(path, twin)

    def may_write(self, path: Any, *, follow: bool = True, keep: bool = False) -> bool:
        """Make `path` safe to write, or raise. False in place of the error once the training loop has been left."""
        given = _absolute(path)
        with self._alone():
            if not self._is_allowed(_real(given, follow)):
                self._own_links(given, follow, keep)
            real = _real(given, follow)
            if is_within(real, *self._writable) and not is_within(real, self._folder):
                self._journal.write_once("wrote_outside", path=str(real))
        if self._is_allowed(real):
            return True
        if self._training.left_early:
            return False
        self._journal.write_once("refused", path=str(real))
        raise PermissionError(errno.EACCES, "fs-migrate verify lets the script write only to its copy", str(real))

    def before_write(self, path: Any, *, follow: bool = True, keep: bool = False) -> None:
        if isinstance(path, (str, bytes, os.PathLike)) and not self.may_write(path, follow=follow, keep=keep):
            self._journal.halt("cut", reason=f"change {os.fsdecode(path)}")

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & WRITE_FLAGS and not self._is_busy():
                self.before_write(args[0], keep=not args[2] & os.O_TRUNC)
        elif event in _CHANGES and not self._is_busy():
            for path, dir_fd, follow in _CHANGES[event]:
                relative_to_cwd = dir_fd is None or dir_fd >= len(args) or args[dir_fd] in (None, -1)
                if relative_to_cwd and not (event == "os.mkdir" and os.path.lexists(args[path])):
                    self.before_write(args[path], follow=follow, keep=True)
        elif event in _REACHES_OUT and self._training.left_early and not _is_unix_socket(event, args):
            self._journal.halt("cut", reason=_REACHES_OUT[event])

    def _is_allowed(self, real: Path) -> bool:
        if is_within(real, self._folder, *self._writable):
            return True
        return is_within(real, "/dev", "/proc") and not is_within(real, SHARED_MEMORY)

    def _is_turned(self, path: Any) -> bool:
        if not self._twins or self._is_busy() or not isinstance(path, (str, bytes, os.PathLike)):
            return False
        return not os.path.abspath(os.fsdecode(path)).startswith(f"{self._folder}{os.sep}")

    def _twin(self, real: str) -> str:
        nearest = real
        while nearest not in self._twins:
            nearest = os.path.dirname(nearest)
        return os.path.join(self._twins[nearest], real[len(nearest) :].lstrip(os.sep)).rstrip(os.sep)

    def _is_unchanged(self, path: Any) -> bool:
        """A short cut for scripts that look at a million files: the kernel follows links far faster than Python."""
        try:
            descriptor = posix.open(path, os.O_PATH)
            try:
                real = posix.readlink(f"/proc/self/fd/{descriptor}")
                return not os.path.isabs(real) or os.path.samestat(os.fstat(descriptor), posix.stat(self._twin(real)))
            finally:
                os.close(descriptor)
        except OSError:
            return False

    def _is_busy(self) -> bool:
        return getattr(self._thread, "busy", False)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Ranks share the copy, and none may look at it while another replaces a link. Our own calls pass unwatched."""
        self._thread.busy = True
        try:
            with open(self._folder / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    yield
                finally:
                    fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.
        finally:
            self._thread.busy = False

    def _own_links(self, path: Path, follow: bool, keep: bool) -> None:
        for part in [*reversed(path.parents), path] if follow else reversed(path.parents):
            link = _real(part, follow=False)
            while link.is_symlink() and is_within(link, self._folder) and link.exists():
                target = _real(link.parent / os.readlink(link), follow=False)
                if is_within(target, self._folder):
                    link = target
                else:
                    self._diverged.touch()
                    _replace_link(link, keep)


def _spelled_like(given: object, path: str) -> str | bytes:
    return os.fsencode(path) if isinstance(given, bytes) else path


def _absolute(path: Any) -> Path:
    """Unlike `abspath` it keeps "..", which may follow a link."""
    return Path(os.fsdecode(path)).absolute()


def _real(path: Path, follow: bool) -> Path:
    if follow or path.name == "..":
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def _replace_link(link: Path, keep: bool) -> None:
    target, staged = link.resolve(), link.with_name(f".fs-migrate-{os.getpid()}")
    if target.is_dir():
        entries = list(target.iterdir())  # It may be unreadable.
        staged.mkdir()
        for entry in entries:
            (staged / entry.name).symlink_to(entry)
        link.unlink()
    elif keep:
        shutil.copy(target, staged)
    else:
        staged.touch()
    staged.replace(link)


def _is_unix_socket(event: str, args: tuple[Any, ...]) -> bool:
    """Data loaders pass tensors through these."""
    return event == "socket.connect" and isinstance(args[1], (str, bytes))
