"""The older path of `internal.params`."""

from fs_compat.internal.params import Workhandle, calc_grad_norm, get_global_rank, recursive_copy_to_device
from fs_compat.optim.utils import broadcast_object

__all__ = ["Workhandle", "broadcast_object", "calc_grad_norm", "get_global_rank", "recursive_copy_to_device"]
