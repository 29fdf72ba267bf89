"""A model in a checkpoint, and how to tell a state dict from the user's other entries."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch

from fs_compat._shards.merge import Shards
from fs_compat._shards.metadata import Layout, is_flat_key
from fs_compat._torch.checkpoint_files import module_versions
from fs_compat.convert import _infer
from fs_compat.convert._tree import KeyPath


@dataclass
class Model:
    path: KeyPath
    saved: Mapping[str, Any]  # rank 0's dict, as it was
    state: dict[str, Any]  # the plain model's, with Pieces for tensors
    layout: Layout | None
    shards: Shards | None = None  # None if the files hold the whole model
    metadata_path: KeyPath | None = None
    per_rank_experts: list[str] = field(default_factory=list)  # names that each rank has its own values for
    per_rank_buffers: list[str] = field(default_factory=list)

    @property
    def was_wrapped(self) -> bool:
        """Whether it was saved from FSDP, as shards or whole."""
        return self.layout is not None or bool(_infer.unit_paths(self.saved))

    def count_units(self) -> int:
        if self.layout:
            return len(self.layout.units)
        return len(_infer.unit_paths(self.saved))

    def count_parameters(self) -> int:
        if self.layout:
            return sum(backing.numel for backing in self.layout.backings)
        # `state` has the shapes, since a model-parallel part that was cut anew keeps the old `saved`.
        return sum(math.prod(self.state[backing.key].shape) for backing in _infer.unflattened_backings(self.saved))

    def shard_sizes(self) -> list[int]:
        """The lengths of the tensors in one rank's `model.parameters()`, if the files hold shards."""
        if not self.shards:
            return []
        return [self.shards.weights[0][key].numel() for key in self.shards.backings]

    def possible_second_names(self) -> list[str]:
        """Modules with no weights, such as decoder.embed, that are called like one with flattened weights."""
        if not self.shards:
            return []
        flattened_modules = set()  # by the last word of their paths
        for backing in self.shards.backings.values():
            for name in backing.names:
                if backing.is_flat and "." in name:
                    flattened_modules.add(name.split(".")[-2])
        modules = list(module_versions(self.state))
        parameters = self.state.keys() - set(self.shards.layout.buffer_names)
        parents = {name.rpartition(".")[0] for name in [*parameters, *modules]}
        suspects = []
        for module in modules:
            last_word = module.rpartition(".")[2]
            if module not in parents and last_word in flattened_modules and not last_word.isdecimal():
                suspects.append(module)
        return suspects


def has_string_keys(value: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def tensors_of(state_dict: Mapping[str, object]) -> dict[str, torch.Tensor]:
    return {key: value for key, value in state_dict.items() if isinstance(value, torch.Tensor)}


def count_elements(state_dict: Mapping[str, object]) -> int:
    return sum(map(torch.numel, tensors_of(state_dict).values()))


def is_state_dict(value: object) -> bool:
    if not has_string_keys(value):
        return False
    names = list(tensors_of(value))
    if any(is_flat_key(name) or name.endswith("_flat_param") for name in names):  # fairscale's, or torch's
        return True
    is_mostly_tensors = 2 * len(names) > len(value)
    has_parameter_names = any("." in name or name in ("weight", "bias") for name in names)
    return is_mostly_tensors and (has_parameter_names or bool(module_versions(value)))
