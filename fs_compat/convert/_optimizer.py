"""An optimizer in a checkpoint, and how to tell its state from the user's other entries."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from fs_compat._shards.metadata import Backing
from fs_compat.convert._tree import KeyPath

SavedOptimizer = Mapping[str, Any]  # the result of `optimizer.state_dict()`
ParameterKey = int | str  # how that refers to a parameter: nearly always by its position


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
    saved: SavedOptimizer  # rank 0's dict, as it was
    groups: list[list[OptimizedTensor]]
    state: dict[str, dict[str, Any]]  # by parameter name, with Pieces for what has the parameter's shape
    keeps_keys: bool = False  # It was never sharded, so it goes back to the same optimizer.
    model_order: Sequence[str] = ()  # If given, each group lists its names in this order.

    @property
    def was_gathered(self) -> bool:
        return is_gathered(self.saved)

    def keyed_tensors(self) -> Iterator[tuple[ParameterKey, OptimizedTensor]]:
        """Each tensor, with its key in `saved`. Not for a gathered state, whose groups list units."""
        for saved_group, group in zip(self.saved["param_groups"], self.groups, strict=True):
            yield from zip(saved_group["params"], group, strict=True)

    def merged(self) -> dict[str, Any]:
        """The state dict to write."""
        if self.keeps_keys:
            return self._by_saved_key()
        return self._by_name()

    def _by_saved_key(self) -> dict[str, Any]:
        state = {}
        for key, tensor in self.keyed_tensors():
            if tensor.backing.key in self.state:
                state[key] = self.state[tensor.backing.key]
        return {**self.saved, "state": state}

    def _by_name(self) -> dict[str, Any]:
        position = {name: index for index, name in enumerate(self.model_order)}
        groups = []
        for saved_group, group in zip(self.saved["param_groups"], self.groups, strict=True):
            names = sorted(names_in(group), key=lambda name: position.get(name, 0))
            groups.append({**saved_group, "params": names})
            if "param_names" in saved_group:
                groups[-1]["param_names"] = list(names)
        state = {}
        for name, entry in self.state.items():
            state[name] = {key: _for_todays_torch(key, value) for key, value in entry.items()}
        merged = {**self.saved, "state": state, "param_groups": groups}
        for fairscales_key in ("param_id_map", "uncollected_local_ids"):
            merged.pop(fairscales_key, None)
        return merged


def names_in(group: Sequence[OptimizedTensor]) -> list[str]:
    """The parameters' names in the plain model. A flat parameter stands for several."""
    names: list[str] = []
    for tensor in group:
        names += tensor.backing.names
    return names


def _for_todays_torch(key: str, value: object) -> object:
    if key == "step" and isinstance(value, int | float):
        return torch.tensor(float(value))
    if isinstance(value, torch.Tensor):
        return value.clone()  # A flat parameter's names must not share one counter: the optimizer adds to it in place.
    return value


def is_optimizer(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    state, groups = value.get("state"), value.get("param_groups")
    if not isinstance(state, Mapping) or not isinstance(groups, list):
        return False
    for group in groups:
        if not isinstance(group, Mapping) or not isinstance(group.get("params"), list):
            return False
    return all(isinstance(entry, Mapping) for entry in state.values())


def is_gathered(saved: SavedOptimizer) -> bool:
    """Whether it came from fairscale's `gather_full_optim_state_dict`, and not from one rank's optimizer."""
    return "param_id_map" in saved


def parameter_keys(saved: SavedOptimizer) -> list[Any]:
    keys = []
    for group in saved["param_groups"]:
        keys += group["params"]
    return keys


def is_elementwise(value: object) -> TypeGuard[torch.Tensor]:
    """Whether a piece of state has a value for each element of its parameter, unlike a count of steps."""
    return isinstance(value, torch.Tensor) and value.dim() > 0
