"""Turn the ranks' optimizer states into one that has an entry for each original parameter, and back.

A "local" id numbers a shard; a "global" id numbers an original parameter. The state that
`convert` writes has names in place of global ids.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fs_compat._messages import warn_once
from fs_compat._shards.bundle import Bundle, shard_of
from fs_compat._shards.metadata import join_key
from fs_compat._tables.wrappers import without_wrappers
from fs_compat.nn.data_parallel._summon import all_gather
from fs_compat.nn.data_parallel._unit import FSDPUnit, bundles_of, units_in

OptimizerState = dict[str, Any]  # As `state_dict()` gives it.
Entry = dict[str, Any]  # The state of one parameter, such as `step` and `exp_avg`.


class _Shard(NamedTuple):
    unit: FSDPUnit
    bundle: Bundle


class _Match(NamedTuple):
    """A shard, and the keys of its weights in a whole state."""

    shard: _Shard
    keys: Sequence[int | str]


def _shards_of(root: FSDPUnit) -> list[_Shard]:
    """In the order of `parameters()`. A shared parameter goes with the first unit that has it."""
    by_parameter: dict[torch.Tensor, _Shard] = {}
    for unit in units_in(root):
        for bundle in bundles_of(unit):
            by_parameter.setdefault(bundle.parameter, _Shard(unit, bundle))
    return [by_parameter[parameter] for parameter in root.parameters() if parameter in by_parameter]


def _global_ids(shards: Sequence[_Shard]) -> list[range]:
    """Those of each shard's weights."""
    ranges, start = [], 0
    for shard in shards:
        stop = start + len(shard.bundle.shapes)
        ranges.append(range(start, stop))
        start = stop
    return ranges


def _local_id_map(shards: Sequence[_Shard]) -> dict[int, int]:
    """The local id for each global one."""
    id_map = {}
    for local_id, global_ids in enumerate(_global_ids(shards)):
        for global_id in global_ids:
            id_map[global_id] = local_id
    return id_map


def _guess_optimized_shards(root: FSDPUnit, fits: Callable[[Sequence[_Shard]], bool], saved: str) -> list[_Shard]:
    """The shards of an optimizer over all parameters, or else over the trainable ones."""
    shards = _shards_of(root)
    if fits(shards):
        return shards
    trainable = [shard for shard in shards if shard.bundle.parameter.requires_grad]
    if fits(trainable):
        return trainable
    raise AssertionError(
        f"The optimizer state has {saved}, but the model has {len(_local_id_map(shards))} parameters "
        f"in {len(shards)} shards. Wrap the model as it was wrapped for that optimizer."
    )


def gather_state(root: FSDPUnit, optimizer: torch.optim.Optimizer) -> OptimizerState | None:
    shards, local_ids = _optimized_shards(root, optimizer)
    global_ids = _global_ids(shards)
    local = optimizer.state_dict()
    entries = {local_ids[position]: entry for position, entry in local.pop("state").items()}

    state: dict[int, Entry] = {}
    for local_id in sorted(entries):  # Every rank must join the collectives in one order.
        columns = {}
        for name, value in entries[local_id].items():
            columns[name] = _gather_value(shards[local_id], name, value, keep=root.rank == 0)
        if root.rank == 0:
            for index, global_id in enumerate(global_ids[local_id]):
                state[global_id] = {name: column[index] for name, column in columns.items()}
    if root.rank != 0:
        return None

    groups = copy.deepcopy(local["param_groups"])
    for group in groups:
        members: list[int] = []
        for position in group["params"]:
            members += global_ids[local_ids[position]]
        group["params"] = members
    id_map = {}
    for global_id, local_id in _local_id_map(shards).items():
        id_map[global_id] = local_id if local_id in entries else None
    uncollected = [local_id for local_id in sorted(entries) if shards[local_id].unit.no_broadcast_optim_state]
    return {
        **local,
        "param_groups": groups,
        "state": state,
        "param_id_map": id_map,
        "uncollected_local_ids": uncollected,
    }


