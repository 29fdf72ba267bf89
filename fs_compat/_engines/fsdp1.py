"""A flattened unit on torch's FullyShardedDataParallel."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed import fsdp

from fs_compat._engines.protocol import Body, Root, Settings, StandIn
from fs_compat._shards.bundle import Bundle
from fs_compat._torch.fsdp1 import Unit


def _wrap(stand_in: StandIn, settings: Settings) -> fsdp.FullyShardedDataParallel:
    # With its parameters on the CPU, FSDP1 takes the current GPU for its own, whatever `device_id` says.
    with torch.cuda.device(settings.device if settings.device.type == "cuda" else -1):
        return _wrap_on_current_device(stand_in, settings)


def _wrap_on_current_device(stand_in: StandIn, settings: Settings) -> fsdp.FullyShardedDataParallel:
    overlaps = settings.device.type != "cpu"  # On the CPU a prefetch would only cost memory.
    return fsdp.FullyShardedDataParallel(
        stand_in,
        process_group=settings.group,
        sharding_strategy=fsdp.ShardingStrategy["FULL_SHARD" if settings.reshard else "SHARD_GRAD_OP"],
        cpu_offload=fsdp.CPUOffload(settings.offload),
        backward_prefetch=fsdp.BackwardPrefetch.BACKWARD_PRE if overlaps else None,
        mixed_precision=fsdp.MixedPrecision(
            settings.compute_dtype, settings.reduce_dtype, cast_root_forward_inputs=False
        ),
        device_id=settings.device,
        limit_all_gathers=overlaps,
    )


class Fsdp1:
    def __init__(self, bundles: Sequence[Bundle], settings: Settings) -> None:
        (bundle,) = bundles
        self._shard, self._data, self._settings = bundle.parameter, bundle.parameter.data, settings
        # FSDP1 cannot stay on the meta device, and copies what it wraps twice. So it gets one element for each rank.
        stand_in = StandIn([self._data.new_empty(settings.world_size, device=settings.device)])
        self.module = _wrap(stand_in, settings)
        # torch's view of that closes a cycle which the collector cannot see.
        delattr(stand_in, stand_in.names[0])
        self._unit = Unit(self.module, self._shard)
        self._unit.set_divisors(settings.predivide, settings.postdivide)

    @staticmethod
    def root_of(engines: Sequence["Fsdp1"]) -> Root:
        stand_in = StandIn([])
        root = _wrap(stand_in, engines[0]._settings)
        stand_in.inner = nn.ModuleList(engine.module for engine in engines)
        for engine in engines:
            engine._unit.root = root
        root.check_is_root()
        return root

    def forward(self, body: Body) -> None:
        self._unit.forward(body)

    def set_sync(self, sync: bool) -> None:
        self._unit.set_sync(sync)

    def begin_backward(self) -> None:
        self._unit.rearm()

    def end_backward(self) -> None:
        self._unit.reduce()

    def finish(self) -> None:
        self._unit.restore_gradient()

    def free(self) -> None:
        self._unit.free()

    def stop(self) -> None:
        if self._shard.shape != self._data.shape:  # A backward pass failed half way.
            self._shard.data = self._data
        self._unit.disown()
