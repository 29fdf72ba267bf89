"""Gradient scalers for ranks that each see only part of the gradient."""

from typing import Any

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from fs_compat._messages import warn_once
from fs_compat._torch.scaling import AgreeingScaler, has_gradients_on_cpu, new_optimizer_record
from fs_compat.nn._exports import lazy_exports

__all__ = ["GradScaler", "OptState", "ShardedGradScaler"]

_refresh_per_optimizer_state = new_optimizer_record  # A scaler that fairscale pickled names this.


class _Scaler(AgreeingScaler):
    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if enabled and device == "cpu":
            warn_once(
                "There is no GPU, and the gradient scaler works on the CPU. fairscale's turned itself off;"
                " pass enabled=False for that."
            )
        torch.amp.GradScaler.__init__(self, device, init_scale, growth_factor, backoff_factor, growth_interval, enabled)

    def _warn_if_overruled(self, overflow: torch.Tensor, anywhere: torch.Tensor) -> None:
        if anywhere != overflow:
            warn_once(
                f"{type(self).__name__} skips this step on every rank, since one overflowed. fairscale's skipped it"
                " only there, so results will differ from a run on fairscale."
            )


class GradScaler(_Scaler):
    """torch's scaler, which also takes fp16 gradients. Where they are sharded, all ranks skip a step together."""

    def _agree(self, optimizer: Optimizer, overflow: torch.Tensor) -> torch.Tensor:
        if (group := getattr(optimizer, "process_group", None)) is not None:  # OSS, which is slow to import.
            anywhere = _on_any_rank(overflow, group)
        elif _has_shards(optimizer):
            anywhere = _on_any_rank(overflow, None)
        else:
            return overflow
        self._warn_if_overruled(overflow, anywhere)
        return anywhere


class ShardedGradScaler(_Scaler):
    """A scaler with which an overflow on one rank of `process_group` skips the step on all."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self.group = process_group

    def _agree(self, optimizer: Optimizer, overflow: torch.Tensor) -> torch.Tensor:
        anywhere = _on_any_rank(overflow, self.group)
        if torch.cuda.is_available() and has_gradients_on_cpu(optimizer):  # Elsewhere fairscale's ranks agreed too.
            self._warn_if_overruled(overflow, anywhere)
        return anywhere


def _has_shards(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if getattr(parameter, "_is_sharded", False):
                return True
    return False


def _on_any_rank(overflow: torch.Tensor, group: "dist.ProcessGroup | None") -> torch.Tensor:
    if not dist.is_initialized():
        return overflow
    needs_gpu = overflow.is_cpu and dist.get_backend(group) == dist.Backend.NCCL
    shared = overflow.cuda() if needs_gpu else overflow.clone()
    dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    return shared.to(overflow.device)


__getattr__, __dir__ = lazy_exports(__name__, __all__)
