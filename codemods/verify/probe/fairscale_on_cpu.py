"""Let real fairscale train on the CPU over gloo. Only device handling is replaced, never sharding or arithmetic."""

from __future__ import annotations

import collections
import importlib
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from . import streams, torch_private


def install() -> None:
    """Patch this process for good."""
    module = importlib.import_module("fairscale.nn.data_parallel.fully_sharded_data_parallel")
    fsdp = module.FullyShardedDataParallel
    reset_lazy_init, gather_optim_state = fsdp._reset_lazy_init, fsdp._gather_optim_state
    scaler_class = importlib.import_module("fairscale.optim.grad_scaler").ShardedGradScaler
    update_scale = scaler_class._amp_update_scale_cpu_

    def reset_with_idle_streams(self: Any) -> None:
        reset_lazy_init(self)
        self._streams = collections.defaultdict(streams.current)

    def gather_into_copies(*args: Any) -> Any:
        # fairscale gathers into one buffer and relies on .cpu() for a copy, which only a GPU tensor gives.
        with mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):
            return gather_optim_state(*args)

    def reduce_scatter_flat(output: torch.Tensor, bucket: torch.Tensor, **options: Any) -> Any:
        # gloo refuses the 2-D bucket that NCCL accepts.
        return dist.reduce_scatter_tensor(output.view(-1), bucket.reshape(-1), **options)

    def update_scale_as_on_a_gpu(scaler: Any, found_inf: torch.Tensor) -> None:
        # This is a sum over the ranks. The GPU's kernel tests it for 0, and fairscale's code for the CPU for 1.
        update_scale(scaler, found_inf.clamp(max=1))
        # That code also leaves a number here, on which state_dict() fails.
        scaler._growth_tracker = torch.as_tensor(scaler._growth_tracker, dtype=torch.int32)

    streams.install()
    torch_private.replace_reduce_scatter_base(reduce_scatter_flat)
    replacements: list[tuple[object, str, object]] = [
        (module, "_get_default_cuda_device", lambda _: torch.device("cpu")),
        (fsdp, "_reset_lazy_init", reset_with_idle_streams),
        (fsdp, "_gather_optim_state", gather_into_copies),
        (scaler_class, "_amp_update_scale_cpu_", update_scale_as_on_a_gpu),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
