"""Read a pickle as data: what is not on a short list is neither imported nor called."""

import importlib
import pickle
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from fs_compat._torch.checkpoint_files import TENSOR_BUILDERS

_BUILTINS = "bool bytearray bytes complex dict float frozenset int list long range set slice str tuple unicode xrange"
_DATA_TYPES = {
    *(f"{module}.{name}" for module in ("builtins", "__builtin__") for name in _BUILTINS.split()),
    *(f"collections.{name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")),
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
    *("argparse.Namespace", "types.SimpleNamespace", "pathlib.PosixPath", "pathlib.PurePosixPath"),
    *("torch.Size", "torch.device", "torch.storage.UntypedStorage"),
}


class StandIn:
    """Takes the place of a class or function, and keeps what the pickle gives it."""

    origin = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    elements: list[Any]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> "StandIn":
        self = super().__new__(cls)
        self.arguments, self.entries, self.elements, self.state = arguments, {}, [], None
        return self

    def __call__(self, *arguments: Any) -> "StandIn":
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.elements.extend(values)

    def contents(self) -> Any:
        state = self.state
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # a class with __slots__
            state = {**(state[0] or {}), **state[1]}
        if self.entries or self.elements:
            return self.entries or self.elements
        if state is not None:
            return state
        return self.arguments[0] if len(self.arguments) == 1 else self.arguments or {}


def _stand_in(origin: str) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"origin": origin})


def _attribute(owner: Any, name: str) -> type[StandIn]:
    """This is how a pickle names a class inside a class."""
    return _stand_in(f"{getattr(owner, 'origin', type(owner).__name__)}.{name}")


def _encode(text: str, _encoding: str) -> bytes:
    return text.encode("latin1")


def _numpy_builder(path: str) -> Any:
    """numpy's own would let a pickle lay an array of pointers over bytes of its choice."""
    module, _, name = path.rpartition(".")
    if path != "numpy.dtype" and module not in ("numpy.core.multiarray", "numpy._core.multiarray"):
        return None
    try:
        numpy = importlib.import_module("numpy")
    except ImportError:
        return None
    return {
        "dtype": lambda code, *_: numpy.dtype(code, False, True),
        "_reconstruct": lambda *_: numpy.empty(0),
        "scalar": lambda dtype, data: data if dtype.hasobject else numpy.frombuffer(data, dtype.str)[0],
    }.get(name)


class DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = "pathlib" if module == "pathlib._local" else module  # As Python 3.13 pickles it.
        path = f"{module}.{name}"
        if path in _DATA_TYPES:
            return super().find_class(module, name)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if path == "_codecs.encode":
            return _encode
        if path in ("builtins.getattr", "__builtin__.getattr"):
            return _attribute
        return TENSOR_BUILDERS.get(path) or _numpy_builder(path) or _stand_in(path)


@dataclass
class MadePlain:
    origins: set[str] = field(default_factory=set)  # the classes whose objects were read as plain data
    keys: set[Any] = field(default_factory=set)  # of the dict entries that held one, at any depth


def make_plain(loaded: Any, made_plain: MadePlain) -> Any:
    """Put its contents in place of every stand-in, and record that in `made_plain`."""
    done: dict[int, tuple[Any, Any]] = {}
    changed: set[int] = set()
    parents: list[int] = []

    def note(origin: str) -> None:
        made_plain.origins.add(origin)
        changed.update(parents)

    def plain(value: Any) -> Any:
        if isinstance(value, str | int | float | torch.Tensor | torch.Size):
            return value
        if id(value) not in done:
            done[id(value)] = (value, None)  # A reference back to a parent becomes None.
            parents.append(id(value))
            done[id(value)] = (value, rebuild(value))
            parents.pop()
        elif id(value) in changed:
            changed.update(parents)
        return done[id(value)][1]

    def hashable(value: Any) -> Any:
        result = plain(value)
        return repr(result) if isinstance(result, dict | list | set) else result

    def rebuild(value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, StandIn):
            note(value.origin)
            return value.origin
        if isinstance(value, StandIn):
            note(value.origin)
            return plain(value.contents())
        if isinstance(value, dict):
            items = [(hashable(key), plain(item)) for key, item in value.items()]
            made_plain.keys.update(key for key, item in value.items() if id(item) in changed)
            if isinstance(value, defaultdict) and plain(value.default_factory) is not value.default_factory:
                return dict(items)
            value.clear()
            value.update(dict(items))
        elif isinstance(value, Namespace | SimpleNamespace):
            plain(vars(value))
        elif isinstance(value, set | frozenset):
            return type(value)(hashable(item) for item in value)
        elif isinstance(value, deque):
            return deque((plain(item) for item in value), value.maxlen)
        elif isinstance(value, list | tuple):
            return type(value)(plain(item) for item in value)
        elif getattr(getattr(value, "dtype", None), "hasobject", False):
            note("numpy.ndarray")
            return plain(value.tolist())
        return value

    return plain(loaded)
