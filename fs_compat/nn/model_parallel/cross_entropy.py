"""Cross entropy over logits whose last dimension is split among the model-parallel ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from fs_compat.nn.model_parallel.initialize import (
    get_model_parallel_group,
    get_model_parallel_rank,
    get_model_parallel_world_size,
)
from fs_compat.nn.model_parallel.utils import VocabUtility as VocabUtility


def _over_ranks(values: torch.Tensor, operation: str) -> torch.Tensor:
    values = values.contiguous()
    if get_model_parallel_world_size() > 1:
        group = get_model_parallel_group()
        dist.all_reduce(values, getattr(dist.ReduceOp, operation), group)
    return values


class _CrossEntropy(torch.autograd.Function):
    """By hand, so that backward keeps one tensor of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, target: torch.Tensor) -> Any:
        width = logits.shape[-1]
        logits -= _over_ranks(logits.amax(-1, keepdim=True), "MAX")
        column = target.long().reshape(*logits.shape[:-1], 1)
        column = column - get_model_parallel_rank() * width
        is_here = (column >= 0) & (column < width)
        column = column * is_here
        chosen = logits.gather(-1, column).masked_fill_(~is_here, 0)
        chosen = _over_ranks(chosen, "SUM")
        probabilities = logits.exp()
        total = _over_ranks(probabilities.sum(-1, keepdim=True), "SUM")
        ctx.save_for_backward(probabilities.div_(total), column, is_here)
        return (total.log() - chosen).reshape(target.shape).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        probabilities, column, is_here = ctx.saved_tensors
        ones = is_here.to(probabilities.dtype)
        probabilities.scatter_add_(-1, column, -ones)
        return probabilities.mul_(gradient.reshape(column.shape)), None


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: torch.Tensor,
    target: torch.Tensor,
) -> torch.Tensor:
    """Return the loss of each target.

    Each row of the logits has its maximum subtracted in place.
    """
    rows = vocab_parallel_logits.shape[:-1].numel()
    if target.numel() != rows:
        raise ValueError(f"Got {target.numel()} targets for {rows} rows.")
    return _CrossEntropy.apply(vocab_parallel_logits, target)  # type: ignore
