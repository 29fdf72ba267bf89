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
    "builtins": _BUILTINS.split(),
    "__builtin__": _BUILTINS.split(),  # as protocol 2 calls it
    "collections": ["Counter", "OrderedDict", "defaultdict", "deque"],
    "datetime": ["date", "datetime", "time", "timedelta", "timezone"],
    "argparse": ["Namespace"],
    "types": ["SimpleNamespace"],
    "pathlib": ["PosixPath", "PurePosixPath"],
    "torch": ["Size", "device"],
    "torch.storage": ["UntypedStorage"],
}


class Unloaded:
    """Takes the place of a class or function, and keeps what the pickle gives it."""

    origin = ""
    arguments: tuple[object, ...]
    entries: dict[object, object]
    elements: list[object]
    state: object

    def __new__(cls, *arguments: object, **_: object) -> "Unloaded":
        self = super().__new__(cls)
        self.arguments, self.entries, self.elements, self.state = arguments, {}, [], None
        return self

    def __call__(self, *arguments: object) -> "Unloaded":
        return type(self)(*arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def extend(self, values: Iterable[object]) -> None:
        self.elements.extend(values)

    def contents(self) -> object:
        """The plain data that says most about the object."""
        state = self.state
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # a class with __slots__
            state = {**(state[0] or {}), **state[1]}
        if self.entries or self.elements:
            return self.entries or self.elements
        if state is not None:
            return state
        if len(self.arguments) == 1:
            return self.arguments[0]
        return self.arguments or {}


def _unloaded(origin: str) -> type[Unloaded]:
    return type("Unloaded", (Unloaded,), {"origin": origin})


def _attribute(owner: object, name: str) -> type[Unloaded]:
    """This is how a pickle names a class inside a class."""
    return _unloaded(f"{getattr(owner, 'origin', type(owner).__name__)}.{name}")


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
        if module == "pathlib._local":  # As Python 3.13 pickles it.
            module = "pathlib"
        path = f"{module}.{name}"
        if name in _DATA_TYPES.get(module, ()):
            return super().find_class(module, name)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if path == "_codecs.encode":
            return _encode
        if path in ("builtins.getattr", "__builtin__.getattr"):
            return _attribute
        return TENSOR_BUILDERS.get(path) or _numpy_builder(path) or _unloaded(path)


@dataclass
class MadePlain:
    origins: set[str] = field(default_factory=set)  # the classes whose objects were read as plain data
    keys: set[object] = field(default_factory=set)  # of the dict entries that held one, at any depth


def make_plain(loaded: object, made_plain: MadePlain) -> object:
    """Put its contents in place of every `Unloaded`, and record that in `made_plain`."""
    return _PlainMaker(made_plain).plain(loaded)


class _PlainMaker:
    """A pickle is a graph: what it shares stays shared, and its dicts are changed in place to keep their attributes."""

    def __init__(self, made_plain: MadePlain) -> None:
        self._made_plain = made_plain
        self._done: dict[int, tuple[object, object]] = {}  # Each value is held too, so that its id is not used again.
        self._parents: list[int] = []
        self._holding_unloaded: set[int] = set()

    def plain(self, value: object) -> object:
        if isinstance(value, str | int | float | torch.Tensor | torch.Size):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = (value, None)  # A reference back to a parent becomes None.
            self._parents.append(id(value))
            self._done[id(value)] = (value, self._rebuild(value))
            self._parents.pop()
        elif id(value) in self._holding_unloaded:
            self._holding_unloaded.update(self._parents)
        return self._done[id(value)][1]

    def _rebuild(self, value: Any) -> object:
        if isinstance(value, type) and issubclass(value, Unloaded):
            self._note(value.origin)
            return value.origin
        if isinstance(value, Unloaded):
            self._note(value.origin)
            return self.plain(value.contents())
        if isinstance(value, dict):
            return self._rebuild_dict(value)
        if isinstance(value, Namespace | SimpleNamespace):
            self.plain(vars(value))
            return value
        if isinstance(value, set | frozenset):
            return type(value)(map(self._hashable, value))
        if isinstance(value, deque):
            return deque(map(self.plain, value), value.maxlen)
        if isinstance(value, list | tuple):
            return type(value)(map(self.plain, value))
        if getattr(getattr(value, "dtype", None), "hasobject", False):
            self._note("numpy.ndarray")
            return self.plain(value.tolist())
        return value

    def _rebuild_dict(self, value: dict[object, object]) -> dict[object, object]:
        items = {self._hashable(key): self.plain(item) for key, item in value.items()}
        for key, item in value.items():
            if id(item) in self._holding_unloaded:
                self._made_plain.keys.add(key)
        if isinstance(value, defaultdict) and self.plain(value.default_factory) is not value.default_factory:
            return items  # Its factory was not loaded.
        value.clear()
        value.update(items)
        return value

    def _hashable(self, value: object) -> object:
        result = self.plain(value)
        if isinstance(result, dict | list | set):
            return repr(result)
        return result

    def _note(self, origin: str) -> None:
        self._made_plain.origins.add(origin)
        self._holding_unloaded.update(self._parents)
