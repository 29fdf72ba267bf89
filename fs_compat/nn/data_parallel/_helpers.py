"""Small functions that fairscale defined beside its FSDP, and that subclasses import."""

import math
from typing import Any

import torch

from fs_compat.nn.data_parallel._casting import cast_inputs


def cast_floats_to_right_precision(to_fp16: bool, no_grad: bool, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Cast the float32 tensors among the arguments to float16, or the reverse."""
    if to_fp16:
        return cast_inputs(args, kwargs, torch.float32, torch.float16, detach=no_grad)
    return cast_inputs(args, kwargs, torch.float16, torch.float32, detach=no_grad)


def free_storage_(data: torch.Tensor) -> None:
    """Release a tensor's memory, and keep its shape."""
    if data.storage_offset():
        raise AssertionError("this tensor is part of a larger one, which would be freed with it")
    data.untyped_storage().resize_(0)


def alloc_storage_(data: torch.Tensor, size: torch.Size) -> None:
    """Undo `free_storage_`. The values are not initialised."""
    storage = data.untyped_storage()
    needed = math.prod(size) * data.element_size()
    if storage.nbytes() not in (0, needed):
        raise AssertionError("this tensor still has memory, of another size")
    if not storage.nbytes():
        storage.resize_(needed)


def p_assert(cond: object, s: object) -> None:
    if not cond:
        raise AssertionError(s)
