"""Decide what the script's imports find: the copy in place of the project, and on the new side no fairscale."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from .journal import Journal
from .paths import is_within
from .protocol import Job


def project_place(job: Job, frame: types.FrameType | None) -> str:
    """`file:line` of the innermost frame that runs the project's own code."""
    while frame and not frame.f_code.co_filename.startswith(job["copy"] + os.sep):
        frame = frame.f_back
    return f"{os.path.relpath(frame.f_code.co_filename, job['copy'])}:{frame.f_lineno}" if frame else ""


class Finders:
    """Passes the answers of Python's own finders through `_adjust`, and comes last to hear what none of them found."""

    def __init__(self, job: Job, journal: Journal) -> None:
        self._job = job
        self._journal = journal
        self._waiting: dict[str, Callable[[], None]] = {}
        # An environment inside the project is not a part of it.
        prefixes = [Path(os.path.realpath(prefix)) for prefix in (sys.prefix, sys.base_prefix)]
        self._environments = [prefix for prefix in prefixes if not is_within(Path(job["project"]), prefix)]
        sys.path[:] = [self._in_copy(entry) or entry for entry in sys.path]
        if job["spare_packages"]:
            sys.path.append(job["spare_packages"])
        finder: Any
        for finder in sys.meta_path:
            if hasattr(finder, "find_spec"):
                finder.find_spec = functools.partial(self._adjust, finder.find_spec)
            if job["fairscale"] == "hidden" and hasattr(finder, "find_distributions"):
                finder.find_distributions = functools.partial(_without_fairscale, finder.find_distributions)
        sys.meta_path.append(self)

    def after_import(self, name: str, action: Callable[[], None]) -> None:
        if name in sys.modules:
            action()
        else:
            self._waiting[name] = action

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "fairscale":
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
                frame = frame.f_back
            if frame.f_code.co_filename.startswith(self._job["copy"] + os.sep):
                self._journal.write_once("no_fairscale", place=project_place(self._job, frame))
        elif name == "fs_compat" and (lent := Path(__file__).parent.with_name("lent") / name).exists():
            self._journal.write_once("lent_fs_compat")
            return importlib.util.spec_from_file_location(name, lent / "__init__.py")
        return None

    def _adjust(self, find: Callable[..., ModuleSpec | None], name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "fairscale" and self._job["fairscale"] == "hidden":
            return None
        spec = find(name, *args, **kwargs)
        if spec and spec.has_location and (twin := self._in_copy(spec.origin or "")):
            # An editable install of the project would otherwise run the same code on both sides.
            spec = importlib.util.spec_from_file_location(name, twin) if os.path.exists(twin) else None
        if spec and name in self._waiting:
            self._act_after_loading(spec.loader, self._waiting[name])
        return spec

    @staticmethod
    def _act_after_loading(loader: Any, action: Callable[[], None]) -> None:
        load = loader.exec_module

        def load_then_act(module: types.ModuleType) -> None:
            load(module)
            action()

        loader.exec_module = load_then_act

    def _in_copy(self, path: str) -> str | None:
        if not os.path.isabs(path) or path.startswith(self._job["copy"] + os.sep):
            return None
        real, project = Path(os.path.realpath(path)), Path(self._job["project"])
        installed = is_within(real, *self._environments)
        if installed or path.startswith(os.path.dirname(os.path.dirname(__file__))) or not is_within(real, project):
            return None
        return str(self._job["copy"] / real.relative_to(project))


def _without_fairscale(find: Callable[..., Iterable[Any]], *args: Any, **kwargs: Any) -> Iterable[Any]:
    return (found for found in find(*args, **kwargs) if found.metadata.get("Name") != "fairscale")
