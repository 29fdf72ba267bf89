"""The older path of `internal.params`."""

from fs_compat.internal.params import calc_grad_norm, get_global_rank, recursive_copy_to_device

__all__ = ["calc_grad_norm", "get_global_rank", "recursive_copy_to_device"]
