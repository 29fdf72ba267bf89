"""Move tensors into and out of the model-parallel region. Each mapping's backward is another one's forward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fs_compat.nn.model_parallel.initialize import get_model_parallel_group as get_model_parallel_group
from fs_compat.nn.model_parallel.utils import split_tensor_along_last_dim as split_tensor_along_last_dim

_Step = Callable[[torch.Tensor, dist.ProcessGroup], torch.Tensor]


def _keep(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return tensor


def _sum(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)  # Autograd may hand one gradient to several branches.
    dist.all_reduce(total, group=group)
    return total


def _sum_in_place(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    if not tensor.is_contiguous():
        return tensor.copy_(_sum(tensor, group))
    dist.all_reduce(tensor, group=group)
    return tensor


def _own_part(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return split_tensor_along_last_dim(tensor, group.size())[group.rank()].contiguous()


def _join(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    parts = tensor.new_empty(group.size(), *tensor.shape).unbind()
    dist.all_gather(list(parts), tensor.contiguous(), group=group)
    return torch.cat(parts, -1)


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forward: _Step, backward: _Step, group: Any) -> torch.Tensor:
        ctx.step, ctx.group = backward, group
        if forward is _sum_in_place:
            ctx.mark_dirty(tensor)
        return forward(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return ctx.step(gradient, ctx.group), None, None, None


def _map(tensor: torch.Tensor, forward: _Step, backward: _Step) -> torch.Tensor:
    group = get_model_parallel_group()
    apply: Callable[..., torch.Tensor] = _Mapping.apply
    return tensor if group.size() == 1 else apply(tensor, forward, backward, group)


def copy_to_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """Pass the tensor on, and sum its gradient over the ranks."""
    return _map(input_, _keep, _sum)


def reduce_from_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """Sum the tensor over the ranks, in place."""
    return _map(input_, _sum_in_place, _keep)


def scatter_to_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """Keep this rank's part of the last dimension."""
    return _map(input_, _own_part, _join)


def gather_from_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """Join the ranks' tensors along the last dimension."""
    return _map(input_, _join, _own_part)