def _optimized_shards(root: FSDPUnit, optimizer: torch.optim.Optimizer) -> tuple[list[_Shard], list[int]]:
    """The optimizer's shards, and the local id of each of its parameters.

    The ids follow the model's order, since sharding the state again cannot see the optimizer's.
    """
    parameters = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    optimized = set(parameters)
    shards = [shard for shard in _shards_of(root) if shard.bundle.parameter in optimized]
    if len(shards) == len(optimized):
        local_ids = {shard.bundle.parameter: local_id for local_id, shard in enumerate(shards)}
        return shards, [local_ids[parameter] for parameter in parameters]
    # An optimizer with master copies of the shards, as for float16.
    count = len(parameters)
    shards = _guess_optimized_shards(root, lambda found: len(found) == count, f"{count} parameters")
    return shards, list(range(count))


def _gather_value(shard: _Shard, name: str, value: object, keep: bool) -> Sequence[object]:
    """One value for each of the shard's weights. Without `keep`, the rank only takes part."""
    unit, bundle = shard
    count = len(bundle.shapes)
    if not isinstance(value, torch.Tensor):
        return [value] * count
    if value.dim() == 0 and name == "step":
        return [value.item()] * count
    if value.dim() == 0 and bundle.parameter.dim() > 0:  # Each rank has its own, so all are kept.
        by_rank = value.reshape(1)
        if unit.world_size > 1 and not unit.no_broadcast_optim_state:
            (by_rank,) = all_gather(unit, [by_rank])
        return [[each.clone() for each in by_rank.cpu()]] * count
    if value.shape != bundle.parameter.shape:
        raise ValueError(
            f"The optimizer's {name!r} has shape {tuple(value.shape)}, unlike its shard, and cannot be gathered. "
            "Save optimizer.state_dict() on each rank instead."
        )
    if bundle.is_split:
        (value,) = all_gather(unit, [value])
    if not keep:
        return []
    return bundle.views(value.to("cpu", copy=not bundle.is_split))  # Never the optimizer's own tensor.


def shard_state(root: FSDPUnit, full: OptimizerState) -> OptimizerState:
    has_ids = "param_id_map" in full
    if has_ids:
        matches_by_group = _match_by_id(root, full)
    elif _names_its_parameters(full):
        matches_by_group = _match_by_name(root, full)
    else:
        raise KeyError(
            "this is not the result of gather_full_optim_state_dict() or of fs-migrate convert: "
            "it has no 'param_id_map', and does not name its parameters"
        )

    state, groups, local_id = {}, [], 0
    for saved_group, matches in zip(full["param_groups"], matches_by_group, strict=True):
        group = {**saved_group, "params": []}
        if not has_ids:
            group.pop("param_names", None)  # They name whole weights. The optimizer keeps its own.
        for shard, keys in matches:
            if keys[0] in full["state"]:
                state[local_id] = _shard_entry(shard, [full["state"][key] for key in keys])
            group["params"].append(local_id)
            local_id += 1
        groups.append(group)

    # Changed in place, as in fairscale, so that the whole state is freed.
    full.update(state=state, param_groups=groups)
    full.pop("param_id_map", None)
    full.pop("uncollected_local_ids", None)
    return full


def _names_its_parameters(full: OptimizerState) -> bool:
    if "param_groups" not in full:
        return False
    for group in full["param_groups"]:
        for key in group["params"]:
            if not isinstance(key, str):
                return False
    return True


def _match_by_id(root: FSDPUnit, full: OptimizerState) -> list[list[_Match]]:
    id_map = full["param_id_map"]  # It has None for a parameter without state.

    def fits(shards: Sequence[_Shard]) -> bool:
        expected = _local_id_map(shards)
        if len(expected) != len(id_map):
            return False
        return all(local_id in (None, expected.get(global_id)) for global_id, local_id in id_map.items())

    count = len(set(id_map.values()) - {None})
    shards = _guess_optimized_shards(root, fits, f"{len(id_map)} parameters in {count} shards")
    by_first_id = {}
    for shard, global_ids in zip(shards, _global_ids(shards), strict=True):
        by_first_id[global_ids[0]] = _Match(shard, global_ids)

    groups = full["param_groups"]
    if len(groups) == 1 and sorted(groups[0]["params"]) != sorted(id_map):
        return [list(by_first_id.values())]  # fairscale leaves unflattened parameters out of its group.
    matches_by_group = []
    for group in groups:
        matches_by_group.append([by_first_id[each] for each in group["params"] if each in by_first_id])
    return matches_by_group


