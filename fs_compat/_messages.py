"""How fs_compat says that something differs from fairscale, or is missing."""

import sys
import warnings
from typing import NoReturn

from fs_compat._tables import missing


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
    part = missing.BY_PATH.get(path.removeprefix("fs_compat."))
    if part is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    message = f"fs_compat does not provide {path}. Keep importing it from fairscale, or use {part.advice}."
    # On a default install of fairscale, `hasattr(optim, "Adam")` is false.
    if part is missing.FUSED_ADAM and sys._getframe(2).f_code.co_name != "_handle_fromlist":
        raise AttributeError(message)
    # `from module import name` would replace an AttributeError's text with its own.
    raise ImportError(message)
