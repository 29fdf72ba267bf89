"""Cross entropy over logits whose last dimension is split among the model-parallel ranks."""

from typing import Any

import torch
import torch.distributed as dist

from fs_compat.nn.model_parallel.initialize import get_model_parallel_group


class _CrossEntropy(torch.autograd.Function):
    """By hand, so that backward keeps one tensor of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        group, width = get_model_parallel_group(), logits.shape[-1]

        def over_ranks(values: torch.Tensor, operation: Any = dist.ReduceOp.SUM) -> torch.Tensor:
            values = values.contiguous()
            if group.size() > 1:
                dist.all_reduce(values, operation, group)
            return values

        logits -= over_ranks(logits.amax(-1, keepdim=True), dist.ReduceOp.MAX)
        column = target.long().reshape(*logits.shape[:-1], 1) - group.rank() * width
        is_here = (column >= 0) & (column < width)
        column = column * is_here
        chosen = over_ranks(logits.gather(-1, column).masked_fill_(~is_here, 0))
        probabilities = logits.exp()
        total = over_ranks(probabilities.sum(-1, keepdim=True))
        ctx.save_for_backward(probabilities.div_(total), column, is_here)
        return (total.log() - chosen).reshape(target.shape).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        probabilities, column, is_here = ctx.saved_tensors
        probabilities.scatter_add_(-1, column, -is_here.to(probabilities.dtype))
        return probabilities.mul_(gradient.reshape(column.shape)), None


def vocab_parallel_cross_entropy(vocab_parallel_logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Return the loss of each target. As in fairscale, each row of the logits has its maximum subtracted in place."""
    if target.numel() != vocab_parallel_logits.shape[:-1].numel():
        shapes = f"{tuple(vocab_parallel_logits.shape)} and targets of shape {tuple(target.shape)}"
        raise ValueError(f"There must be one target for each row of logits, but got logits of shape {shapes}.")
    loss: torch.Tensor = _CrossEntropy.apply(vocab_parallel_logits, target)  # type: ignore[no-untyped-call]
    return loss
