"""Find a model's parameters under the names that they had before anything wrapped, flattened or sharded them."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
import weakref
from collections.abc import Iterator
from typing import Any, List, Tuple

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from . import torch_private
from .patching import Function, around
from .pieces import Piece, has_data, piece_of, ranks_of
from .torch_private import FlatSlice

WRAPPED_ATTRIBUTES = {*torch_private.WRAPPED_ATTRIBUTES, "_fpw_module"}
_DATA_PARALLEL = {"DataParallel", "DistributedDataParallel", "ShardedDataParallel"}

Owners = List[Tuple[nn.Module, str]]
Originals = List[Tuple[Owners, torch.Size]]


@dataclasses.dataclass
class LocalParameter:
    """One original parameter on this rank. The pieces share the model's memory."""

    holder: torch.Tensor
    weight: Piece
    gradient: Piece


class Model:
    """A module with its wrappers seen through."""

    def __init__(self, root: nn.Module) -> None:
        self.paths: dict[nn.Module, str] = {}
        self._walk(root, "")
        self.slots: dict[str, LocalParameter] = {}
        self.owners: set[nn.Module] = set()
        for module in self.paths:
            for part, group in _flat_slices(module):
                for owner, attribute in part.owners:
                    self._add(owner, attribute, _sliced_slot(part, group))
        sharded = {id(slot.holder) for slot in self.slots.values()}
        shards = {id(whole): shard for module in self.paths for whole, shard in torch_private.fsdp2_gathered(module)}
        for module in self.paths:
            for attribute, parameter in torch_private.own_parameters(module):
                if id(parameter) not in sharded and _has_values(parameter):
                    self._add(module, attribute, whole_slot(shards.get(id(parameter), parameter)))
        order = {path: index for index, path in enumerate(dict.fromkeys(self.paths.values()))}
        self.slots = dict(sorted(self.slots.items(), key=lambda item: order[item[0][: item[0].rfind(".") + 1]]))

    def buffers(self) -> dict[str, Piece]:
        return {
            path + attribute: piece_of(buffer)
            for module, path in self.paths.items()
            for attribute, buffer in torch_private.own_buffers(module)
            if _has_values(buffer)
        }

    def _walk(self, module: nn.Module, path: str) -> None:
        if module in self.paths:
            return
        self.paths[module] = path
        for name, inner in nn.Module.named_children(module):
            self._walk(inner, path if _wraps(module, name) else f"{path}{name}.")

    def _add(self, owner: nn.Module, attribute: str, slot: LocalParameter) -> None:
        if owner in self.paths:
            self.owners.add(owner)
            self.slots.setdefault(self.paths[owner] + attribute, slot)


