"""Send tokens to the ranks that hold their experts, and bring the results back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fs_compat._messages import warn_once
from fs_compat._torch.experts import IGNORE_LIST, all_to_all, running_ddp

__all__ = ["Base", "MOELayer"]

Base = nn.Module


class MOELayer(Base):
    """A mixture of experts, of which each rank holds its own. After a forward, `l_aux` is the gate's balancing loss.

    Args:
        gate: Gives what `Top2Gate` does, for the experts of all ranks in the order of the ranks.
        experts: This rank's expert, or a `ModuleList` of them. Each gets a tensor of (ranks, 1, slots, features).
        group: The ranks that share the experts; all of them by default. Their inputs must have one shape.
    """

    def __init__(self, gate: nn.Module, experts: nn.Module, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        if group is None and not dist.is_initialized():
            raise ValueError("MOELayer needs a process group. Call torch.distributed.init_process_group first.")
        self.gate = gate
        # A subclass of ModuleList may have a forward, and is one expert.
        self.experts = experts if type(experts) is nn.ModuleList else nn.ModuleList([experts])
        self.group: Any = dist.group.WORLD if group is None else group
        self.world_size = dist.get_world_size(self.group)
        self.num_local_experts = len(self.experts)
        self._has_checked_ddp = False
        for parameter in self.experts.parameters():
            vars(parameter)["expert"] = True  # Trainers look for this, to leave the gradient on its rank.

    def forward(self, *input: Tensor, **kwargs: object) -> Tensor:
        self._check_input(input)
        if not torch.compiler.is_compiling():
            self._warn_if_ddp_shares_experts()
        features = input[0].shape[-1]
        tokens = input[0].reshape(-1, features)
        self.l_aux, weights, routes = self.gate(tokens)
        all_experts = self.world_size * self.num_local_experts
        if routes.shape[1] != all_experts:
            raise RuntimeError(
                f"The gate chooses among {routes.shape[1]} experts, but there are {all_experts}:"
                f" {self.num_local_experts} on each of {self.world_size} rank(s)."
            )

        # t is the token, e the expert, s its slot, and f the feature.
        sent = torch.einsum("tes,tf->esf", routes.to(tokens.dtype), tokens)
        received = all_to_all(sent, self.group).reshape(self.world_size, self.num_local_experts, -1, features)
        results = [expert(share) for expert, share in zip(self.experts, received.split(1, dim=1), strict=True)]
        returned = all_to_all(torch.cat(results, dim=1), self.group).reshape(all_experts, -1, features)
        return torch.einsum("tes,esf->tf", weights, returned).reshape(input[0].shape)

    def _check_input(self, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) != 1:
            raise AssertionError(f"MOELayer takes one tensor, by position, and got {len(inputs)}.")
        shape = tuple(inputs[0].shape)
        if len(shape) != 3:
            raise AssertionError(f"MOELayer takes a tensor of (sequences, tokens, features), not of shape {shape}.")
        if shape[0] % self.num_local_experts:
            raise AssertionError(
                f"The number of sequences, {shape[0]}, must be a multiple of this rank's {self.num_local_experts}"
                " experts."
            )

    def _warn_if_ddp_shares_experts(self) -> None:
        """Only the user can prevent it: DDP reads its exceptions from the root module, when it is built."""
        if self._has_checked_ddp or (ddp := running_ddp()) is None:
            return
        self._has_checked_ddp = True
        in_both = set(dist.get_process_group_ranks(ddp.process_group)) & set(dist.get_process_group_ranks(self.group))
        if len(in_both) < 2:  # DDP joins only true replicas of these experts.
            return
        own = set(self.experts.parameters())
        for name, parameter in ddp.module.named_parameters():
            if parameter in own and name not in ddp.parameters_to_ignore:
                warn_once(
                    "DistributedDataParallel overwrites every rank's experts with the first rank's, and averages their"
                    " gradients, as it did on fairscale. To keep them apart, list the names of their parameters and"
                    f" buffers in `model.{IGNORE_LIST}` before you wrap the model."
                )
                return
