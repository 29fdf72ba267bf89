"""Turn both of fairscale's kinds of optimizer state into torch's: whole tensors, keyed by parameter name."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fs_compat._shards.metadata import Backing, chunk_size, join_key, modern_key
from fs_compat._shards.pieces import Pieces
from fs_compat.convert import _infer
from fs_compat.convert._matching import assignments
from fs_compat.convert._models import Model
from fs_compat.convert._report import ConvertError
from fs_compat.convert._tree import KeyPath, same_value, show

_AMBIGUOUS = (
    "its sizes fit the model's parameters in more than one way. List the parameters' names in the optimizer's order, "
    "one a line, and pass that file as --param-order"
)
_NO_FIT = "its sizes do not fit the model's parameters in their order. If it had another order, pass --param-order"
_NEEDS_METADATA = (
    "a full state dict does not say which of its tensors were this optimizer's parameters. Give every rank's file, and "
    "pass --model or --metadata: see 'Files with no metadata' in docs/checkpoints.md"
)


class UnnamedError(Exception):
    """Which parameters an optimizer's state belongs to cannot be told for certain."""


@dataclass(frozen=True)
class OptimizedTensor:
    """A tensor that an optimizer could have been given."""

    backing: Backing
    is_whole: bool = False  # on every rank


@dataclass
class Optimizer:
    path: KeyPath
    saved: Mapping[str, Any]  # rank 0's dict, as it was
    groups: list[list[OptimizedTensor]]
    state: dict[str, dict[str, Any]]  # by parameter name, with Pieces for what has the parameter's shape
    keeps_keys: bool = False  # It was never sharded, so it goes back to the same optimizer.
    model_order: Sequence[str] = ()  # If given, each group lists its names in this order.

    @property
    def was_gathered(self) -> bool:
        return "param_id_map" in self.saved

    def merged(self) -> dict[str, Any]:
        return self._by_saved_key() if self.keeps_keys else self._by_name()

    def _by_saved_key(self) -> dict[str, Any]:
        state = {}
        for saved, slots in zip(self.saved["param_groups"], self.groups, strict=True):
            for key, slot in zip(saved["params"], slots, strict=True):
                if slot.backing.key in self.state:
                    state[key] = self.state[slot.backing.key]
        return {**self.saved, "state": state}

    def _by_name(self) -> dict[str, Any]:
        groups, places = [], {name: place for place, name in enumerate(self.model_order)}
        for saved, slots in zip(self.saved["param_groups"], self.groups, strict=True):
            names = [name for slot in slots for name in slot.backing.names]
            groups.append({**saved, "params": sorted(names, key=lambda name: places.get(name, 0))})
            if "param_names" in saved:
                groups[-1]["param_names"] = list(groups[-1]["params"])
        state = {name: {key: _today(key, value) for key, value in entry.items()} for name, entry in self.state.items()}
        rest = {key: value for key, value in self.saved.items() if key not in ("param_id_map", "uncollected_local_ids")}
        return {**rest, "state": state, "param_groups": groups}


def _today(key: str, value: Any) -> Any:
    if key == "step" and isinstance(value, int | float):
        return torch.tensor(float(value))
    # A flat parameter's names must not share one counter: the optimizer adds to it in place.
    return value.clone() if isinstance(value, torch.Tensor) else value


def is_optimizer(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(value.get("state"), Mapping)
        and isinstance(groups := value.get("param_groups"), list)
        and all(isinstance(entry, Mapping) for entry in value["state"].values())
        and all(isinstance(group, Mapping) and isinstance(group.get("params"), list) for group in groups)
    )


def is_elementwise(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def read_optimizer(
    path: KeyPath,
    dicts: Sequence[Any],
    models: Sequence[Model],
    labels: Sequence[str],
    keep_rank: int,
    order: Sequence[str] | None,
) -> Optimizer:
    """`dicts` has each file's optimizer state. Raise `UnnamedError` unless it fits one of `models`, or all together."""
    first, reasons = dicts[0], []
    if "param_id_map" not in first and (
        lacking := [label for label, saved in zip(labels, dicts, strict=True) if not is_optimizer(saved)]
    ):
        raise UnnamedError(f"it is one rank's share, and {lacking[0]} lacks its own")
    for slots, is_inferred in _candidates(models, len(dicts)):
        try:
            if "param_id_map" in first:
                return _read_gathered(path, first, slots, is_inferred, keep_rank)
            groups = _match(first, slots, len(dicts), order)
            matched = sum(slot.backing.numel for group in groups for slot in group)
            if is_inferred and order is None and 3 * matched < 2 * sum(slot.backing.numel for slot in slots):
                raise UnnamedError(_NEEDS_METADATA)  # Some ranks' shares may fit a few tensors by chance.
            return Optimizer(path, first, groups, _merge(dicts, groups, labels, keep_rank, is_inferred))
        except UnnamedError as error:
            reasons.append(_NEEDS_METADATA if is_inferred else str(error))
    raise UnnamedError(reasons[0])


def _candidates(models: Sequence[Model], world_size: int) -> Iterator[tuple[list[OptimizedTensor], bool]]:
    described = [model for model in models if model.layout]
    for model in described:
        yield _slots(model, world_size), False
    if len(described) > 1:  # parts of one model, each wrapped and saved apart
        shared = next(at for at, keys in enumerate(zip(*(m.path for m in described), strict=False)) if len({*keys}) > 1)
        yield [_under(show(m.path[shared:]), slot) for m in described for slot in _slots(m, world_size)], False
    for model in models:
        if not model.layout:
            for backings in (_infer.flattened_backings(model.saved), _infer.unflattened_backings(model.saved)):
                yield [OptimizedTensor(backing) for backing in backings], True


def _under(prefix: str, slot: OptimizedTensor) -> OptimizedTensor:
    names = tuple(join_key(prefix, name) for name in slot.backing.names)
    return replace(slot, backing=replace(slot.backing, key=join_key(prefix, slot.backing.key), names=names))


def _slots(model: Model, world_size: int) -> list[OptimizedTensor]:
    """In the order of `model.parameters()`."""
    assert model.layout is not None
    experts = {b.key for unit in model.layout.units if unit.is_expert for b in unit.backings}
    whole = model.shards.whole if model.shards else experts
    aliases = model.shards.aliases if model.shards else {}
    backings = {backing.key: backing for backing in model.layout.backings}
    keys = [modern_key(key) for key in model.saved]
    if not backings.keys() <= set(keys):  # a full state dict of flattened units
        units = {unit.backings[0].key: unit.path for unit in model.layout.units if unit.backings}
        position = {key: index for index, key in enumerate(keys)}

        def first_key(backing: Backing) -> int:
            if not backing.is_flat:
                return position[backing.key]
            return next(at for key, at in position.items() if key.startswith(join_key(units.get(backing.key, ""), "")))

        keys = [backing.key for backing in sorted(backings.values(), key=first_key)]
    slots: dict[str, OptimizedTensor] = {}
    for key in keys:
        if (owner := aliases.get(key, key)) in backings and owner not in slots:
            # torch calls a tied parameter by the first of its names.
            backing = backings[owner] if key == owner else replace(backings[owner], key=key, names=(key,))
            slots[owner] = OptimizedTensor(backing, owner in whole and world_size > 1)
    return list(slots.values())


def _size(entry: Mapping[str, Any]) -> int | None:
    return max((value.numel() for value in entry.values() if is_elementwise(value)), default=None)


def _only(found: Sequence[Hashable] | None) -> Any:
    if found is None or len(set(found)) > 1:
        raise UnnamedError(_AMBIGUOUS)
    if not found:
        raise UnnamedError(_NO_FIT)
    return found[0]


def _match(
    saved: Mapping[str, Any], slots: Sequence[OptimizedTensor], world_size: int, order: Sequence[str] | None
) -> list[list[OptimizedTensor]]:
    positions = [group["params"] for group in saved["param_groups"]]
    if order is None and all("param_names" in group for group in saved["param_groups"]):
        order = [name for group in saved["param_groups"] for name in group["param_names"]]
    if order is not None:
        by_key = {slot.backing.key: slot for slot in slots}
        if unknown := [name for name in order if modern_key(name) not in by_key]:
            raise UnnamedError(f"the model has no parameter {unknown[0]!r}")
        count = sum(len(group) for group in positions)
        if not len(order) == len(set(order)) == count:
            raise UnnamedError(f"it has {count} parameters, and --param-order has {len(set(order))} different names")
        names = iter(order)
        return [[by_key[modern_key(next(names))] for _ in group] for group in positions]
    sizes = [[_size(saved["state"].get(position, {})) for position in group] for group in positions]
    found: list[tuple[tuple[OptimizedTensor, ...], ...]] = []
    # Code that makes several groups often fills them from sorted names.
    for listed in [slots, sorted(slots, key=lambda slot: slot.backing.key)][: 1 + (len(positions) > 1)]:
        ways = assignments(sizes, [chunk_size(s.backing.numel, 1 if s.is_whole else world_size) for s in listed])
        if ways is None:
            raise UnnamedError(_AMBIGUOUS)
        found += [tuple(tuple(listed[at] for at in group) for group in way) for way in ways]
    return [list(group) for group in _only(found)]


def _merge(
    dicts: Sequence[Any],
    groups: Sequence[Sequence[OptimizedTensor]],
    labels: Sequence[str],
    keep_rank: int,
    is_inferred: bool,
) -> dict[str, dict[str, Any]]:
    state: dict[str, dict[str, Any]] = {}
    for saved, slots in zip(dicts[0]["param_groups"], groups, strict=True):
        for position, slot in zip(saved["params"], slots, strict=True):
            backing = slot.backing
            holders = [dicts[keep_rank]] if slot.is_whole else dicts
            entries = [each["state"].get(position, {}) for each in holders]
            for label, entry in zip(labels[1:], entries[1:], strict=False):
                if entry.keys() != entries[0].keys() or not same_value(entry.get("step"), entries[0].get("step")):
                    raise ConvertError(
                        f"{label} is from another checkpoint than {labels[0]}: its optimizer is at step "
                        f"{float(entry.get('step', 0)):.0f}, not {float(entries[0].get('step', 0)):.0f}"
                    )
            for key in entries[0]:
                values = _split(key, partial(_state_of, holders, position, key), len(holders), backing, is_inferred)
                for name, value in zip(backing.names, values, strict=True):
                    state.setdefault(name, {})[key] = value
    return state


def _state_of(dicts: Sequence[Any], position: Any, key: str, rank: int) -> Any:
    return dicts[rank]["state"][position][key]


def _split(key: str, value_of: Callable[[int], Any], ranks: int, backing: Backing, is_inferred: bool) -> Sequence[Any]:
    """One value for each of the backing's names, from one of each rank."""
    values = [value_of(rank) for rank in range(ranks)]
    if backing.shapes == ((),) and key != "step" and isinstance(values[0], torch.Tensor):
        values = [value.reshape(-1) for value in values]
    if not is_elementwise(values[0]):
        if not all(same_value(values[0], value) for value in values[1:]):
            raise UnnamedError(f"each rank has its own {key!r} for {backing.key!r}, which a whole parameter cannot")
        return [values[0]] * len(backing.names)
    chunk = chunk_size(backing.numel, len(values))
    if not all(is_elementwise(v) and v.numel() == chunk and v.dtype == values[0].dtype for v in values):
        raise UnnamedError(f"its {key!r} does not have one value for each element of {backing.key!r}")
    joined = Pieces.across(value_of, ranks)
    if is_inferred and backing.is_flat and len(values) > 1:
        # A small buffer that was taken for a parameter could hide in the padding. Then the zeros begin elsewhere.
        tail = joined.cut(backing.numel - 1, (joined.numel - backing.numel + 1,)).assemble()
        if not tail[0] or tail[1:].any():
            raise UnnamedError(_NEEDS_METADATA)
    return joined.split(backing.shapes)


def _read_gathered(
    path: KeyPath, saved: Mapping[str, Any], slots: Sequence[OptimizedTensor], is_inferred: bool, keep_rank: int
) -> Optimizer:
    """`gather_full_optim_state_dict` numbers the parameters unit by unit, and maps each number to its unit."""
    if keep_rank and saved.get("uncollected_local_ids"):
        raise UnnamedError("it was gathered with the experts of rank 0 only")
    units = saved["param_id_map"]
    entries = [saved["state"].get(position, {}) for position in units]
    known = [
        (unit, name, shape)
        for unit, slot in enumerate(slots)
        for name, shape in zip(slot.backing.names, slot.backing.shapes, strict=True)
    ]
    # State that was gathered from an unflattened unit has lost its shape, so compare counts of elements.
    sizes = [(units[position], _size(entry)) for position, entry in zip(units, entries, strict=True)]
    wanted = [None if None in size else size for size in sizes]
    (chosen,) = _only(assignments([wanted], [(unit, torch.Size(shape).numel()) for unit, _, shape in known]))
    if len(chosen) < len(known) and not is_inferred:
        raise UnnamedError(f"it has {len(chosen)} parameters, and the model has {len(known)}")
    group, state = [], {}
    for entry, (_, name, shape) in zip(entries, (known[at] for at in chosen), strict=True):
        backing = Backing(name, (name,), (shape,))
        group.append(OptimizedTensor(backing))
        if entry:
            state[name] = {key: _split_gathered(key, value, backing) for key, value in entry.items()}
    return Optimizer(path, saved, [group], state)


def _split_gathered(key: str, value: Any, backing: Backing) -> Any:
    is_of_each_rank = isinstance(value, list) and value and all(isinstance(item, torch.Tensor) for item in value)
    values = value if is_of_each_rank else [value]
    return _split(key, values.__getitem__, len(values), backing, is_inferred=False)[0]
