"""How fs_compat says that something differs from fairscale, or is missing."""

import warnings
from typing import NoReturn

from fs_compat._tables import names


class CompatibilityWarning(UserWarning):
    """Something behaves differently than it did on fairscale."""


_already_said: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _already_said:
        _already_said.add(message)
        warnings.warn(message, CompatibilityWarning, stacklevel=3)


def refuse_name(module: str, name: str) -> NoReturn:
    """Raise for a name that `module` lacks. Call it from the module's `__getattr__`."""
    path = f"{module}.{name}"
    if replacement := names.replacement_for(path.removeprefix("fs_compat.")):
        # `from module import name` would replace an AttributeError's text with its own.
        raise ImportError(f"fs_compat does not provide {path}. Keep importing it from fairscale, or use {replacement}.")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
