"""Data parallelism in which each rank keeps only the gradients that its sharded optimizer needs."""

import collections
import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from fs_compat._containers import take_tensors
from fs_compat._messages import warn_once
from fs_compat._torch.broadcast import broadcast_together
from fs_compat.nn._exports import lazy_exports
from fs_compat.nn.checkpoint._passes import recorded_calls
from fs_compat.nn.data_parallel._owner_reduction import OwnerReduction, ReductionSettings

if TYPE_CHECKING:  # Importing torch's ZeroRedundancyOptimizer is slow, and most users of `nn` never need it.
    from fs_compat.optim import OSS

__all__ = ["ShardedDataParallel"]


class ShardedDataParallel(nn.Module):
    """After backward, a gradient exists only on the rank whose `OSS` updates that parameter.

    Clip with `OSS.clip_grad_norm` and scale with `ShardedGradScaler`, which take that into account.

    Args:
        broadcast_buffers: Copy the first rank's buffers to the others before each forward.
        sync_models_at_startup: Copy the first rank's whole state to the others now.
        reduce_buffer_size: Send small gradients together, up to this many elements.
        auto_refresh_trainable: Look for frozen and unfrozen parameters before each forward.
        reduce_fp16: Send gradients as fp16. As in fairscale, this needs `reduce_buffer_size=0`.
        warn_on_trainable_params_changed: Log it when that look finds a change.
    """

    def __init__(
        self,
        module: nn.Module,
        sharded_optimizer: "OSS | list[OSS]",
        process_group: Any = None,
        broadcast_buffers: bool = True,
        sync_models_at_startup: bool = True,
        reduce_buffer_size: int = 2**23,
        auto_refresh_trainable: bool = True,
        reduce_fp16: bool = False,
        warn_on_trainable_params_changed: bool = True,
    ) -> None:
        super().__init__()
        self.module = module
        self._sharded_optimizers = sharded_optimizer if isinstance(sharded_optimizer, list) else [sharded_optimizer]
        group: Any = dist.group.WORLD if process_group is None else process_group
        _check_optimizers(self._sharded_optimizers, group)
        devices = {parameter.device for parameter in module.parameters()}
        if len(kinds := sorted({device.type for device in devices})) != 1:
            raise AssertionError(f"ShardedDataParallel needs parameters on one type of device, and found {kinds}.")
        self.device_type, self.is_multi_device_module = kinds[0], len(devices) > 1
        if reduce_fp16 and reduce_buffer_size > 0:
            warn_once("reduce_fp16 has no effect unless reduce_buffer_size is 0, as on fairscale.")
        if reduce_buffer_size <= 0 and group.rank() != dist.get_rank():
            warn_once(
                "ShardedDataParallel trains every parameter in a subgroup. Without buckets fairscale dropped gradients"
                " in a group that does not start at rank 0, so results will differ from a run there."
            )

        self._settings = ReductionSettings(group, reduce_buffer_size, reduce_fp16 and reduce_buffer_size <= 0)
        self._broadcasts_buffers = broadcast_buffers
        self._refreshes_itself = auto_refresh_trainable
        self._logs_changes = warn_on_trainable_params_changed
        self._pause = _Pause()
        self._reduction: OwnerReduction | None = None
        self._trainable: list[tuple[int, torch.dtype, torch.device]] = []
        self._optimized_at_first = len(self._owners())
        if sync_models_at_startup:
            broadcast_together([value for value in module.state_dict().values() if torch.is_tensor(value)], 0, group)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._pause.evaluating:
            self._refuse_gradients_with_graphs()
        self._pause.evaluating = not self.training
        if self._reduction is None or not self._reduction.is_open:
            self.refresh_trainable()
        elif self._refreshes_itself and self._trainable != self._describe_trainable():
            if self._logs_changes:
                logging.getLogger(__name__).warning("ShardedDataParallel found that the trainable parameters changed.")
            self.refresh_trainable()
        if self._broadcasts_buffers and not self._pause.accumulating:
            self.sync_buffers(blocking=True)
        if self._reduction is None or not self.training or not torch.is_grad_enabled():
            return self.module(*inputs, **kwargs)
        if self._reduction.checkpointed is None:
            with recorded_calls() as checkpoints:
                output = self.module(*inputs, **kwargs)
            self._reduction.note_checkpoints(*_checkpointed_parameters(self.module, checkpoints))
        else:
            output = self.module(*inputs, **kwargs)
        self._reduction.expect_backward(take_tensors(output)[0])
        return output

    def refresh_trainable(self) -> None:
        """Take note of parameters that were frozen, unfrozen, cast or added to an optimizer."""
        self._refuse_gradients_with_graphs()
        for optimizer in self._sharded_optimizers:
            optimizer.refresh_trainable()
        owners = self._owners()
        if len(owners) > self._optimized_at_first and self._settings.group.size() > 1:
            warn_once(
                "ShardedDataParallel also averages the gradients of groups that were added to the optimizer later."
                " fairscale did not, so results will differ from a run there."
            )
        if self._reduction is not None:
            self._reduction.close()
        # The module's order is the best guess at the order of use, until a backward pass has shown it.
        trainable = {}
        for parameter in [*self.module.parameters(), *owners]:
            if parameter in owners and parameter.requires_grad:
                trainable[parameter] = owners[parameter]
        self._reduction = None
        if trainable:
            with torch.inference_mode(False), torch.enable_grad():  # Or autograd would not show where to put the hooks.
                self._reduction = OwnerReduction(trainable, self._settings, self._pause)
        self._trainable = self._describe_trainable()

    def reduce(self) -> None:
        """Average the gradients now. This is needed only if the last backward pass ran under `no_sync`."""
        if self._reduction is None or not self._reduction.has_unreduced:
            raise AssertionError("No gradients are waiting: reduce() has run already, or no backward pass has.")
        if not self._pause.accumulating:
            self._reduction.reduce_remaining()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes within this context only add to this rank's own gradients."""
        outside, self._pause.accumulating = self._pause.accumulating, True
        try:
            yield
        finally:
            self._pause.accumulating = outside

    def sync_buffers(self, blocking: bool = False) -> None:
        """Copy the first rank's buffers to the others. Later work always sees them, whatever `blocking` says."""
        broadcast_together([buffer.data for buffer in self.module.buffers()], 0, self._settings.group)

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Clear the gradients of the optimizers' trainable parameters."""
        for parameter in self._owners():
            if parameter.requires_grad and parameter.grad is not None:
                parameter.grad = None if set_to_none else parameter.grad.detach().zero_()

    def to(  # type: ignore[override]
        self, device: torch.device | str | None, dtype: torch.dtype | None = None, non_blocking: bool = False
    ) -> "ShardedDataParallel":
        """Cast the module. It cannot move to another type of device, since the optimizer's state would stay behind."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        if device is not None and torch.device(device).type != self.device_type:
            raise AssertionError(f"Changing devices is not supported. Move the model to {device} before building OSS.")
        self.module.to(device=device, dtype=dtype, non_blocking=non_blocking)
        self.refresh_trainable()
        return self

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def _owners(self) -> dict[torch.Tensor, int]:
        owners: dict[torch.Tensor, int] = {}
        for optimizer in self._sharded_optimizers:
            owners.update(optimizer._owner_of_each())
        return owners

    def _refuse_gradients_with_graphs(self) -> None:
        if not self.training:
            return
        for parameter in self._owners():
            if parameter.requires_grad and parameter.grad is not None and parameter.grad.requires_grad:
                raise RuntimeError(
                    "ShardedDataParallel only works with gradients that don't require grad, since averaging them is"
                    " not differentiable. Detach them, or set them to None, before the forward."
                )

    def _describe_trainable(self) -> list[tuple[int, torch.dtype, torch.device]]:
        return [(id(p), p.dtype, p.device) for p in self._owners() if p.requires_grad]


class _Pause:
    """Whether gradients stay on their rank: under `no_sync`, and as in fairscale after a forward in eval mode."""

    accumulating = False
    evaluating = False

    def __call__(self) -> bool:
        return self.accumulating or self.evaluating


def _checkpointed_parameters(model: nn.Module, calls: list[nn.Module]) -> tuple[set[torch.Tensor], set[torch.Tensor]]:
    """The parameters inside the checkpoints that a forward called, and those that more than one of its parts used."""
    uses: collections.Counter[torch.Tensor] = collections.Counter()
    checkpoints = set(calls)
    parts = list(calls)
    if model not in checkpoints:
        parts.append(model)
    for part in parts:
        own: set[torch.Tensor] = set()
        waiting = [part]
        while waiting:
            module = waiting.pop()
            own.update(module.parameters(recurse=False))
            waiting += [child for child in module.children() if child not in checkpoints]
        uses.update(own)
    inside: set[torch.Tensor] = set()
    for module in checkpoints:
        inside.update(module.parameters())
    return inside, {parameter for parameter, count in uses.items() if count > 1}


def _check_optimizers(optimizers: "list[OSS]", group: Any) -> None:
    from fs_compat.optim import OSS

    for optimizer in optimizers:
        if not isinstance(optimizer, OSS):
            kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            raise TypeError(f"ShardedDataParallel takes an fs_compat.optim.OSS or a list of them, not {kind}.")
        if optimizer.world_size != group.size():
            raise ValueError(
                f"The optimizer is sharded over {optimizer.world_size} ranks, but process_group has {group.size()}."
                " Give both the same group."
            )


__getattr__, __dir__ = lazy_exports(__name__, __all__)
