"""A flattened unit on torch's FullyShardedDataParallel."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed import fsdp

from fs_compat._engines.protocol import Body, Root, Settings, StandIn
from fs_compat._shards.bundle import Bundle
from fs_compat._torch.fsdp1 import FlatParamDriver


def _wrap(stand_in: StandIn, settings: Settings) -> fsdp.FullyShardedDataParallel:
    strategy = fsdp.ShardingStrategy.SHARD_GRAD_OP
    if settings.reshard_after_forward:
        strategy = fsdp.ShardingStrategy.FULL_SHARD
    # The unit casts its inputs itself, as fairscale did.
    precision = fsdp.MixedPrecision(settings.compute_dtype, settings.reduce_dtype, cast_root_forward_inputs=False)
    overlaps = settings.device.type != "cpu"  # On the CPU a prefetch would only cost memory.
    # With its parameters on the CPU, FSDP1 takes the current GPU for its own, whatever `device_id` says.
    gpu = settings.device if settings.device.type == "cuda" else -1  # -1 selects none.
    with torch.cuda.device(gpu):
        return fsdp.FullyShardedDataParallel(
            stand_in,
            process_group=settings.group,
            sharding_strategy=strategy,
            cpu_offload=fsdp.CPUOffload(settings.offload),
            backward_prefetch=fsdp.BackwardPrefetch.BACKWARD_PRE if overlaps else None,
            mixed_precision=precision,
            device_id=settings.device,
            limit_all_gathers=overlaps,
        )


class Fsdp1:
    """FSDP1's flat parameter has fairscale's layout, so the user's shard takes its place."""

    def __init__(self, bundles: Sequence[Bundle], settings: Settings) -> None:
        (bundle,) = bundles
        self._settings = settings
        # FSDP1 cannot stay on the meta device, and copies what it wraps twice. So it gets one element for each rank.
        stand_in = StandIn([bundle.parameter.data.new_empty(settings.world_size, device=settings.device)])
        self._module = _wrap(stand_in, settings)
        # torch's view of that closes a cycle which the collector cannot see.
        delattr(stand_in, stand_in.names[0])
        self._driver = FlatParamDriver(self._module, bundle.parameter)
        self._driver.set_divisors(settings.predivide, settings.postdivide)

    @staticmethod
    def root_of(engines: Sequence["Fsdp1"]) -> Root:
        stand_in = StandIn([])
        root = _wrap(stand_in, engines[0]._settings)
        stand_in.inner = nn.ModuleList(engine._module for engine in engines)
        for engine in engines:
            engine._driver.set_root(root)
        root.check_is_root()  # Makes torch find the units, and give them the root's streams.
        return root

    def forward(self, body: Body) -> None:
        self._driver.forward(body)

    def set_sync(self, sync: bool) -> None:
        self._driver.set_sync(sync)

    def begin_backward(self) -> None:
        self._driver.arm_pre_backward_hook()

    def end_backward(self) -> None:
        self._driver.post_backward()

    def finish(self) -> None:
        self._driver.restore_gradient()

    def reshard(self) -> None:
        self._driver.reshard()

    def stop(self) -> None:
        self._driver.release_shard()
