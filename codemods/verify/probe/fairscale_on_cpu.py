"""Let real fairscale train on the CPU over gloo. Only device handling is replaced, never sharding or arithmetic."""

import collections
import contextlib
import importlib
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist


class _IdleStream:
    """CPU work is done in order, so there is never anything to wait for."""

    def wait_stream(self, other: object) -> None: ...

    def synchronize(self) -> None: ...


_STREAM = _IdleStream()  # One for all, since fairscale asserts which stream is current.


def _stream(device: object = None) -> _IdleStream:
    return _STREAM


def _unchanged(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


def install() -> None:
    """Patch this process for good."""
    module = importlib.import_module("fairscale.nn.data_parallel.fully_sharded_data_parallel")
    fsdp = module.FullyShardedDataParallel
    reset_lazy_init, gather_optim_state = fsdp._reset_lazy_init, fsdp._gather_optim_state

    def reset_with_idle_streams(self: Any) -> None:
        reset_lazy_init(self)
        self._streams = collections.defaultdict(_stream)

    def gather_into_copies(*args: Any) -> Any:
        # fairscale gathers into one buffer and relies on .cpu() for a copy, which only a GPU tensor gives.
        with mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):
            return gather_optim_state(*args)

    def reduce_scatter_flat(output: torch.Tensor, bucket: torch.Tensor, **options: Any) -> Any:
        # gloo refuses the 2-D bucket that NCCL accepts.
        return dist.reduce_scatter_tensor(output.view(-1), bucket.reshape(-1), **options)

    replacements: list[tuple[object, str, object]] = [
        (torch.cuda, "current_stream", _stream),
        (torch.cuda, "stream", contextlib.nullcontext),
        (torch.cuda, "synchronize", lambda device=None: None),
        (torch.Tensor, "record_stream", lambda self, stream: None),
        (torch.Tensor, "cuda", _unchanged),
        (torch.Tensor, "pin_memory", _unchanged),
        (torch.nn.Module, "cuda", _unchanged),
        (dist, "_reduce_scatter_base", reduce_scatter_flat),
        (module, "_get_default_cuda_device", lambda _: torch.device("cpu")),
        (fsdp, "_reset_lazy_init", reset_with_idle_streams),
        (fsdp, "_gather_optim_state", gather_into_copies),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
