"""torch's gradient scaler, with a seam where ranks can agree on an overflow."""

import torch
import torch.cuda.amp

from fs_compat._torch.support import private

new_optimizer_record = private("torch.amp.grad_scaler", "_refresh_per_optimizer_state")
private("torch.amp", "GradScaler._unscale_grads_")  # If torch renamed it, ranks would silently stop agreeing.


class AgreeingScaler(torch.cuda.amp.GradScaler):
    """Also unscales fp16 gradients. The base class is fairscale's, since trainers test for it with isinstance."""

    def _agree(self, optimizer: torch.optim.Optimizer, overflow: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool = True,
    ) -> dict[torch.device, torch.Tensor]:
        overflow = torch.zeros_like(found_inf)  # A rank with no gradients must take part too.
        for found in super()._unscale_grads_(optimizer, inv_scale, found_inf, True).values():
            overflow = torch.maximum(overflow, found.to(overflow.device))
        return {overflow.device: self._agree(optimizer, overflow)}
