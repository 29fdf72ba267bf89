"""Turn the ranks' optimizer states into one that has an entry for each original parameter, and back.

A "local" id numbers a shard; a "global" id numbers an original parameter. The state that
`convert` writes has names in place of global ids.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fs_compat._messages import warn_once
from fs_compat._shards.bundle import Bundle, shard_of
from fs_compat._shards.metadata import join_key
from fs_compat._tables.wrappers import without_wrappers
from fs_compat.nn.data_parallel._summon import gather

if TYPE_CHECKING:
    from fs_compat.nn.data_parallel._unit import Unit

Owned = tuple["Unit", Bundle]


class Match(NamedTuple):
    """A shard, and the keys of its weights in a whole state."""

    owned: Owned
    keys: Sequence[int | str]


def _owned(root: "Unit") -> list[Owned]:
    """Each shard with its unit, in the order of `parameters()`."""
    owners = {bundle.parameter: (unit, bundle) for unit in reversed(root._units()) for bundle in unit._bundles}
    return [owners[parameter] for parameter in root.parameters() if parameter in owners]


def _global_ids(shards: Sequence[Owned]) -> list[range]:
    ranges = [range(0)]
    for _, bundle in shards:
        ranges.append(range(ranges[-1].stop, ranges[-1].stop + len(bundle.shapes)))
    return ranges[1:]


def gather_state(root: "Unit", optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
    owners = {bundle.parameter: (unit, bundle) for unit, bundle in _owned(root)}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if all(parameter in owners for parameter in parameters):
        # The result is numbered in the model's order, since sharding it again cannot see the optimizer's.
        optimized = set(parameters)
        in_order = {parameter: index for index, parameter in enumerate(p for p in owners if p in optimized)}
        shards, numbers = [owners[parameter] for parameter in in_order], [in_order[p] for p in parameters]
    else:  # An optimizer with master copies of the shards, as for float16.
        shards = _matching(root, lambda found: len(found) == len(parameters), f"{len(parameters)} parameters")
        numbers = list(range(len(shards)))
    local, ids = optimizer.state_dict(), _global_ids(shards)
    stateful = {numbers[position]: entry for position, entry in local.pop("state").items()}
    state: dict[int, dict[str, Any]] = {}
    for local_id, entry in sorted(stateful.items()):
        unit, bundle = shards[local_id]
        columns = {name: _gather_value(unit, bundle, name, value, root.rank == 0) for name, value in entry.items()}
        if root.rank == 0:
            for index, global_id in enumerate(ids[local_id]):
                state[global_id] = {name: column[index] for name, column in columns.items()}
    if root.rank != 0:
        return None
    groups = [{**g, "params": [i for j in g["params"] for i in ids[numbers[j]]]} for g in local["param_groups"]]
    return {
        **local,
        "param_groups": copy.deepcopy(groups),
        "state": state,
        "param_id_map": {i: j if j in stateful else None for j, members in enumerate(ids) for i in members},
        "uncollected_local_ids": [j for j in sorted(stateful) if shards[j][0].no_broadcast_optim_state],
    }


def _gather_value(unit: "Unit", bundle: Bundle, name: str, value: Any, keep: bool) -> Sequence[Any]:
    """One value for each of the bundle's weights."""
    alone = unit.world_size == 1 or unit.no_broadcast_optim_state
    if not isinstance(value, torch.Tensor):
        return [value] * len(bundle.shapes)
    if value.dim() == 0 and name == "step":
        return [value.item()] * len(bundle.shapes)
    if value.dim() == 0 and bundle.parameter.dim() > 0:  # Each rank has its own, so all are kept.
        values = value.reshape(1) if alone else gather(unit, [value.reshape(1)])[0]
        return [[each.clone() for each in values.cpu()]] * len(bundle.shapes)
    if value.shape != bundle.parameter.shape:
        raise ValueError(
            f"The optimizer's {name!r} has shape {tuple(value.shape)}, unlike its shard, and cannot be gathered. "
            "Save optimizer.state_dict() on each rank instead."
        )
    if bundle.is_split:
        value = gather(unit, [value])[0]
    return bundle.views(value.to("cpu", copy=not bundle.is_split)) if keep else []


def _matching(root: "Unit", fits: Callable[[Sequence[Owned]], bool], saved: str) -> list[Owned]:
    """The shards of an optimizer over all parameters, or else over the trainable ones."""
    every = _owned(root)
    for shards in (every, [owned for owned in every if owned[1].parameter.requires_grad]):
        if fits(shards):
            return shards
    raise AssertionError(
        f"The optimizer state has {saved}, but the model has {sum(len(b.shapes) for _, b in every)} parameters "
        f"in {len(every)} shards. Wrap the model as it was wrapped for that optimizer."
    )