class Models:
    """Knows every module that is alive, since a script never says which one it trains."""

    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        counter = itertools.count()

        def register(original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            self._modules[next(counter)] = module

        around(nn.Module, "__init__")(register)
        around(nn.Module, "__setstate__")(register)  # Copies and unpickled modules.

    def in_training(self, optimized: set[int]) -> dict[int, Model]:
        """The models with a parameter that is optimized or has a gradient, by the order in which they were made."""
        births = {module: birth for birth, module in self._modules.items()}
        found: dict[int, Model] = {}
        claimed: set[int] = set()
        for model in sorted(self._all(), key=lambda model: (-len(model.slots), -len(model.paths))):
            holders = {id(slot.holder): slot.holder for slot in model.slots.values()}
            if any(key in optimized or holders[key].grad is not None for key in holders.keys() - claimed):
                claimed |= holders.keys()
                found[min(births.get(owner, 0) for owner in model.owners)] = model
        return dict(sorted(found.items()))

    def sizes(self) -> dict[str, int]:
        """Of each parameter as a whole. Where models share a name, the smallest."""
        sizes: dict[str, int] = {}
        for model in self._all():
            for name, slot in model.slots.items():
                size = math.prod(slot.weight["shape"])
                sizes[name] = min(size, sizes.get(name, size))
        return sizes

    def _all(self) -> list[Model]:
        modules = list(self._modules.values())
        inner = {child for module in modules for child in nn.Module.children(module)}
        return [Model(module) for module in modules if module not in inner and not _is_engine(module)]


def class_name(module: nn.Module) -> str:
    """Of the user's module, whatever wraps it."""
    for name, inner in nn.Module.named_children(module):
        if _wraps(module, name):
            return class_name(inner)
    return re.sub("^FSDP(?=.)", "", type(module).__name__)  # fully_shard makes a subclass.


def has_weights(module: nn.Module) -> bool:
    """Inside a flattened unit they are plain attributes."""
    for inner in nn.Module.modules(module):
        if torch_private.own_parameters(inner) or any(
            isinstance(value, torch.Tensor) for value in vars(inner).values()
        ):
            return True
    return False


def _wraps(module: nn.Module, child: str) -> bool:
    if child == "module":
        return any(base.__name__ in _DATA_PARALLEL for base in type(module).__mro__)
    return child in WRAPPED_ATTRIBUTES


def _has_values(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and not tensor.is_meta


def _is_engine(root: nn.Module) -> bool:
    """fs_compat keeps torch's FSDP beside the user's model, over the same shards."""
    return any(
        base.__module__.startswith("fs_compat._engines") for module in root.modules() for base in type(module).__mro__
    )


def whole_slot(parameter: torch.Tensor) -> LocalParameter:
    weight = piece_of(parameter)
    gradient = weight.copy()
    gradient["values"] = None
    return LocalParameter(parameter, weight, gradient if parameter.grad is None else piece_of(parameter.grad))


def _sliced_slot(part: FlatSlice, group: list[int]) -> LocalParameter:
    def piece(tensor: torch.Tensor | None) -> Piece:
        # Between the steps of gradient accumulation a gradient is whole and not yet reduced, which says nothing.
        values = None
        if tensor is not None and tensor.numel() == part.holder_size and has_data(tensor):
            values = tensor.detach().reshape(-1)[part.within_holder]
        return Piece(
            shape=list(part.shape), group=group, corner=[part.start], strides=list(part.strides), values=values
        )

    # fairscale leaves a frozen unit's parameter pointing at the gathered weights, or at none.
    weights = getattr(part.holder, "_fp32_shard", torch_private.resting_shard(part.holder))
    return LocalParameter(part.holder, piece(weights), piece(part.holder.grad))


def _flat_slices(module: Any) -> Iterator[tuple[FlatSlice, list[int]]]:
    """The parameters that this module itself has flattened or sharded, each with the ranks that share it."""
    if isinstance(module, FullyShardedDataParallel):
        group = [] if module.sharding_strategy.name == "NO_SHARD" else ranks_of(module.process_group)
        yield from ((part, group) for part in torch_private.fsdp1_slices(module))
    elif _is_a(module, "FullyShardedDataParallel"):
        for parameter, originals in _contents(module, module.params):
            for part in _cut(parameter, originals, module.rank, module.world_size):
                yield part, ranks_of(module.process_group)
    elif _is_a(module, "FlattenParamsWrapper"):  # Within an FSDP unit, the unit has named these first.
        for parameter, originals in _contents(module, module.flat_params):
            yield from ((part, []) for part in _cut(parameter, originals, 0, 1))


def _is_a(module: nn.Module, name: str) -> bool:
    """Whether it is the class of that name in fairscale or fs_compat."""
    return any(
        base.__name__ == name and base.__module__.startswith(("fairscale.", "fs_compat."))
        for base in type(module).__mro__
    )


def _contents(wrapper: Any, parameters: list[Any]) -> Iterator[tuple[torch.Tensor, Originals]]:
    if "_bundles" in vars(wrapper):  # fs_compat
        for bundle in wrapper._bundles:
            owners = [[(slot.module, slot.attribute) for slot in slots] for slots in bundle.slots]
            yield bundle.parameter, list(zip(owners, bundle.shapes))
        return
    places: dict[int, Owners] = {}
    for inner in wrapper.modules():
        for attribute, parameter in torch_private.own_parameters(inner):
            places.setdefault(id(parameter), []).append((inner, attribute))
    for parameter in parameters:
        if hasattr(parameter, "_param_infos"):
            ties = [(tie[4:], tie[2:4]) for tie in parameter._shared_param_infos]
            owners = [[info[1:], *(tie for first, tie in ties if first == info[1:])] for info in parameter._param_infos]
            yield parameter, list(zip(owners, parameter._param_shapes))
        else:
            yield parameter, [(places.get(id(parameter), []), parameter._orig_size)]


def _cut(parameter: torch.Tensor, originals: Originals, rank: int, size: int) -> Iterator[FlatSlice]:
    """fairscale's layout: the originals end to end, in equal shards."""
    shard_size = -(-sum(shape.numel() for _, shape in originals) // size)
    offset = -rank * shard_size  # Of the next original, from the start of this shard.
    for owners, shape in originals:
        first, last = (min(max(end, 0), shard_size) for end in (offset, offset + shape.numel()))
        yield FlatSlice(owners, shape, max(-offset, 0), parameter, slice(first, last), shard_size)
        offset += shape.numel()
