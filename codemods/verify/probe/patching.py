"""Small tools for replacing functions in a process that is thrown away afterwards."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def around(owner: object, name: str) -> Callable[[Function], Function]:
    """Replace `owner.name` by the decorated function, which gets the original as its first argument."""

    def install(function: Function) -> Function:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, name, replacement)
        if inspect.ismodule(owner):
            _replace_aliases(owner.__name__, name, original, replacement)
        return function

    return install


def _replace_aliases(module_name: str, name: str, original: object, replacement: object) -> None:
    """A library's modules import functions from each other by name."""
    library = module_name.partition(".")[0]
    for other_name, module in list(sys.modules.items()):
        if other_name.startswith(library) and getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, replacement)


def change_arguments(owner: object, name: str, **changes: Callable[[Any], Any]) -> None:
    """Pass the named arguments of `owner.name` through the given functions, defaults included."""
    signature = inspect.signature(getattr(owner, name))

    @around(owner, name)
    def with_changes(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for argument in changes.keys() & bound.arguments.keys():
            bound.arguments[argument] = changes[argument](bound.arguments[argument])
        return original(*bound.args, **bound.kwargs)


def caller() -> Any:
    """The innermost frame outside the probe."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame
