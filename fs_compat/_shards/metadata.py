"""The result of `local_metadata_dict()`: read in every format that fairscale has had, and written in its last."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fs_compat._tables.wrappers import without_wrappers

_FLAT_KEY = re.compile(r"(^|\.)flat_param(_\d+)?$")


class ShardError(ValueError):
    """Per-rank weights or their metadata do not make one model."""


@dataclass(frozen=True)
class Backing:
    """One tensor that was split across the ranks: a unit's flat parameter, or a single parameter."""

    key: str  # in `local_state_dict()`
    names: tuple[str, ...]  # in the plain model's state dict
    shapes: tuple[tuple[int, ...], ...]
    padding: int = field(default=0, compare=False)  # the one thing that differs by rank

    @staticmethod
    def of_parameter(name: str, shape: Sequence[int]) -> "Backing":
        return Backing(name, (name,), (tuple(shape),))

    @property
    def numels(self) -> list[int]:
        return list(map(math.prod, self.shapes))

    @property
    def numel(self) -> int:
        return sum(self.numels)

    @property
    def is_flat(self) -> bool:
        return self.names != (self.key,)


@dataclass(frozen=True)
class UnitLayout:
    """One FSDP instance."""

    path: str
    backings: tuple[Backing, ...]
    ties: tuple[tuple[str, str], ...] = ()  # (owner, alias), as names in the plain model
    is_expert: bool = False  # `no_broadcast_optim_state`
    records_ties: bool = True  # not before 0.3.9


@dataclass(frozen=True)
class Layout:
    """How one rank holds a model. The layouts of one model's ranks compare equal."""

    units: tuple[UnitLayout, ...]
    buffer_names: tuple[str, ...] = ()

    @property
    def backings(self) -> list[Backing]:
        backings: list[Backing] = []
        for unit in self.units:
            backings += unit.backings
        return backings

    @property
    def has_experts(self) -> bool:
        return any(unit.is_expert for unit in self.units)

    @property
    def expert_keys(self) -> set[str]:
        keys: set[str] = set()
        for unit in self.units:
            if unit.is_expert:
                keys.update(backing.key for backing in unit.backings)
        return keys

    def map_backings(self, change: Callable[[Backing], Backing]) -> "Layout":
        units = [replace(unit, backings=tuple(map(change, unit.backings))) for unit in self.units]
        return replace(self, units=tuple(units))


def join_key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_flat_key(key: str) -> bool:
    return _FLAT_KEY.search(key) is not None


def chunk_size(numel: int, world_size: int) -> int:
    """The length of every rank's shard, padding included."""
    return -(-numel // world_size)


def padding_of(numel: int, rank: int, world_size: int) -> int:
    chunk = chunk_size(numel, world_size)
    return min(chunk, max(0, chunk * (rank + 1) - numel))


def is_metadata(value: object) -> bool:
    return isinstance(value, Mapping) and "param_metadata" in value


def write_metadata(layout: Layout) -> dict[str, Any]:
    """One rank's `local_metadata_dict()`."""
    return {"param_metadata": [_write_unit(unit) for unit in layout.units], "buffer_names": list(layout.buffer_names)}


def _write_unit(unit: UnitLayout) -> dict[str, Any]:
    prefix = join_key(unit.path, "")  # fairscale's names start at the unit.
    params = {}
    for backing in unit.backings:
        params[backing.key.removeprefix(prefix)] = {
            "names": [name.removeprefix(prefix) for name in backing.names],
            "shapes": list(map(torch.Size, backing.shapes)),
            "numels": backing.numels,
            "padding": backing.padding,
        }
    ties = []
    for owner, alias in unit.ties:
        ties.append(_swap_attributes(owner.removeprefix(prefix), alias.removeprefix(prefix)))
    return {
        "fsdp_path": unit.path,
        "params": params,
        "no_broadcast_optim_state": unit.is_expert,
        "shared_param_info": ties,
    }


def parse_metadata(metadata: object) -> Layout:
    """Validate one rank's `local_metadata_dict()`."""
    if not isinstance(metadata, Mapping) or not is_metadata(metadata):
        raise ShardError("this is not the result of local_metadata_dict(): it has no 'param_metadata'")
    try:
        units = tuple(map(_parse_unit, metadata["param_metadata"]))
        return Layout(units, tuple(map(without_wrappers, metadata.get("buffer_names", ()))))
    except KeyError as error:
        raise ShardError(f"the metadata is damaged: a unit has no {error}") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ShardError(f"the metadata is damaged: {error}") from error


def _parse_unit(entry: Mapping[str, Any]) -> UnitLayout:
    path = without_wrappers(entry["fsdp_path"])
    params = entry["params"] if "params" in entry else _params_before_0_3_9(entry)
    backings = []
    owned: set[str] = set()
    for key, fields in params.items():
        if fields["names"]:
            backings.append(_parse_backing(path, key, fields))
            owned.update(backings[-1].names)
    ties = []
    for source, target in entry.get("shared_param_info", ()):
        ties.append(_parse_tie(path, source, target, owned))
    return UnitLayout(
        path,
        tuple(backings),
        tuple(ties),
        is_expert=bool(entry.get("no_broadcast_optim_state")),
        records_ties="shared_param_info" in entry,
    )


def _params_before_0_3_9(entry: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    names, shapes, numels = entry["param_names"], entry["param_shapes"], entry["param_numels"]
    paddings = entry["num_padded"]
    if entry["is_flat"] and names:
        return {"flat_param_0": {"names": names, "shapes": shapes, "numels": numels, "padding": paddings[0]}}
    params = {}
    for name, shape, numel, padding in zip(names, shapes, numels, paddings, strict=True):
        params[name] = {"names": [name], "shapes": [shape], "numels": [numel], "padding": padding}
    return params


def _parse_backing(path: str, key: str, fields: Mapping[str, Any]) -> Backing:
    shapes, numels = tuple(map(tuple, fields["shapes"])), tuple(fields["numels"])
    return _backing(path, key, tuple(fields["names"]), shapes, numels, int(fields["padding"]))


@functools.lru_cache(maxsize=4096)  # Hundreds of ranks repeat the same description.
def _backing(
    path: str,
    key: str,
    names: tuple[str, ...],
    shapes: tuple[tuple[int, ...], ...],
    numels: tuple[int, ...],
    padding: int,
) -> Backing:
    plain_names = tuple(join_key(path, without_wrappers(name)) for name in names)
    backing = Backing(modern_key(join_key(path, key)), plain_names, shapes, padding)
    if len(names) != len(shapes) or backing.numels != list(numels):
        raise ValueError(f"the names, shapes and sizes of {backing.key!r} disagree")
    for size in itertools.chain([padding], *shapes):
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"{backing.key!r} has an impossible size")
    return backing


def modern_key(key: str) -> str:
    """Clean a key of `local_state_dict()`. Up to 0.3.7 the flat parameter had no number."""
    key = without_wrappers(key)
    if key.rpartition(".")[2] == "flat_param":
        return f"{key}_0"
    return key


def _swap_attributes(first: str, second: str) -> tuple[str, str]:
    """fairscale records a tie with the attribute names exchanged: `b.y = a.x` becomes ("a.y", "b.x")."""
    (first_module, _, first_name), (second_module, _, second_name) = first.rpartition("."), second.rpartition(".")
    return join_key(first_module, second_name), join_key(second_module, first_name)


def _parse_tie(path: str, source: str, target: str, owned: set[str]) -> tuple[str, str]:
    for pair in (_swap_attributes(source, target), (source, target)):
        owner, alias = (join_key(path, without_wrappers(name)) for name in pair)
        if owner in owned and alias not in owned:
            return owner, alias
    raise ValueError(f"{target!r} is tied to {source!r}, which its unit does not hold")
