"""A unit on torch's `fully_shard`."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fs_compat._engines import differences
from fs_compat._engines.protocol import Body, Root, Settings, StandIn
from fs_compat._engines.swap import Swap
from fs_compat._shards.bundle import Bundle
from fs_compat._torch import fsdp2 as insides

_mesh_of = functools.lru_cache(maxsize=16)(DeviceMesh.from_group)


def _fully_shard(stand_in: StandIn, settings: Settings) -> Any:
    device = settings.device
    with contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device):
        return fsdp.fully_shard(
            stand_in,
            mesh=_mesh_of(settings.group, device.type),
            reshard_after_forward=settings.reshard,
            mp_policy=fsdp.MixedPrecisionPolicy(
                settings.compute_dtype, settings.reduce_dtype, cast_forward_inputs=False
            ),
            offload_policy=fsdp.CPUOffloadPolicy() if settings.offload else fsdp.OffloadPolicy(),
        )


class _Parameter(Swap):
    """The user's plain shard, the DTensor that torch keeps over the same memory, and the gradient between them."""

    def __init__(self, bundle: Bundle, placeholder: DTensor) -> None:
        super().__init__(bundle.parameter)
        self._bundle = bundle
        self.distributed: Any = nn.Parameter(insides.distribute_like(placeholder, self.local))
        self._gathered: Any = None
        self._left_unreduced = self._has_gradient = False

    def follow(self, gathered: nn.Parameter) -> None:
        """torch frees and refills the memory of `gathered` in place, so one view of it serves for good."""
        if gathered is not self._gathered:
            self._gathered = gathered
            self.whole = gathered.data if self._bundle.flat else self._bundle.views(gathered.data)[0]

    def lend_gradient(self) -> None:
        """Hand torch a reduced gradient to add to. One from no_sync() stays, for autograd to add to."""
        gradient = self.parameter.grad
        if gradient is None:
            if self._left_unreduced and not hasattr(self.parameter, "_is_shared"):  # zero_grad() came in between.
                self.distributed.grad = None
        elif gradient.shape == self.local.shape and not self._left_unreduced:
            self.distributed.grad, self.parameter.grad = insides.distribute_like(self.distributed, gradient), None
        self._has_gradient = self.distributed.grad is not None

    def send_gradient(self) -> None:
        """Every rank must send the same parameters, whichever branch it took."""
        gathered, gradient = self._gathered, self.take_gradient()
        if gradient is None:
            gathered.grad = gathered.new_zeros(gathered.shape)
        else:
            self._has_gradient, padding = True, gathered.numel() - gradient.numel()
            gathered.grad = nn.functional.pad(gradient.reshape(-1), (0, padding)) if padding else gradient.reshape(-1)

    def return_gradient(self, sync: bool) -> None:
        self._left_unreduced = not sync and self.parameter.grad is not None
        if not self._left_unreduced and isinstance(reduced := self.distributed.grad, DTensor):
            self.distributed.grad, gradient = None, reduced.to_local()
            if not self._has_gradient:
                if not gradient.any():  # No rank used the parameter.
                    return
                differences.branches_by_rank()
            self.add_gradient(gradient)


class Fsdp2:
    def __init__(self, bundles: Sequence[Bundle], settings: Settings) -> None:
        self._settings = settings
        # torch's own shards are replaced below, so they need no memory.
        shards = [bundle.parameter for bundle in bundles]
        wholes = [shard.new_empty(shard.numel() * settings.world_size, device="meta") for shard in shards]
        self.module = _fully_shard(StandIn(wholes), settings)
        self._parameters: list[_Parameter] = []
        for name, bundle in zip(self.module.names, bundles, strict=True):
            self._parameters.append(_Parameter(bundle, getattr(self.module, name)))
            setattr(self.module, name, self._parameters[-1].distributed)
        # gloo has no scaled sum, and under some releases of torch it sums when asked for a mean.
        self.module.set_force_sum_reduction_for_comms(True)
        self.module.set_gradient_divide_factor(settings.divisor)
        self._reduce = insides.reducer(self.module)
        self._queue_final_callback = insides.final_callback_queuer(self.module)
        self._sync = True
        self._in_pass = self._in_backward = self._freed_in_pass = False

    @staticmethod
    def root_of(engines: Sequence["Fsdp2"]) -> Root:
        root = _fully_shard(StandIn([]), engines[0]._settings)
        root.inner = nn.ModuleList(engine.module for engine in engines)
        insides.make_root(root)
        return root  # type: ignore[no-any-return]

    def forward(self, body: Body) -> None:
        self.module(functools.partial(self._run, body))

    def _run(self, body: Body) -> tuple[torch.Tensor, ...]:
        self._gather_again()
        for name, parameter in zip(self.module.names, self._parameters, strict=True):
            parameter.follow(getattr(self.module, name))
            parameter.show()
        starts = body()
        if not self._in_backward:
            self.stop()
        return starts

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
        if not self._in_backward:
            for parameter in self._parameters:
                if not self._in_pass:
                    parameter.lend_gradient()
                parameter.show()
            self._in_pass = self._in_backward = True

    @torch.no_grad()
    def end_backward(self) -> None:
        self._in_backward = False
        self.stop()
        trained = [each for each in self._parameters if each.parameter.requires_grad]
        has_gradients = any(each.parameter.grad is not None for each in trained)
        if has_gradients and self._sync:
            for parameter in trained:
                parameter.send_gradient()
        if has_gradients or not (trained or self._freed_in_pass):
            self._reduce()
            self._freed_in_pass = True

    @torch.no_grad()
    def finish(self) -> None:
        for parameter in self._parameters:
            parameter.return_gradient(self._sync)
        self._in_pass = self._freed_in_pass = False

    def free(self) -> None:
        self.module.reshard()

    def stop(self) -> None:
        for parameter in self._parameters:
            parameter.hide()
