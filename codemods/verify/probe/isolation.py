"""Have the kernel keep a process, and all that it starts, from changing files outside a few folders.

These are system calls and not a library's, since the training environment may hold nothing but torch.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from .protocol import Isolation

SHARED_MEMORY = "/dev/shm"  # Data loaders and locks make their files here, so it cannot be closed.

_MOUNT_SETATTR, _LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 442, 444, 445, 446
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_PR_SET_NO_NEW_PRIVS = 38
_RULE_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
# Bits 4 to 14 remove, make, move and truncate. A kernel before 6.2 cannot stop truncation, and rejects this set.
_EVERY_CHANGE = _WRITE_FILE | sum(1 << bit for bit in range(4, 15))


def best_available(folder: str) -> Isolation:
    """Containers and security policies forbid one kind or the other, and only trying shows which."""
    if sys.platform != "linux":
        return "none"
    kinds: list[Isolation] = ["namespace", "landlock"]
    for kind in kinds:
        if (pid := os.fork()) == 0:
            try:
                confine(kind, [folder], in_shared_memory())
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(pid, 0)[1] == 0:
            return kind
    return "none"


def in_shared_memory() -> list[str]:
    """Clusters keep data sets and checkpoints there too."""
    return [str(path) for path in Path(SHARED_MEMORY).glob("*") if not path.is_symlink()]


def confine(kind: Isolation, writable: Sequence[str], shared_before: Sequence[str]) -> None:
    """There is no way back. Call it in a fresh fork, which has one thread, and change the working folder afterwards."""
    if kind == "namespace":
        _mount_read_only(writable, shared_before)
    elif kind == "landlock":
        _restrict_with_landlock(writable)


def _mount_read_only(writable: Sequence[str], shared_before: Sequence[str]) -> None:
    _enter_mount_namespace()
    _call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)  # No other process sees what follows.
    _set_read_only("/", True)
    _bind(SHARED_MEMORY, read_only=False)
    for path in shared_before:
        with contextlib.suppress(FileNotFoundError):  # Other programs' files come and go.
            _bind(path, read_only=True)
    for folder in writable:
        _bind(folder, read_only=False)


def _enter_mount_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _CLONE_NEWNS)  # In a user namespace, root could no longer read other users' files.
    except PermissionError:
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _bind(path: str, read_only: bool) -> None:
    _call("mount", os.fsencode(path), os.fsencode(path), None, _MS_BIND | _MS_REC, None)
    _set_read_only(path, read_only)


def _set_read_only(path: str, read_only: bool) -> None:
    """Mounts below `path` are closed with it, but not opened with it: they may have been read-only all along."""
    attributes = struct.pack("4Q", read_only, not read_only, 0, 0)  # struct mount_attr: to set, to clear.
    flags = _AT_RECURSIVE if read_only else 0
    _call("syscall", _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), flags, attributes, len(attributes))


def _restrict_with_landlock(writable: Sequence[str]) -> None:
    handled = struct.pack("Q", _EVERY_CHANGE)
    ruleset = _call("syscall", _LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    allowed = {"/dev": _WRITE_FILE, **dict.fromkeys([SHARED_MEMORY, *writable], _EVERY_CHANGE)}
    for folder, rights in allowed.items():
        descriptor = os.open(folder, os.O_PATH)
        _call("syscall", _LANDLOCK_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(name: str, *arguments: int | bytes | None) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result: int = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
