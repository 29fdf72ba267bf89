"""Turn both of fairscale's kinds of optimizer state into torch's: whole tensors, keyed by parameter name."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from fs_compat._shards.metadata import Backing, chunk_size
from fs_compat._shards.pieces import Pieces
from fs_compat.convert._matching import assignments
from fs_compat.convert._models import Model
from fs_compat.convert._optimizer import (
    OptimizedTensor,
    Optimizer,
    ParameterKey,
    SavedOptimizer,
    UnnamedError,
    is_elementwise,
    is_gathered,
    is_optimizer,
)
from fs_compat.convert._optimizer_names import Candidate, candidates, match_groups, only_way, state_size
from fs_compat.convert._report import ConvertError
from fs_compat.convert._tree import KeyPath, all_same, same_value

_NEEDS_METADATA = (
    "a full state dict does not say which of its tensors were this optimizer's parameters. Give every rank's file, and "
    "pass --model or --metadata: see 'Files with no metadata' in docs/checkpoints.md"
)


def merge_optimizer(
    path: KeyPath,
    dicts: Sequence[SavedOptimizer],
    models: Sequence[Model],
    labels: Sequence[str],
    keep_rank: int,
    param_order: Sequence[str] | None,
) -> Optimizer:
    """`dicts` has each file's optimizer state. Raise `UnnamedError` unless it fits one of `models`, or all together."""
    first = dicts[0]
    for label, saved in zip(labels, dicts, strict=True):
        if not is_gathered(first) and not is_optimizer(saved):
            raise UnnamedError(f"it is one rank's share, and {label} lacks its own")
    reasons = []
    for candidate in candidates(models, len(dicts)):
        try:
            if is_gathered(first):
                return _read_gathered(path, first, candidate, keep_rank)
            optimizer = Optimizer(path, first, match_groups(first, candidate.tensors, len(dicts), param_order), {})
            if candidate.is_inferred and param_order is None:
                _require_most_of_the_model(optimizer, candidate)
            _merge_state(optimizer, dicts, labels, keep_rank, candidate.is_inferred)
            return optimizer
        except UnnamedError as error:
            reasons.append(_NEEDS_METADATA if candidate.is_inferred else str(error))
    raise UnnamedError(reasons[0])


def _require_most_of_the_model(optimizer: Optimizer, candidate: Candidate) -> None:
    """Some ranks' shards may fit a few tensors by chance."""
    matched = sum(tensor.backing.numel for _, tensor in optimizer.keyed_tensors())
    total = sum(tensor.backing.numel for tensor in candidate.tensors)
    if 3 * matched < 2 * total:
        raise UnnamedError(_NEEDS_METADATA)


def _merge_state(
    optimizer: Optimizer, dicts: Sequence[SavedOptimizer], labels: Sequence[str], keep_rank: int, is_inferred: bool
) -> None:
    for parameter, tensor in optimizer.keyed_tensors():
        holders = [dicts[keep_rank]] if tensor.is_whole else dicts
        entries = [holder["state"].get(parameter, {}) for holder in holders]
        _require_same_step(entries, labels)
        for key in entries[0]:
            value_on = partial(_value_on, holders, parameter, key)
            values = _join_ranks(key, value_on, len(holders), tensor.backing, is_inferred)
            for name, value in zip(tensor.backing.names, values, strict=True):
                optimizer.state.setdefault(name, {})[key] = value


def _value_on(dicts: Sequence[SavedOptimizer], parameter: ParameterKey, key: str, rank: int) -> Any:
    return dicts[rank]["state"][parameter][key]


def _require_same_step(entries: Sequence[Mapping[str, Any]], labels: Sequence[str]) -> None:
    first = entries[0]
    for label, entry in zip(labels[1:], entries[1:], strict=False):
        if entry.keys() != first.keys() or not same_value(entry.get("step"), first.get("step")):
            raise ConvertError(
                f"{label} is from another checkpoint than {labels[0]}: its optimizer is at step "
                f"{float(entry.get('step', 0)):.0f}, not {float(first.get('step', 0)):.0f}"
            )


def _join_ranks(
    key: str, value_on: Callable[[int], Any], ranks: int, backing: Backing, is_inferred: bool
) -> Sequence[object]:
    """One value for each of the backing's names, from one of each rank.

    The result keeps `value_on` and not the tensors, so that a packed rank makes them only as they are written.
    """
    values = list(map(value_on, range(ranks)))
    if backing.shapes == ((),) and key != "step" and isinstance(values[0], torch.Tensor):
        values = [value.reshape(-1) for value in values]  # A scalar parameter's state would pass for a count.
    if not is_elementwise(values[0]):
        if not all_same(values):
            raise UnnamedError(f"each rank has its own {key!r} for {backing.key!r}, which a whole parameter cannot")
        return [values[0]] * len(backing.names)

    shard_size = chunk_size(backing.numel, ranks)
    for value in values:
        if not is_elementwise(value) or value.numel() != shard_size or value.dtype != values[0].dtype:
            raise UnnamedError(f"its {key!r} does not have one value for each element of {backing.key!r}")
    joined = Pieces.across(value_on, ranks)
    if is_inferred and backing.is_flat and ranks > 1:
        # A small buffer that was taken for a parameter could hide in the padding. Then the zeros begin elsewhere.
        tail = joined.cut(backing.numel - 1, (joined.numel - backing.numel + 1,)).assemble()
        last_element, padding = tail[0], tail[1:]
        if not last_element or padding.any():
            raise UnnamedError(_NEEDS_METADATA)
    return joined.split(backing.shapes)


def _read_gathered(path: KeyPath, saved: SavedOptimizer, candidate: Candidate, keep_rank: int) -> Optimizer:
    """`gather_full_optim_state_dict` numbers the parameters unit by unit, and maps each number to its unit."""
    if keep_rank and saved.get("uncollected_local_ids"):
        raise UnnamedError("it was gathered with the experts of rank 0 only")
    # State that was gathered from an unflattened unit has lost its shape, so compare counts of elements.
    parameters, model_sizes = [], []
    for unit, tensor in enumerate(candidate.tensors):
        for name, shape in zip(tensor.backing.names, tensor.backing.shapes, strict=True):
            parameters.append(Backing.of_parameter(name, shape))
            model_sizes.append((unit, math.prod(shape)))
    entries, saved_sizes = [], []
    for number, unit in saved["param_id_map"].items():
        entries.append(saved["state"].get(number, {}))
        size = (unit, state_size(entries[-1]))
        saved_sizes.append(None if None in size else size)

    (indices,) = only_way(assignments([saved_sizes], model_sizes))
    if len(indices) < len(parameters) and not candidate.is_inferred:
        raise UnnamedError(f"it has {len(indices)} parameters, and the model has {len(parameters)}")
    group, state = [], {}
    for entry, index in zip(entries, indices, strict=True):
        backing = parameters[index]
        group.append(OptimizedTensor(backing))
        if entry:
            state[backing.key] = {key: _gathered_value(key, value, backing) for key, value in entry.items()}
    return Optimizer(path, saved, [group], state)


def _gathered_value(key: str, value: object, backing: Backing) -> object:
    values = [value]
    if isinstance(value, list) and value and all(map(torch.is_tensor, value)):
        values = value  # fairscale left it as one tensor from each rank.
    return _join_ranks(key, values.__getitem__, len(values), backing, is_inferred=False)[0]
