"""A flattened unit on torch's FullyShardedDataParallel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp

from fs_compat._engines.protocol import Body, Settings, StandIn
from fs_compat._shards.bundle import Bundle
from fs_compat._torch.fsdp1 import Unit


def backward_prefetch(device: torch.device) -> fsdp.BackwardPrefetch | None:
    """The CPU overlaps nothing, so there a prefetch would only cost memory."""
    return None if device.type == "cpu" else fsdp.BackwardPrefetch.BACKWARD_PRE


class Fsdp1:
    def __init__(self, bundles: Sequence[Bundle], settings: Settings) -> None:
        shards = [bundle.parameter for bundle in bundles]
        self._shards, self._settings = shards, settings
        self._data = [shard.data for shard in shards]
        self._stand_in = StandIn(shards, settings.world_size, settings.device)
        self.module = fsdp.FullyShardedDataParallel(
            self._stand_in,
            process_group=settings.group,
            sharding_strategy=fsdp.ShardingStrategy["FULL_SHARD" if settings.reshard else "SHARD_GRAD_OP"],
            cpu_offload=fsdp.CPUOffload(settings.offload),
            backward_prefetch=backward_prefetch(settings.device),
            mixed_precision=fsdp.MixedPrecision(
                settings.compute_dtype, settings.reduce_dtype, cast_root_forward_inputs=False
            ),
            device_id=settings.device,
            limit_all_gathers=settings.device.type != "cpu",
        )
        self._unit = Unit(self.module, shards[0] if shards else None)
        self._unit.set_divisors(settings.predivide, settings.postdivide)
        self._frees_itself = False
        self._drop_view()

    def _drop_view(self) -> None:
        """torch's view of the shard goes unused, and closes a cycle that the collector cannot see."""
        vars(self._stand_in).pop("whole_0", None)

    def lead(self, inner: Sequence[Any]) -> None:
        self._stand_in.inner = nn.ModuleList(engine.module for engine in inner)
        for engine in inner:
            engine._unit.root = self._unit
        self.module.check_is_root()
        self._frees_itself = self._settings.reshard and bool(self._shards)  # torch never frees a root.

    def forward(self, body: Body) -> None:
        self._unit.forward(body)
        self._drop_view()
        if self._frees_itself and not self._unit.in_backward:
            self._unit.free()

    def set_sync(self, sync: bool) -> None:
        self._unit.set_sync(sync)

    def begin_backward(self) -> None:
        self._unit.rearm()
        if self._settings.offload and self._shards:
            self._unit.keep_offloaded_gradient()

    def end_backward(self) -> None:
        if self._shards:
            self._unit.reduce()

    def finish(self) -> None:
        if self._shards:
            self._unit.restore_gradient()

    def free(self) -> None:
        self._unit.free()

    def stop(self) -> None:
        for shard, data in zip(self._shards, self._data, strict=True):
            if shard.shape != data.shape:  # A backward pass failed half way.
                shard.data = data
        self._unit.disown()
