"""The older path of `internal.containers`."""

from fs_compat.internal.containers import (
    apply_to_tensors,
    apply_to_type,
    pack_kwargs,
    split_non_tensors,
    unpack_kwargs,
    unpack_non_tensors,
)

__all__ = [
    "apply_to_tensors",
    "apply_to_type",
    "pack_kwargs",
    "split_non_tensors",
    "unpack_kwargs",
    "unpack_non_tensors",
]
