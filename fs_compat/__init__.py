"""fairscale's API on torch's own distributed training. Importing this package alone does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from fs_compat._messages import CompatibilityWarning, refuse_name
from fs_compat._tables import names as _names
from fs_compat._tables.engines import set_engine
from fs_compat.version import __version_tuple__

if TYPE_CHECKING:
    from fs_compat._install import install

__all__ = ["CompatibilityWarning", "__version_tuple__", "install", "set_engine"]
__version__ = ".".join(map(str, __version_tuple__))


def __getattr__(name: str) -> Any:
    if name == "install":
        return importlib.import_module(f"{__name__}._install").install
    if name and (name in _names.MODULES or name in ("convert", "plan", "policies")):
        return importlib.import_module(f"{__name__}.{name}")
    refuse_name(__name__, name)
