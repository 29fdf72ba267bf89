"""Reach the tensors inside Python containers."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def apply_to_type(type_fn: Callable[[Any], bool], fn: Callable[[Any], Any], container: Any) -> Any:
    """Rebuild `container` with `fn(item)` in place of each item that `type_fn` accepts."""

    def visit(value: Any) -> Any:
        if type_fn(value):
            return fn(value)
        if isinstance(value, PackedSequence):
            visit(value.data)  # As in fairscale, `fn` sees the data and its result is dropped.
            return value
        if isinstance(value, dict):
            rebuilt = type(value)() if isinstance(value, OrderedDict) else {}
            for key in value:
                rebuilt[key] = visit(value[key])
            return rebuilt
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(visit, value))
        for kind in (list, tuple, set):
            if isinstance(value, kind):
                return kind(map(visit, value))
        return value

    return visit(container)


def apply_to_tensors(fn: Callable[[torch.Tensor], Any], container: Any) -> Any:
    """Rebuild `container` with `fn(tensor)` in place of each tensor."""
    return apply_to_type(torch.is_tensor, fn, container)


def to_np(tensor_or_container: Any) -> Any:
    """Rebuild a container with a numpy array in place of each tensor."""
    return apply_to_tensors(lambda tensor: tensor.cpu().numpy(), tensor_or_container)


def from_np(ndarray_or_container: Any) -> Any:
    """Undo `to_np`. If numpy has not been imported, there can be no arrays."""
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    return apply_to_type(lambda value: isinstance(value, array), torch.from_numpy, ndarray_or_container)


def pack_kwargs(*args: Any, **kwargs: Any) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """Return the keywords, and all the values with the keywords' last."""
    return tuple(kwargs), (*args, *kwargs.values())


def unpack_kwargs(kwarg_keys: tuple[str, ...], flat_args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Undo `pack_kwargs`."""
    positional = len(flat_args) - len(kwarg_keys)
    if positional < 0:
        raise AssertionError(f"{len(kwarg_keys)} keywords cannot name {len(flat_args)} values")
    return flat_args[:positional], dict(zip(kwarg_keys, flat_args[positional:], strict=True))


def split_non_tensors(
    mixed: torch.Tensor | Iterable[Any],
) -> tuple[tuple[torch.Tensor, ...], dict[str, list[Any]] | None]:
    """Return the tensors of `mixed`, and what `unpack_non_tensors` needs to put the rest back."""
    if isinstance(mixed, torch.Tensor):
        return (mixed,), None
    items = list(mixed)
    others = [item for item in items if not torch.is_tensor(item)]
    return tuple(filter(torch.is_tensor, items)), {"is_tensor": list(map(torch.is_tensor, items)), "objects": others}


def unpack_non_tensors(
    tensors: tuple[torch.Tensor, ...], packed_non_tensors: dict[str, list[Any]] | None
) -> tuple[Any, ...]:
    """Undo `split_non_tensors`."""
    if packed_non_tensors is None:
        return tensors
    places, others = packed_non_tensors["is_tensor"], packed_non_tensors["objects"]
    if len(tensors) + len(others) != len(places):
        raise AssertionError(f"{len(tensors)} tensors and {len(others)} other values cannot fill {len(places)} places")
    sources = {True: iter(tensors), False: iter(others)}
    return tuple(next(sources[place]) for place in places)
