"""The layouts that a full state dict may have had, for an optimizer that was saved without metadata.

A buffer looks like a parameter here, so the caller must check a layout against the optimizer's own sizes.
"""

from collections.abc import Mapping
from typing import Any

import torch

from fs_compat._shards.metadata import Backing, join_key
from fs_compat._shards.pieces import fingerprint, looks_constant, same_bits
from fs_compat._tables.wrappers import FSDP_CHILD, without_wrappers
from fs_compat._torch.checkpoint_files import module_versions
from fs_compat.convert._models import STATISTICS


def unit_paths(state_dict: Mapping[str, Any]) -> list[str]:
    """The wrappers' names are taken out of the keys, but stay in the record of module versions."""
    prefixes = [prefix for prefix in module_versions(state_dict) if prefix.endswith(FSDP_CHILD)]
    return list(dict.fromkeys(without_wrappers(prefix) for prefix in prefixes))


def unflattened_backings(state_dict: Mapping[str, Any]) -> list[Backing]:
    backings = []
    seen: dict[bytes, torch.Tensor] = {}
    for key, value in state_dict.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point() and not key.endswith(STATISTICS):
            twin = seen.setdefault(fingerprint(value), value)
            if twin is value or looks_constant(value) or not same_bits(twin, value):  # otherwise a tied name
                backings.append(Backing(without_wrappers(key), (without_wrappers(key),), (tuple(value.shape),)))
    return backings


def flattened_backings(state_dict: Mapping[str, Any]) -> list[Backing]:
    units: dict[str, list[Backing]] = {path: [] for path in ["", *unit_paths(state_dict)]}
    for parameter in unflattened_backings(state_dict):
        path = parameter.key.rpartition(".")[0]
        while path not in units:
            path = path.rpartition(".")[0]
        units[path].append(parameter)
    return [
        Backing(join_key(path, "flat_param_0"), tuple(p.key for p in held), tuple(p.shapes[0] for p in held))
        for path, held in units.items()
        if held
    ]
