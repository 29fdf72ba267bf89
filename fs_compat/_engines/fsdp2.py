"""A unit on torch's `fully_shard`."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from fs_compat._engines import differences
from fs_compat._engines.protocol import Body, Settings, StandIn
from fs_compat._torch import fsdp2 as insides

_mesh_of = functools.lru_cache(maxsize=16)(DeviceMesh.from_group)


class _Parameter:
    """The user's plain shard, the DTensor that torch keeps over the same memory, and the gradient between them."""

    def __init__(self, shard: nn.Parameter, mesh: DeviceMesh) -> None:
        self.shard, self._mesh = shard, mesh
        self.distributed = nn.Parameter(self._distribute(shard.data))
        self.whole: Any = None
        self.unreduced: torch.Tensor | None = None
        self._showed_unreduced = self.had_gradient = False

    def _distribute(self, local: torch.Tensor) -> DTensor:
        return DTensor.from_local(local, self._mesh, [Shard(0)], run_check=False)

    def take_gradient(self) -> None:
        gradient, self.shard.grad = self.shard.grad, None
        if gradient is None:
            if self._showed_unreduced:  # zero_grad() came after no_sync().
                self.distributed.grad = None
        elif gradient.shape == self.shard.shape:
            self.distributed.grad = self._distribute(gradient)
        else:
            self.unreduced = gradient.data
        self._showed_unreduced, self.had_gradient = False, self.distributed.grad is not None

    def collect(self) -> None:
        """Move what autograd has computed to `unreduced`."""
        if self.whole is not None and (gradient := self.whole.grad) is not None:
            self.unreduced = gradient if self.unreduced is None else self.unreduced.add_(gradient)
            self.whole.grad = None

    def return_gradient(self) -> None:
        shard, gradient = self.shard, self.unreduced
        if gradient is not None:  # As in fairscale, `.grad` is whole under no_sync(), so that zero_grad() reaches it.
            if shard.grad is not None and shard.grad.shape == gradient.shape:
                gradient += shard.grad
            shard.grad = torch.empty_like(shard)
            shard.grad.data = gradient
            self.unreduced, self._showed_unreduced = None, True
        elif isinstance(reduced := self.distributed.grad, DTensor):
            self.distributed.grad, gradient = None, reduced.to_local()
            if not self.had_gradient:
                if not gradient.any():  # No rank used the parameter.
                    return
                differences.branches_by_rank()
            shard.grad = gradient if shard.grad is None else shard.grad.add_(gradient)


class Fsdp2:
    def __init__(self, shards: Sequence[nn.Parameter], settings: Settings) -> None:
        self._settings = settings
        mesh = _mesh_of(settings.group, settings.device.type)
        # torch's own shards are replaced below, so they need no memory.
        self.module: Any = StandIn(shards, settings.world_size, "meta")
        on_gpu = settings.device.type != "cpu"
        with torch.get_device_module(settings.device).device(settings.device) if on_gpu else contextlib.nullcontext():
            fsdp.fully_shard(
                self.module,
                mesh=mesh,
                reshard_after_forward=settings.reshard,
                mp_policy=fsdp.MixedPrecisionPolicy(
                    settings.compute_dtype, settings.reduce_dtype, cast_forward_inputs=False
                ),
                offload_policy=fsdp.CPUOffloadPolicy() if settings.offload else fsdp.OffloadPolicy(),
            )
        self._parameters = [_Parameter(shard, mesh) for shard in shards]
        for name, parameter in zip(self.module.names, self._parameters, strict=True):
            setattr(self.module, name, parameter.distributed)
        # gloo has no scaled sum, and under some releases of torch it sums when asked for a mean.
        self.module.set_force_sum_reduction_for_comms(True)
        self.module.set_gradient_divide_factor(settings.divisor)
        self._reduce = insides.reducer(self.module) if shards else None
        self._queue_final_callback = insides.final_callback_queuer(self.module)
        self._sync = True
        self._in_pass = self._freed_in_pass = False

    def lead(self, inner: Sequence[Any]) -> None:
        self.module.inner = nn.ModuleList(engine.module for engine in inner)
        insides.make_root(self.module)

    def forward(self, body: Body) -> None:
        self.module(functools.partial(self._run, body))

    def _run(self, body: Body) -> tuple[torch.Tensor, ...]:
        self._gather_again()
        for name, parameter in zip(self.module.names, self._parameters, strict=True):
            parameter.whole = getattr(self.module, name).requires_grad_(parameter.shard.requires_grad)
        return body([parameter.whole for parameter in self._parameters])

    def _gather_again(self) -> None:
        """torch expects one backward for each unit, and may not gather for a second."""
        if self._freed_in_pass:
            self._freed_in_pass = False
            self.module.unshard()

    def set_sync(self, sync: bool) -> None:
        self._sync = sync
        self.module.set_reshard_after_backward(sync or self._settings.reshard, recurse=False)

    def begin_backward(self) -> None:
        self._queue_final_callback()
        self._gather_again()
        if not self._in_pass:
            self._in_pass = True
            for parameter in self._parameters:
                parameter.take_gradient()

    @torch.no_grad()
    def end_backward(self) -> None:
        if self._reduce is None:
            return
        for parameter in self._parameters:
            parameter.collect()
        trained = [parameter for parameter in self._parameters if parameter.shard.requires_grad]
        has_gradients = any(parameter.unreduced is not None for parameter in trained)
        if has_gradients and self._sync:
            # Every rank must send the same parameters, whichever branch it took.
            for parameter in trained:
                whole, gradient, parameter.unreduced = parameter.whole, parameter.unreduced, None
                parameter.had_gradient |= gradient is not None
                whole.grad = whole.new_zeros(whole.shape) if gradient is None else gradient
            del gradient
        if has_gradients or not (trained or self._freed_in_pass):
            self._reduce()
            self._freed_in_pass = True

    @torch.no_grad()
    def finish(self) -> None:
        for parameter in self._parameters:
            parameter.return_gradient()
        self._in_pass = self._freed_in_pass = False

    def free(self) -> None:
        self.module.reshard()

    def stop(self) -> None:
        pass
