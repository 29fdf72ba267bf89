"""Import a package's names when they are first asked for, so that checkpointing alone does not load FSDP."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from fs_compat._messages import refuse_name
from fs_compat._tables import names
from fs_compat._torch.support import require_release


def find(path: str, name: str) -> Any:
    """Import `name` from wherever the table says that `path` takes it."""
    try:
        return getattr(importlib.import_module(f"fs_compat.{names.names_in(path)[name]}"), name)
    except ImportError:
        require_release()  # The likely cause. It is not asked first, because some names work on any torch.
        raise


def lazy_exports(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package of the name table."""
    path = package.removeprefix("fs_compat.")
    homes, module = names.names_in(path), sys.modules[package]

    def attribute(name: str) -> Any:
        if name in homes:
            setattr(module, name, find(path, name))
            return getattr(module, name)
        if names.join(path, name) in names.MODULES:
            return importlib.import_module(f"{package}.{name}")
        refuse_name(package, name)

    return attribute, lambda: sorted({*vars(module), *homes})