def _match_by_name(root: FSDPUnit, full: OptimizerState) -> list[list[_Match]]:
    shards = _shards_of(root)
    places = _places_by_name(root, shards)
    matches_by_group = []
    for group in full["param_groups"]:
        names: dict[int, dict[int, str]] = {}  # By the number of a shard, then by the position in it.
        for name in group["params"]:
            if name not in places:
                raise AssertionError(f"The optimizer state is for a parameter {name!r}, which the model does not have")
            number, position = places[name]
            names.setdefault(number, {})[position] = name
        order = list(names)
        # The saved order is that of the old wrapping. Only code that makes several groups is likely to choose its own.
        if len(full["param_groups"]) == 1 and order != sorted(order):
            order.sort()
            warn_once(
                "This optimizer state was saved with other wrapping, or lists its parameters in another order. It is "
                "now in the order of model.parameters(); for an optimizer with its own order, use convert --ranks."
            )
        matches_by_group.append([_checked_match(shards[number], names[number], full["state"]) for number in order])
    return matches_by_group


def _places_by_name(root: FSDPUnit, shards: Sequence[_Shard]) -> dict[str, tuple[int, int]]:
    """For every name of a weight in the model without FSDP: the number of its shard, and its position in that."""
    paths: dict[torch.nn.Module, list[str]] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        paths.setdefault(module, []).append(path)
    places = {}
    for number, shard in enumerate(shards):
        for position, slots in enumerate(shard.bundle.slots):
            for module, attribute, _ in slots:
                for path in paths[module]:
                    places[without_wrappers(join_key(path, attribute))] = number, position
    return places


def _checked_match(shard: _Shard, names: Mapping[int, str], state: Mapping[str, Entry]) -> _Match:
    """A flat shard has one group, one step count and one kind of state, for all of its weights."""
    shapes = shard.bundle.shapes
    keys = [names[position] for position in sorted(names)]
    entries = [state.get(key, {}) for key in keys]
    kinds = {(frozenset(entry), float(entry.get("step", 0))) for entry in entries}
    if len(keys) != len(shapes) or len(kinds) > 1:
        raise AssertionError(
            f"{keys[0]!r} is flattened together with weights that the optimizer state lacks, has in another group or "
            "has at another step. Wrap the model as it was wrapped for that optimizer, or use flatten_parameters=False."
        )
    for key, entry, shape in zip(keys, entries, shapes, strict=True):
        for value in entry.values():
            if isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape != shape:
                raise AssertionError(f"The optimizer state of {key!r} has shape {list(value.shape)}, not {list(shape)}")
    return _Match(shard, keys)


def _shard_entry(shard: _Shard, entries: Sequence[Entry]) -> Entry:
    """This rank's state for a shard, from that of each of its weights."""
    sharded = {}
    for name in entries[0]:
        sharded[name] = _shard_value(shard, name, [entry[name] for entry in entries])
    return sharded


def _shard_value(shard: _Shard, name: str, values: Sequence[Any]) -> object:
    """Undo `_gather_value`."""
    unit, bundle = shard
    first = values[0]
    is_by_rank = isinstance(first, list) and first and isinstance(first[0], torch.Tensor)
    if is_by_rank:
        return first[unit.rank if unit.rank < len(first) else 0]
    if name == "step" and isinstance(first, float):  # Gathering made it a number. One that always was is an int.
        return torch.tensor(first)
    if name == "step" or not isinstance(first, torch.Tensor):
        return first
    # A scalar is the state of an element only if the weights are scalars too.
    if first.dim() == 0 and [value.numel() for value in values] != bundle.numels:
        return first
    whole = torch.cat([value.reshape(-1) for value in values])
    if whole.numel() != bundle.numel:
        raise AssertionError(f"The optimizer state has {whole.numel()} elements where the model has {bundle.numel}")
    if bundle.is_split:
        return shard_of(whole, unit.rank, unit.world_size)
    return whole.view(bundle.whole_shape)
