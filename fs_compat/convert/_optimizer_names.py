"""An optimizer saves positions, not names. Work out which of the model's tensors each position was."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fs_compat._shards.metadata import Backing, Layout, chunk_size, join_key, modern_key
from fs_compat.convert import _infer
from fs_compat.convert._matching import assignments
from fs_compat.convert._models import Model
from fs_compat.convert._optimizer import OptimizedTensor, SavedOptimizer, UnnamedError, is_elementwise, parameter_keys
from fs_compat.convert._tree import show

_AMBIGUOUS = (
    "its sizes fit the model's parameters in more than one way. List the parameters' names in the optimizer's order, "
    "one a line, and pass that file as --param-order"
)
_NO_FIT = "its sizes do not fit the model's parameters in their order. If it had another order, pass --param-order"
_Way = TypeVar("_Way", bound=Hashable)


class Candidate(NamedTuple):
    """What an optimizer may have been built from."""

    tensors: list[OptimizedTensor]  # in the order of `model.parameters()`
    is_inferred: bool = False  # from a full state dict, with no metadata


def candidates(models: Sequence[Model], world_size: int) -> Iterator[Candidate]:
    """The likeliest first."""
    described = [model for model in models if model.layout]
    for model in described:
        yield Candidate(_tensors_of(model, world_size))
    if len(described) > 1:
        yield Candidate(_tensors_of_all(described, world_size))
    for model in models:
        if not model.layout:
            for backings in (_infer.flattened_backings(model.saved), _infer.unflattened_backings(model.saved)):
                yield Candidate(list(map(OptimizedTensor, backings)), is_inferred=True)


def _tensors_of(model: Model, world_size: int) -> list[OptimizedTensor]:
    assert model.layout is not None
    whole, aliases = model.layout.expert_keys, {}
    if model.shards:
        whole, aliases = model.shards.whole, model.shards.aliases
    backings = {backing.key: backing for backing in model.layout.backings}
    keys = list(map(modern_key, model.saved))
    if not backings.keys() <= set(keys):  # It is a full state dict of flattened units.
        keys = _backing_keys_in_order(model.layout, keys)

    tensors: dict[str, OptimizedTensor] = {}
    for key in keys:
        owner = aliases.get(key, key)
        if owner not in backings or owner in tensors:
            continue
        backing = backings[owner]
        if key != owner:  # torch calls a tied parameter by the first of its names.
            backing = replace(backing, key=key, names=(key,))
        tensors[owner] = OptimizedTensor(backing, is_whole=owner in whole and world_size > 1)
    return list(tensors.values())


def _backing_keys_in_order(layout: Layout, full_keys: Sequence[str]) -> list[str]:
    """A flat parameter comes where its unit starts among the keys of the full state dict."""
    unit_paths = {unit.backings[0].key: unit.path for unit in layout.units if unit.backings}
    position = {key: index for index, key in enumerate(full_keys)}

    def place(backing: Backing) -> int:
        if not backing.is_flat:
            return position[backing.key]
        prefix = join_key(unit_paths.get(backing.key, ""), "")
        return next(index for key, index in position.items() if key.startswith(prefix))

    return [backing.key for backing in sorted(layout.backings, key=place)]


def _tensors_of_all(models: Sequence[Model], world_size: int) -> list[OptimizedTensor]:
    """For parts of one model that were wrapped and saved apart, as under "model.trunk" and "model.head"."""
    shared_depth = 0
    while len({model.path[shared_depth] for model in models}) == 1:
        shared_depth += 1
    tensors = []
    for model in models:
        prefix = show(model.path[shared_depth:])
        for tensor in _tensors_of(model, world_size):
            names = tuple(join_key(prefix, name) for name in tensor.backing.names)
            backing = replace(tensor.backing, key=join_key(prefix, tensor.backing.key), names=names)
            tensors.append(replace(tensor, backing=backing))
    return tensors


def match_groups(
    saved: SavedOptimizer, tensors: Sequence[OptimizedTensor], world_size: int, param_order: Sequence[str] | None
) -> list[list[OptimizedTensor]]:
    """The tensors in each of one rank's parameter groups."""
    if param_order is not None:
        return _match_by_name(saved, tensors, param_order)
    recorded_names = []  # torch keeps them if it was given `named_parameters()`.
    for group in saved["param_groups"]:
        if "param_names" not in group:
            return _match_by_size(saved, tensors, world_size)
        recorded_names += group["param_names"]
    return _match_by_name(saved, tensors, recorded_names)


def _match_by_name(
    saved: SavedOptimizer, tensors: Sequence[OptimizedTensor], names: Sequence[str]
) -> list[list[OptimizedTensor]]:
    by_key = {tensor.backing.key: tensor for tensor in tensors}
    ordered = []
    for name in names:
        if modern_key(name) not in by_key:
            raise UnnamedError(f"the model has no parameter {name!r}")
        ordered.append(by_key[modern_key(name)])
    count = len(parameter_keys(saved))
    if not len(names) == len(set(names)) == count:
        raise UnnamedError(f"it has {count} parameters, and --param-order has {len(set(names))} different names")
    groups = []
    for group in saved["param_groups"]:
        size = len(group["params"])
        groups.append(ordered[:size])
        del ordered[:size]
    return groups


def _match_by_size(
    saved: SavedOptimizer, tensors: Sequence[OptimizedTensor], world_size: int
) -> list[list[OptimizedTensor]]:
    def shard_size(tensor: OptimizedTensor) -> int:
        if tensor.is_whole:
            return tensor.backing.numel
        return chunk_size(tensor.backing.numel, world_size)

    saved_sizes = []
    for group in saved["param_groups"]:
        saved_sizes.append([state_size(saved["state"].get(key, {})) for key in group["params"]])
    orders = [tensors]
    if len(saved_sizes) > 1:  # Code that makes several groups often fills them from sorted names.
        orders.append(sorted(tensors, key=lambda tensor: tensor.backing.key))

    found = []
    for ordered in orders:
        ways = assignments(saved_sizes, list(map(shard_size, ordered)))
        if ways is None:
            raise UnnamedError(_AMBIGUOUS)
        for way in ways:
            groups = []
            for indices in way:
                groups.append(tuple(ordered[index] for index in indices))
            found.append(tuple(groups))
    return list(map(list, only_way(found)))


def state_size(entry: Mapping[str, object]) -> int | None:
    """How many elements a parameter had, by its state. None if that does not tell."""
    return max((value.numel() for value in entry.values() if is_elementwise(value)), default=None)


def only_way(ways: Sequence[_Way] | None) -> _Way:
    """None stands for a search that was given up."""
    if ways is None or len(set(ways)) > 1:
        raise UnnamedError(_AMBIGUOUS)
    if not ways:
        raise UnnamedError(_NO_FIT)
    return ways[0]
