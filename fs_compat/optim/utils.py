"""Helpers at the path that they had up to fairscale 0.3.6."""

from typing import Any

import torch
import torch.distributed as dist

from fs_compat._containers import put_tensors, take_tensors
from fs_compat.internal.params import calc_grad_norm, get_global_rank, recursive_copy_to_device

__all__ = ["broadcast_object", "calc_grad_norm", "get_global_rank", "recursive_copy_to_device"]

_CPU = torch.device("cpu")


def broadcast_object(obj: Any, src_rank: int, group: Any = None, dist_device: torch.device = _CPU) -> Any:
    """Return the object of the global rank `src_rank`. The other ranks get its tensors on `dist_device`."""
    if dist.get_rank() == src_rank:
        dist.broadcast_object_list([_on(_CPU, obj)], src_rank, group, dist_device)
        return obj
    box = [None]
    dist.broadcast_object_list(box, src_rank, group, dist_device)
    return _on(dist_device, box[0])


def _on(device: torch.device, obj: Any) -> Any:
    tensors, outline = take_tensors(obj)
    return put_tensors([tensor.to(device) for tensor in tensors], outline)
