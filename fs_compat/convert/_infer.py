"""The layouts that a full state dict may have had, for an optimizer that was saved without metadata.

A buffer looks like a parameter here, so the caller must check a layout against the optimizer's own sizes.
"""

from collections.abc import Mapping

import torch

from fs_compat._shards.metadata import Backing, join_key
from fs_compat._shards.pieces import fingerprint, looks_constant, same_bits
from fs_compat._tables.wrappers import FSDP_CHILD, without_wrappers
from fs_compat._torch.checkpoint_files import module_versions

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # the buffers that their names give away


def unit_paths(state_dict: Mapping[str, object]) -> list[str]:
    """The wrappers' names are taken out of the keys, but stay in the record of module versions."""
    paths = [without_wrappers(path) for path in module_versions(state_dict) if path.endswith(FSDP_CHILD)]
    return list(dict.fromkeys(paths))


def unflattened_backings(state_dict: Mapping[str, object]) -> list[Backing]:
    backings = []
    seen: dict[bytes, torch.Tensor] = {}
    for key, value in state_dict.items():
        if not isinstance(value, torch.Tensor) or not value.is_floating_point() or key.endswith(STATISTICS):
            continue
        earlier = seen.setdefault(fingerprint(value), value)
        is_tied = earlier is not value and not looks_constant(value) and same_bits(earlier, value)
        if not is_tied:
            backings.append(Backing.of_parameter(without_wrappers(key), value.shape))
    return backings


def flattened_backings(state_dict: Mapping[str, object]) -> list[Backing]:
    shapes_in: dict[str, dict[str, tuple[int, ...]]] = {path: {} for path in ["", *unit_paths(state_dict)]}
    for parameter in unflattened_backings(state_dict):
        path = parameter.key.rpartition(".")[0]
        while path not in shapes_in:  # It belongs to the innermost unit around it.
            path = path.rpartition(".")[0]
        shapes_in[path][parameter.key] = parameter.shapes[0]
    backings = []
    for path, shapes in shapes_in.items():
        if shapes:
            backings.append(Backing(join_key(path, "flat_param_0"), tuple(shapes), tuple(shapes.values())))
    return backings
