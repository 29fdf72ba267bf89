"""Move tensors into and out of the model-parallel region. Each mapping's backward is another one's forward."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from fs_compat._messages import warn_once
from fs_compat._torch.shared_gradients import is_shared
from fs_compat.nn.model_parallel.initialize import get_model_parallel_group as get_model_parallel_group
from fs_compat.nn.model_parallel.initialize import get_model_parallel_world_size
from fs_compat.nn.model_parallel.utils import split_tensor_along_last_dim as split_tensor_along_last_dim


def _unchanged(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return tensor


def _summed(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    # A copy, since autograd may hand one gradient to several branches.
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _summed_in_place(
    tensor: torch.Tensor,
    group: dist.ProcessGroup,
) -> torch.Tensor:
    if not tensor.is_contiguous():
        return tensor.copy_(_summed(tensor, group))
    dist.all_reduce(tensor, group=group)
    return tensor


def _own_part(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    parts = split_tensor_along_last_dim(tensor, group.size())
    return parts[group.rank()].contiguous()


def _joined(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    parts = tensor.new_empty(group.size(), *tensor.shape).unbind()
    dist.all_gather(list(parts), tensor.contiguous(), group=group)
    return torch.cat(parts, -1)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, forward: Any, backward: Any) -> Any:
        ctx.step, ctx.group = backward, get_model_parallel_group()
        if forward is _summed_in_place:
            ctx.mark_dirty(tensor)
        return forward(tensor, ctx.group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if ctx.step is _summed and is_shared(gradient):
            warn_once(
                "copy_to_model_parallel_region sums only its own input's gradient over the ranks. fairscale also summed"
                " that of the tensor to which its result was added, so results will differ from a run there."
            )
        return ctx.step(gradient, ctx.group), None, None


def _collect(input_: torch.Tensor, *steps: Any) -> torch.Tensor:
    """`steps` are what happens in the forward and in the backward pass."""
    if get_model_parallel_world_size() == 1:
        return input_
    return _Collective.apply(input_, *steps)  # type: ignore


def copy_to_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """Pass the tensor on, and sum its gradient over the ranks."""
    return _collect(input_, _unchanged, _summed)


def reduce_from_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """Sum the tensor over the ranks, in place."""
    return _collect(input_, _summed_in_place, _unchanged)


def scatter_to_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """Keep this rank's part of the last dimension."""
    return _collect(input_, _own_part, _joined)


def gather_from_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """Join the ranks' tensors along the last dimension."""
    return _collect(input_, _joined, _own_part)
