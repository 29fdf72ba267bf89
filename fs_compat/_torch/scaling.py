"""torch's gradient scaler, with a seam where ranks can agree on an overflow."""

from typing import Any

import torch
import torch.cuda.amp

from fs_compat._torch.support import private

new_optimizer_record = private("torch.amp.grad_scaler", "_refresh_per_optimizer_state")
private("torch.amp", "GradScaler._unscale_grads_")  # If torch renamed it, ranks would silently stop agreeing.


def has_gradients_on_cpu(optimizer: torch.optim.Optimizer) -> bool:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.is_cpu:
                return True
    return False


def _move_scale_to_cpu(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    """A fused optimizer would copy what the scaler hands it, and read that without waiting for the copies."""
    for name in ("grad_scale", "found_inf"):
        if torch.is_tensor(value := getattr(optimizer, name, None)):
            setattr(optimizer, name, value.cpu())


class AgreeingScaler(torch.cuda.amp.GradScaler):
    """Also unscales fp16 gradients. The base class is fairscale's, since trainers test for it with isinstance."""

    def _agree(self, optimizer: torch.optim.Optimizer, overflow: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        if not (getattr(optimizer, "_step_supports_amp_scaling", False) and has_gradients_on_cpu(optimizer)):
            return super().step(optimizer, *args, **kwargs)
        with optimizer.register_step_pre_hook(_move_scale_to_cpu):
            return super().step(optimizer, *args, **kwargs)

    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool = True,
    ) -> dict[torch.device, torch.Tensor]:
        overflow = torch.zeros_like(found_inf)  # A rank with no gradients must take part too.
        if has_gradients_on_cpu(optimizer):
            # torch would copy these two to the CPU, and read them without waiting for the copies.
            inv_scale, found_inf = inv_scale.cpu(), found_inf.cpu()
        for found in super()._unscale_grads_(optimizer, inv_scale, found_inf, True).values():
            overflow = torch.maximum(overflow, found.to(overflow.device))
        return {overflow.device: self._agree(optimizer, overflow)}