def shard_state(root: "Unit", full: dict[str, Any]) -> dict[str, Any]:
    if "param_id_map" in full:
        groups = _match_by_id(root, full)
    elif "param_groups" in full and all(isinstance(key, str) for g in full["param_groups"] for key in g["params"]):
        groups = _match_by_name(root, full)
    else:
        raise KeyError(
            "this is not the result of gather_full_optim_state_dict() or of fs-migrate convert: "
            "it has no 'param_id_map', and does not name its parameters"
        )
    state, param_groups, local_ids = {}, [], itertools.count()
    for settings, group in zip(full["param_groups"], groups, strict=True):
        param_groups.append({**settings, "params": [next(local_ids) for _ in group]})
        for local_id, (owned, keys) in zip(param_groups[-1]["params"], group, strict=True):
            if keys[0] in full["state"]:
                entries = [full["state"][key] for key in keys]
                state[local_id] = {name: _shard_value(*owned, name, [e[name] for e in entries]) for name in entries[0]}
        if "param_id_map" not in full:
            param_groups[-1].pop("param_names", None)  # They name whole weights. The optimizer keeps its own.
    # Changed in place, as in fairscale, so that the whole state is freed.
    full.update(state=state, param_groups=param_groups)
    full.pop("param_id_map", None)
    full.pop("uncollected_local_ids", None)
    return full


def _match_by_id(root: "Unit", full: dict[str, Any]) -> list[list[Match]]:
    id_map = full["param_id_map"]

    def fits(shards: Sequence[Owned]) -> bool:
        expected = {i: j for j, members in enumerate(_global_ids(shards)) for i in members}
        return len(expected) == len(id_map) and all(j in (None, expected.get(i)) for i, j in id_map.items())

    count = len(set(id_map.values()) - {None})
    shards = _matching(root, fits, f"{len(id_map)} parameters in {count} shards")
    by_first_id = {ids[0]: Match(owned, ids) for owned, ids in zip(shards, _global_ids(shards), strict=True)}
    groups = [group["params"] for group in full["param_groups"]]
    if len(groups) == 1 and sorted(groups[0]) != sorted(id_map):  # fairscale leaves out unflattened parameters.
        groups = [list(by_first_id)]
    return [[by_first_id[i] for i in group if i in by_first_id] for group in groups]


def _match_by_name(root: "Unit", full: dict[str, Any]) -> list[list[Match]]:
    shards, weights = _owned(root), _weights_by_name(root)
    groups = []
    for group in full["param_groups"]:
        names: dict[int, dict[int, str]] = {}
        for name in group["params"]:
            if name not in weights:
                raise AssertionError(f"The optimizer state is for a parameter {name!r}, which the model does not have")
            shard, position = weights[name]
            names.setdefault(shard, {})[position] = name
        order = list(names)
        # The saved order is that of the old wrapping. Only code that makes several groups is likely to choose its own.
        if len(full["param_groups"]) == 1 and order != sorted(order):
            order.sort()
            warn_once(
                "This optimizer state was saved with other wrapping, or lists its parameters in another order. It is "
                "now in the order of model.parameters(); for an optimizer with its own order, use convert --ranks."
            )
        groups.append([_checked_match(shards[shard], names[shard], full["state"]) for shard in order])
    return groups


def _weights_by_name(root: "Unit") -> dict[str, tuple[int, int]]:
    """For every name of a weight in the model without FSDP: the number of its shard, and its position in that."""
    paths: dict[torch.nn.Module, list[str]] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        paths.setdefault(module, []).append(path)
    weights = {}
    for shard, (_, bundle) in enumerate(_owned(root)):
        for position, slots in enumerate(bundle.slots):
            for module, attribute, _ in slots:
                for path in paths[module]:
                    weights[without_wrappers(join_key(path, attribute))] = shard, position
    return weights


def _checked_match(owned: Owned, names: dict[int, str], state: dict[str, Any]) -> Match:
    """A flat shard has one group, one step count and one kind of state, for all of its weights."""
    shapes, keys = owned[1].shapes, [names[position] for position in sorted(names)]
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
    return Match(owned, keys)


def _shard_value(unit: "Unit", bundle: Bundle, name: str, values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, list) and first and isinstance(first[0], torch.Tensor):
        return first[unit.rank if unit.rank < len(first) else 0]
    if name == "step" and isinstance(first, float):  # Gathering made it a number. One that always was is an int.
        return torch.tensor(first)
    if name == "step" or not isinstance(first, torch.Tensor):
        return first
    if first.dim() == 0 and [value.numel() for value in values] != bundle.numels:
        return first
    whole = torch.cat([value.reshape(-1) for value in values])
    if whole.numel() != bundle.numel:
        raise AssertionError(f"The optimizer state has {whole.numel()} elements where the model has {bundle.numel}")
    return shard_of(whole, unit.rank, unit.world_size) if bundle.is_split else whole.view(bundle.whole_shape)
