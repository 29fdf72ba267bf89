"""fairscale's sharded optimizer, on torch's ZeroRedundancyOptimizer."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import SGD, AdamW, Optimizer

from fs_compat._messages import warn_once
from fs_compat._torch.zero import PartitionedOptimizer
from fs_compat.internal.params import calc_grad_norm, recursive_copy_to_device
from fs_compat.nn._exports import lazy_exports

__all__ = ["OSS"]


class OSS(PartitionedOptimizer):
    """Each rank keeps the state of its share of the parameters, updates them, and sends them to the others.

    Args:
        optim: The class of the optimizer to shard. Other keywords go to it, and the instance is `self.optim`.
        group: The ranks that share the state; all of them by default.
        broadcast_buffer_size: Ignored, as in fairscale.
        broadcast_fp16: Round the parameters to fp16 to send them.
        force_broadcast_object: Ignored: state always travels the way that this chose.
    """

    def __init__(
        self,
        params: Any,
        optim: type[Optimizer] = SGD,
        group: Any = None,
        broadcast_buffer_size: int = -1,
        broadcast_fp16: bool = False,
        force_broadcast_object: bool = False,
        **default: Any,
    ) -> None:
        if not dist.is_initialized():
            raise ValueError("OSS needs a process group. Call torch.distributed.init_process_group first.")
        if dist.get_rank(group) < 0:
            raise ValueError(f"Rank {dist.get_rank()} is not in the group given to OSS. Build it on the members only.")
        super().__init__(params, optim, group, _constructor_options(optim, default))
        self.group = self.process_group
        self.backend = dist.get_backend(self.group)
        self.broadcast_fp16 = broadcast_fp16
        self.force_broadcast_object = force_broadcast_object
        self._first_clipped: set[torch.Tensor] | None = None

    @property
    def in_super_constructor(self) -> bool:
        return not self.initialized

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, and share it out. Call it on every rank."""
        super().add_param_group(param_group)
        self._first_clipped = None
        if self.initialized:
            self.refresh_trainable()

    def clip_grad_norm(
        self, max_norm: float, norm_type: float = 2.0, filter_params_fn: Callable[[Any], Any] | None = None
    ) -> torch.Tensor:
        """Clip the gradients that this rank owns by the norm of all ranks' together, and return that norm.

        As in fairscale the norm spans the whole job, not only `group`, so that it covers model-parallel ranks.
        `filter_params_fn` chooses which of this rank's parameters count.
        """
        owners, power = self._owner_of_each(), float(norm_type)
        owned = []
        for parameter, owner in owners.items():
            if owner == self.rank and parameter.grad is not None:
                owned.append(parameter)
        owned.sort(key=torch.numel)  # fairscale's order, which decides the last bits of the norm.
        self._compare_with_first_clip(owned)
        # A rank with no gradients must send the same dtype as the others.
        trainable = [parameter for parameter in owners if parameter.requires_grad]
        example = (trainable or list(owners))[0]
        counted = filter_params_fn(owned) if filter_params_fn else owned
        norm = calc_grad_norm(counted, power).to(example.device, example.dtype)
        if power == math.inf:
            dist.all_reduce(norm, dist.ReduceOp.MAX)
        else:
            norm = norm**power
            dist.all_reduce(norm)
            norm = norm ** (1 / power)
        factor = torch.full_like(norm, float(max_norm)) / (norm + 1e-6)
        if factor < 1:
            for parameter in owned:
                if parameter.grad is not None:
                    parameter.grad.detach().mul_(factor.to(parameter.device))
        return norm

    def _compare_with_first_clip(self, owned: list[torch.Tensor]) -> None:
        if self._first_clipped is None:
            self._first_clipped = set(owned)
        elif not self._first_clipped.issuperset(owned):
            warn_once(
                "OSS.clip_grad_norm counts every gradient. fairscale left out the parameters that had none at the first"
                " call, so results will differ from a run there."
            )

    def consolidate_state_dict(self, recipient_rank: int = 0) -> None:
        """Gather the state on one rank of the group, or with -1 on all. Call it on every rank."""
        if not -1 <= recipient_rank < self.world_size:
            raise ValueError(f"recipient_rank is {recipient_rank}, but the group has {self.world_size} ranks.")
        own = recursive_copy_to_device(self._own_state(), False, torch.device("cpu"))
        self._gather_state(own, None if recipient_rank == -1 else recipient_rank)

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        """Return the state as last consolidated, in the format of an unsharded optimizer.

        With `all_ranks`, consolidate it first; every rank must then make the call.
        """
        if all_ranks:
            self.consolidate_state_dict(-1)
        if not self._has_gathered_state():
            raise RuntimeError(
                f"Optimizer state has not been consolidated on this rank. Call consolidate_state_dict({self.rank})"
                " on every rank first, or state_dict(all_ranks=True)."
            )
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's share of a whole state, saved at any number of ranks. The argument is left unchanged."""
        Optimizer.load_state_dict(self, {**state_dict, "state": {}})  # Checks the groups, and takes their settings.
        owners, share = self._owner_of_each(), {}
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                if owners[parameter] == self.rank and state_dict["state"].get(key):
                    share[parameter] = _placed(state_dict["state"][key], parameter.device, group)
        self._adopt_state(share)


def _constructor_options(optim: type[Optimizer], options: dict[str, Any]) -> dict[str, Any]:
    """Trainers pass another optimizer's `defaults`, to which torch has added settings that the class does not take."""
    implied = {"differentiable": False}  # Added by loading a state.
    if isinstance(optim, type) and issubclass(optim, AdamW):
        implied["decoupled_weight_decay"] = True
    options = dict(options)
    for name, value in implied.items():
        if options.get(name) is value and name not in inspect.signature(optim).parameters:
            del options[name]
    return options


def _placed(state: dict[str, Any], device: torch.device, group: dict[str, Any]) -> dict[str, Any]:
    placed: dict[str, Any] = recursive_copy_to_device(copy.deepcopy(state), False, device)
    if torch.is_tensor(placed.get("step")) and not (group.get("fused") or group.get("capturable")):
        placed["step"] = placed["step"].cpu()  # Where torch's optimizers keep it, to read it without waiting.
    return placed


__getattr__, __dir__ = lazy_exports(__name__)
