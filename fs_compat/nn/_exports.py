"""Import a module's names when they are first asked for, so that checkpointing alone does not load FSDP."""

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


def lazy_exports(
    module_name: str, starred: list[str] | None = None
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a module of the name table.

    Pass its `__all__` as `starred` if fairscale's module had none, and so gave all its names to a star import.
    """
    path = module_name.removeprefix("fs_compat.")
    homes, module = names.names_in(path), sys.modules[module_name]
    if starred is not None:
        starred += sorted(homes.keys() - set(starred))

    def listing() -> list[str]:
        return sorted({*vars(module), *homes})

    def attribute(name: str) -> Any:
        if name == "__all__":  # A star import would miss the names that nobody has asked for yet.
            return [each for each in listing() if not each.startswith("_")]
        if name in homes:
            setattr(module, name, find(path, name))
            return getattr(module, name)
        if names.join(path, name) in names.MODULES:
            return importlib.import_module(f"{module_name}.{name}")
        refuse_name(module_name, name)

    return attribute, listing
