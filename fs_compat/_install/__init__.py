"""Make `import fairscale` give fs_compat, for code that its user cannot edit."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from fs_compat._tables import missing

_OURS, _THEIRS = "fs_compat", "fairscale"
# Child processes inherit paths but not import hooks. This folder has a module that installs the hook, and a version.
_STAND_INS = Path(__file__).resolve().with_name("path")


def install() -> None:
    """From now on `fairscale` and its submodules are fs_compat's, here and in processes started from here.

    Call it before anything imports fairscale. A second call changes nothing.
    """
    ours = sys.modules[_OURS]
    if (loaded := sys.modules.get(_THEIRS)) is not None and loaded is not ours:
        raise RuntimeError(
            f"fairscale is already imported, from {getattr(loaded, '__file__', 'an unknown place')}, and its objects"
            " would mix with fs_compat's. Call fs_compat.install() before any import that loads fairscale,"
            " or run `python -m fs_compat script.py`."
        )
    if not any(_STAND_INS.glob("*.dist-info/METADATA")):
        raise RuntimeError(f"This copy of fs_compat is incomplete: {_STAND_INS} lacks its files. Install it again.")
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())
    sys.modules[_THEIRS] = ours
    _add_to_paths(str(_STAND_INS))


def _add_to_paths(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(1, folder)  # Scripts take the first entry for their own folder.
    inherited = os.environ.get("PYTHONPATH")
    if not inherited or folder not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = folder + os.pathsep + inherited if inherited else folder
    if pkg_resources := sys.modules.get("pkg_resources"):  # It read the path when it was imported.
        pkg_resources.working_set.add_entry(folder)


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives the same module objects under both names, so that state and classes are shared."""

    def find_spec(
        self, fullname: str, path: object = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        top, _, rest = fullname.partition(".")
        if top != _THEIRS:
            return None
        if part := missing.find(rest):
            # A probe with importlib.util.find_spec expects None; only an import gets the advice.
            if sys._getframe(2).f_globals.get("__name__") == "importlib.util":
                return None
            message = f"{fullname} is not available under fs_compat.install(). Use {part.advice}."
            raise ModuleNotFoundError(message, name=fullname)
        if (real := importlib.util.find_spec(_real_name(fullname))) is None:
            return None
        is_package = real.submodule_search_locations is not None
        return importlib.machinery.ModuleSpec(fullname, self, origin=real.origin, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        real_name = _real_name(module.__name__)
        importlib.import_module(real_name)
        # Importing a submodule would set it on its parent, where it could replace a function: `nn.wrap` is both.
        for name, loaded in list(sys.modules.items()):
            if f"{name}.".startswith(f"{real_name}."):
                sys.modules[_THEIRS + name.removeprefix(_OURS)] = loaded


def _real_name(alias: str) -> str:
    return _OURS + alias.removeprefix(_THEIRS)
