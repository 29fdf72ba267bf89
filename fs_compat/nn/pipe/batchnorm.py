"""BatchNorm whose running statistics are those of whole batches, though it sees only micro-batches."""

import functools
from typing import TypeVar, cast

import torch
from torch import nn

from fs_compat._torch.recomputation import BatchNorm
from fs_compat.nn import checkpoint as wrapper
from fs_compat.nn._exports import lazy_exports
from fs_compat.nn.pipe import _differences
from fs_compat.nn.pipe.checkpoint import is_recomputing

__all__ = ["DeferredBatchNorm"]

_Module = TypeVar("_Module", bound=nn.Module)


class DeferredBatchNorm(BatchNorm):
    """Normalizes each micro-batch by itself, and moves the running statistics after every `chunks` of them.

    As on fairscale, the running variance is the biased one, and a batch with fewer micro-batches is completed by the
    next batch's.
    """

    sum: torch.Tensor
    sum_squares: torch.Tensor
    running_mean: torch.Tensor
    running_var: torch.Tensor
    num_batches_tracked: torch.Tensor

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True, chunks: int = 1
    ) -> None:
        super().__init__(num_features, eps, momentum, affine)
        for name in ("sum", "sum_squares"):
            self.register_buffer(name, torch.zeros(num_features))
        self.chunks = chunks
        self.tracked = 0  # The micro-batches in the sums.
        self.counter = 0  # The values of each channel in them.

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        normalize = functools.partial(nn.functional.batch_norm, weight=self.weight, bias=self.bias, eps=self.eps)
        if not self.training:
            return normalize(input, self.running_mean, self.running_var)
        if wrapper.is_recomputing():
            _differences.statistics_move_once()
        elif not is_recomputing():
            self._add_to_sums(input.detach())
            if self.tracked == self.chunks:
                self._move_statistics()
        return normalize(input, None, None, training=True)

    def _add_to_sums(self, values: torch.Tensor) -> None:
        all_but_channels = [0, *range(2, values.dim())]
        self.sum.add_(values.sum(all_but_channels))
        self.sum_squares.add_(values.pow(2).sum(all_but_channels))
        self.counter += values.numel() // values.shape[1]
        self.tracked += 1

    def _move_statistics(self) -> None:
        self.num_batches_tracked.add_(1)
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        mean = self.sum / self.counter
        variance = self.sum_squares / self.counter - mean.pow(2)
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            running.mul_(1 - share).add_(latest * share)  # lerp_ would round differently.
        for total in (self.sum, self.sum_squares):
            total.zero_()
        self.tracked = self.counter = 0

    @classmethod
    def convert_deferred_batch_norm(cls, module: _Module, chunks: int = 1) -> _Module:
        """Replace each BatchNorm in `module` that has running statistics with one of these, on the same tensors."""
        if isinstance(module, DeferredBatchNorm) and module.chunks == chunks:
            return module
        converted: nn.Module = module
        if isinstance(module, BatchNorm) and module.track_running_stats:
            converted = DeferredBatchNorm(module.num_features, module.eps, module.momentum, module.affine, chunks)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(converted, name, getattr(module, name))
        for name, child in module.named_children():
            converted.add_module(name, cls.convert_deferred_batch_norm(child, chunks))
        return cast(_Module, converted)


__getattr__, __dir__ = lazy_exports(__name__)
