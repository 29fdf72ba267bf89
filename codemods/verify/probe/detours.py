"""Let a script that saves to an absolute path run on: Python's file functions are given the path's private twin.

This is a convenience. What keeps the real files safe is `isolation.py`, and a write that is missed here is refused.
"""

from __future__ import annotations

import builtins
import functools
import glob
import io
import os
import pathlib
import shutil
import tempfile
from typing import Any

from .patching import Function
from .writes import WRITE_FLAGS, Guard

_READERS = ["access", "chdir", "listdir", "listxattr", "lstat", "readlink", "scandir", "stat"]
# The positions of the paths that each function changes, and whether it follows a link there.
_WRITERS = {
    **dict.fromkeys(["chmod", "chown", "truncate", "utime"], ((0,), True)),
    **dict.fromkeys(["mkdir", "remove", "rmdir", "unlink"], ((0,), False)),
    **dict.fromkeys(["link", "rename", "replace"], ((0, 1), False)),
    "symlink": ((1,), False),
}


def install(guard: Guard) -> None:
    def read(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if args and kwargs.get("dir_fd") is None:
            args = (guard.path_to_read(args[0]), *args[1:])
        return function(*args, **kwargs)

    def write(positions: tuple[int, ...], follow: bool, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        if all(kwargs.get(name) is None for name in ("dir_fd", "src_dir_fd", "dst_dir_fd")):
            for position, path in enumerate(args):
                if position in positions:
                    arguments[position] = guard.path_to_write(path, follow=follow)
        return function(*arguments, **kwargs)

    def open_file(function: Function, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = guard.path_to_write(file) if set(mode) & set("wax+") else guard.path_to_read(file)
        return function(path, mode, *args, **kwargs)

    def open_descriptor(function: Function, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & WRITE_FLAGS:
            return write((0,), True, function, path, flags, *args, **kwargs)
        return read(function, path, flags, *args, **kwargs)

    def make_temporary(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if "dir" in kwargs:  # It removes its file with the original `os.unlink`.
            kwargs["dir"] = guard.path_to_write(kwargs["dir"])
        return function(*args, **kwargs)

    for name in _READERS:
        _replace(os, name, read)
    for name, (positions, follow) in _WRITERS.items():
        _replace(os, name, functools.partial(write, positions, follow))
    _replace(shutil, "rmtree", functools.partial(write, (0,), False))
    _replace(tempfile, "NamedTemporaryFile", make_temporary)
    _replace(os, "open", open_descriptor)
    _replace(io, "open", open_file)
    builtins.open = io.open


def _replace(module: object, name: str, detour: Function) -> None:
    original = getattr(module, name)
    # Like a built-in function, and unlike one of Python's, a partial can be a class attribute without being bound.
    replacement = functools.update_wrapper(functools.partial(detour, original), original)
    setattr(module, name, replacement)
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):  # shutil looks them up here.
        if original in functions:
            functions.add(replacement)
    # Path keeps references of its own, up to Python 3.10 and in 3.13.
    for holder in (getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None)):
        if getattr(holder, name, None) is original:
            setattr(holder, name, staticmethod(replacement))
