"""Turn the ranks' optimizer states into one that has an entry for each original parameter, and back.

A "local" id numbers a shard in the optimizer; a "global" id numbers an original parameter.
"""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fs_compat._shards.bundle import Bundle, shard_of
from fs_compat.nn.data_parallel._summon import gather

if TYPE_CHECKING:
    from fs_compat.nn.data_parallel._unit import Unit

Owned = tuple["Unit", Bundle]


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
        shards = [owners[parameter] for parameter in parameters]
    else:  # An optimizer with master copies of the shards, as for float16.
        shards = _matching(root, lambda found: len(found) == len(parameters), f"{len(parameters)} parameters")
    local, ids = optimizer.state_dict(), _global_ids(shards)
    stateful = local.pop("state")
    state: dict[int, dict[str, Any]] = {}
    for local_id, entry in sorted(stateful.items()):
        unit, bundle = shards[local_id]
        columns = {name: _gather_value(unit, bundle, name, value, root.rank == 0) for name, value in entry.items()}
        if root.rank == 0:
            for index, global_id in enumerate(ids[local_id]):
                state[global_id] = {name: column[index] for name, column in columns.items()}
    if root.rank != 0:
        return None
    groups = [{**group, "params": [i for j in group["params"] for i in ids[j]]} for group in local["param_groups"]]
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
    if "param_id_map" not in full:
        raise KeyError("this is not the result of gather_full_optim_state_dict(): it has no 'param_id_map'")
    id_map, saved = full["param_id_map"], full["state"]

    def fits(shards: Sequence[Owned]) -> bool:
        expected = {i: j for j, members in enumerate(_global_ids(shards)) for i in members}
        return len(expected) == len(id_map) and all(j in (None, expected.get(i)) for i, j in id_map.items())

    count = len(set(id_map.values()) - {None})
    shards = _matching(root, fits, f"{len(id_map)} parameters in {count} shards")
    ids = _global_ids(shards)
    state = {
        local_id: {
            name: _shard_value(*shards[local_id], name, [saved[i][name] for i in members]) for name in saved[members[0]]
        }
        for local_id, members in enumerate(ids)
        if members[0] in saved
    }
    firsts = {members[0]: local_id for local_id, members in enumerate(ids)}
    groups = full["param_groups"]
    if len(groups) == 1:  # fairscale leaves unflattened parameters out of the list.
        groups = [{**groups[0], "params": list(id_map)}]
    # Changed in place, as in fairscale, so that the whole state is freed.
    full["state"] = state
    full["param_groups"] = [
        {**group, "params": [firsts[i] for i in group["params"] if i in firsts]} for group in groups
    ]
    del full["param_id_map"]
    full.pop("uncollected_local_ids", None)
    return full


def _shard_value(unit: "Unit", bundle: Bundle, name: str, values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, list) and first and isinstance(first[0], torch.Tensor):
        return first[unit.rank if unit.rank < len(first) else 0]
    if name == "step" or not isinstance(first, torch.Tensor):
        return first
    if first.dim() == 0 and [value.numel() for value in values] != bundle.numels:
        return first
    whole = torch.cat([value.reshape(-1) for value in values])
    if whole.numel() != bundle.numel:
        raise AssertionError(f"The optimizer state has {whole.numel()} elements where the model has {bundle.numel}")
    return shard_of(whole, unit.rank, unit.world_size) if bundle.is_split else whole.view(bundle.whole_shape)
