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
from fs_compat._torch.fsdp2 import backward_steps, distribute_like

_mesh_of = functools.lru_cache(maxsize=16)(DeviceMesh.from_group)


def _fully_shard(stand_in: StandIn, settings: Settings) -> Any:
    """The result is both a `StandIn` and an `FSDPModule`, which no annotation can say."""
    device = settings.device
    # The unit casts its inputs itself, as fairscale did.
    precision = fsdp.MixedPrecisionPolicy(settings.compute_dtype, settings.reduce_dtype, cast_forward_inputs=False)
    with contextlib.ExitStack() as stack:
        if device.type != "cpu":  # FSDP2 always computes on the current GPU.
            stack.enter_context(torch.get_device_module(device).device(device))
        return fsdp.fully_shard(
            stand_in,
            mesh=_mesh_of(settings.group, device.type),
            reshard_after_forward=settings.reshard_after_forward,
            mp_policy=precision,
            offload_policy=fsdp.CPUOffloadPolicy() if settings.offload else fsdp.OffloadPolicy(),
        )


class _BridgedParameter(Swap):
    """The user's plain shard, the DTensor that torch keeps over the same memory, and the gradient between them."""

    _all_gathered: nn.Parameter  # torch's unsharded parameter, with the padding. It exists from the first forward on.

    def __init__(self, bundle: Bundle, placeholder: DTensor) -> None:
        super().__init__(bundle.parameter)
        self._bundle = bundle
        self.distributed = nn.Parameter(distribute_like(placeholder, self.shard))
        self._left_unreduced = False  # By a pass inside no_sync().
        self._has_gradient = False  # On this rank, as opposed to the zeros that it sends for an unused parameter.

    def follow(self, all_gathered: nn.Parameter) -> None:
        """torch frees and refills the memory of `all_gathered` in place, so one view of it serves for good."""
        if self.unsharded is not None and all_gathered is self._all_gathered:
            return
        self._all_gathered = all_gathered
        if self._bundle.flat:
            self.unsharded = all_gathered.data
        else:
            (self.unsharded,) = self._bundle.views(all_gathered.data)

    def lend_gradient(self) -> None:
        """Hand torch a reduced gradient to add to. One from no_sync() stays, for autograd to add to."""
        gradient = self.parameter.grad
        if self._left_unreduced:
            was_zeroed = gradient is None and not hasattr(self.parameter, "_is_shared")
            if was_zeroed:  # zero_grad() came in between, and cannot reach the part that torch holds.
                self.distributed.grad = None
        elif gradient is not None and gradient.shape == self.shard.shape:
            self.distributed.grad = distribute_like(self.distributed, gradient)
            self.parameter.grad = None
        self._has_gradient = self.distributed.grad is not None

    def send_gradient(self) -> None:
        """Put the whole gradient where torch's reduction looks for it."""
        gradient = self.take_gradient()
        if gradient is None:  # Every rank must send the same parameters, whichever branch it took.
            self._all_gathered.grad = self._all_gathered.new_zeros(self._all_gathered.shape)
            return
        self._has_gradient = True
        gradient = gradient.reshape(-1)
        padding = self._all_gathered.numel() - gradient.numel()
        if padding:
            gradient = nn.functional.pad(gradient, (0, padding))
        self._all_gathered.grad = gradient

    def return_gradient(self, sync: bool) -> None:
        """Move the reduced gradient from the DTensor to the user's shard."""
        self._left_unreduced = not sync and self.parameter.grad is not None
        reduced = self.distributed.grad
        if self._left_unreduced or not isinstance(reduced, DTensor):
            return
        self.distributed.grad = None
        gradient = reduced.to_local()
        if not self._has_gradient:
            if not gradient.any():  # No rank used the parameter.
                return
            differences.branches_by_rank()
        self.add_gradient(gradient)


class Fsdp2:
    """FSDP2 works on DTensors, so each of the user's shards is bridged to one."""

    def __init__(self, bundles: Sequence[Bundle], settings: Settings) -> None:
        self._settings = settings
        wholes = []
        for bundle in bundles:
            # torch's own shards are replaced below, so they need no memory.
            wholes.append(bundle.parameter.new_empty(bundle.parameter.numel() * settings.world_size, device="meta"))
        self._module = _fully_shard(StandIn(wholes), settings)
        self._bridges: list[_BridgedParameter] = []
        for name, bundle in zip(self._module.names, bundles, strict=True):
            bridge = _BridgedParameter(bundle, getattr(self._module, name))
            setattr(self._module, name, bridge.distributed)
            self._bridges.append(bridge)
        # gloo has no scaled sum, and under some releases of torch it sums when asked for a mean.
        self._module.set_force_sum_reduction_for_comms(True)
        self._module.set_gradient_divide_factor(settings.divisor)
        self._steps = backward_steps(self._module)
        self._sync = True
        self._in_pass = False
        self._in_backward = False  # Of one call. A pass may hold several.
        self._resharded_in_pass = False

    @staticmethod
    def root_of(engines: Sequence["Fsdp2"]) -> Root:
        root: nn.Module = _fully_shard(StandIn([]), engines[0]._settings)
        root.inner = nn.ModuleList(engine._module for engine in engines)  # torch finds them in the first forward.
        return root

    def forward(self, body: Body) -> None:
        self._module(functools.partial(self._run_unsharded, body))

    def _run_unsharded(self, body: Body) -> tuple[torch.Tensor, ...]:
        self._unshard_again()
        for name, bridge in zip(self._module.names, self._bridges, strict=True):
            bridge.follow(getattr(self._module, name))
            bridge.show_unsharded()
        starts = body()
        if not self._in_backward:  # Or else a checkpoint is recomputing the unit, whose backward goes on.
            self._show_shards()
        return starts

    def _unshard_again(self) -> None:
        """torch expects one backward for each unit, and may not unshard for a second."""
        if self._resharded_in_pass:
            self._resharded_in_pass = False
            self._module.unshard()

    def _show_shards(self) -> None:
        for bridge in self._bridges:
            bridge.show_shard()

    def set_sync(self, sync: bool) -> None:
        self._sync = sync
        # As in fairscale, a unit that stays unsharded after its forward stays so throughout no_sync().
        self._module.set_reshard_after_backward(sync or self._settings.reshard_after_forward, recurse=False)

    def begin_backward(self) -> None:
        self._steps.queue_final_callback()
        self._unshard_again()
        if self._in_backward:
            return
        for bridge in self._bridges:
            if not self._in_pass:
                bridge.lend_gradient()
            bridge.show_unsharded()
        self._in_pass = self._in_backward = True

    @torch.no_grad()
    def end_backward(self) -> None:
        self._in_backward = False
        self._show_shards()
        trained = [bridge for bridge in self._bridges if bridge.parameter.requires_grad]
        has_gradients = any(bridge.parameter.grad is not None for bridge in trained)
        if has_gradients and self._sync:
            for bridge in trained:
                bridge.send_gradient()
        is_frozen_and_unsharded = not trained and not self._resharded_in_pass
        if has_gradients or is_frozen_and_unsharded:
            self._steps.reduce_and_reshard()
            self._resharded_in_pass = True

    @torch.no_grad()
    def finish(self) -> None:
        for bridge in self._bridges:
            bridge.return_gradient(self._sync)
        self._in_pass = self._resharded_in_pass = False

    def reshard(self) -> None:
        self._module.reshard()

    def stop(self) -> None:
        self._show_shards()
