"""Small tools for replacing functions in a process that is thrown away afterwards."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from typing import Any, Callable

Function = Callable[..., Any]
_indexed: set[str] = set()
_holders: dict[str, list[str]] = {}  # For the name of a function or class, the indexed modules that have it.


def index_modules() -> None:
    """Call it before forking, or each rank searches all of torch for every function that it replaces."""
    for module_name, module in list(sys.modules.items()):
        _indexed.add(module_name)
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if callable(value):
                _holders.setdefault(name, []).append(module_name)


def replace(owner: object, name: str, replacement: object) -> None:
    """Also where the library's other modules have imported it by name."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    if inspect.ismodule(owner):
        library = owner.__name__.partition(".")[0]
        for module_name in [*_holders.get(name, []), *(sys.modules.keys() - _indexed)]:
            module = sys.modules.get(module_name)
            if module_name.startswith(library) and getattr(module, "__dict__", {}).get(name) is original:
                setattr(module, name, replacement)


def around(owner: object, name: str) -> Callable[[Function], Function]:
    """Replace `owner.name` by the decorated function, which gets the original as its first argument."""

    def install(function: Function) -> Function:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        replace(owner, name, replacement)
        return function

    return install


def around_once(owner: type, name: str, function: Function) -> None:
    """Like `around`, for a method that is met again with each instance."""
    if not hasattr(getattr(owner, name), "is_watched"):
        around(owner, name)(function)
        getattr(owner, name).is_watched = True


def change_arguments(owner: object, name: str, **changes: Callable[[Any], Any]) -> None:
    """Pass the named arguments of `owner.name` through the given functions, defaults included."""
    signature = inspect.signature(getattr(owner, name))

    @around(owner, name)
    def with_changes(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for argument in changes.keys() & signature.parameters.keys():
            value = bound.arguments.get(argument, signature.parameters[argument].default)
            bound.arguments[argument] = changes[argument](value)
        return original(*bound.args, **bound.kwargs)


def caller() -> Any:
    """The innermost frame outside the probe."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


def package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
