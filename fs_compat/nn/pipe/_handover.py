"""Move a micro-batch to the next partition's device, and its gradients back, while both devices go on computing.

A copy between GPUs makes the current streams of both wait for each other, so it gets streams of its own. Autograd runs
a node's backward on the stream of its forward and orders it with its neighbours, so only the forward waits by hand.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fs_compat.nn.pipe import _differences
from fs_compat.nn.pipe._batches import Batch, Tensors

_Streams = dict[torch.device, torch.cuda.Stream]


def send(batch: Batch, device: torch.device, stage: int) -> Batch:
    """Start the copy to the partition number `stage`. Call `receive` before that partition runs."""
    _differences.check_complex(batch.tensors)
    sources = {tensor.device for tensor in batch.tensors} - {device}
    copying: _Streams = {}
    computing: _Streams = {}
    if sources and device.type == "cuda":
        for gpu in (*sources, device):
            if gpu.type == "cuda":
                copying[gpu], computing[gpu] = _copy_stream(gpu, stage), torch.cuda.current_stream(gpu)
    for source in sources & copying.keys():
        copying[source].wait_stream(computing[source])
    with _on_streams(copying.values()):
        return batch.holding(_hand_over(device, copying, computing, *batch.tensors))


def receive(device: torch.device, stage: int) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).wait_stream(_copy_stream(device, stage))


def tie_to_first(batch: Batch) -> Batch:
    """Give the first tensor a gradient of zero if only the others are used."""
    first, *others = batch.tensors
    if not (others and first.requires_grad):
        return batch
    first, link = _hand_over(first.device, {}, {}, first, first.new_empty(0))
    for position, other in enumerate(others):
        if other.requires_grad:
            others[position], _ = _hand_over(other.device, {}, {}, other, link)
    return batch.holding([first, *others])


@functools.cache  # Each stream has its own pool of memory. Kept here, they do not hinder copying or pickling a Pipe.
def _copy_stream(device: torch.device, stage: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_streams(streams: Iterable[torch.cuda.Stream]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(torch.cuda.stream(stream))
        yield


class _Handover(torch.autograd.Function):
    """One node for the whole micro-batch, even on one device: as on fairscale, an unused tensor's gradient is zero."""

    @staticmethod
    def forward(
        ctx: Any, device: torch.device, copying: _Streams, computing: _Streams, *tensors: torch.Tensor
    ) -> Tensors:
        ctx.sources = [tensor.device for tensor in tensors]
        ctx.copying, ctx.computing = copying, computing
        # Without detach, a tensor that stays where it is would become a view that no layer may change in place.
        return tuple(_copy(tensor, device, copying, computing).detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        copies: list[torch.Tensor | None] = [None, None, None]
        with _on_streams(ctx.copying.values()):
            for gradient, source, needed in zip(gradients, ctx.sources, ctx.needs_input_grad[3:], strict=True):
                copies.append(_copy(gradient, source, ctx.copying, ctx.computing) if needed else None)
        return tuple(copies)


_hand_over: Callable[..., Tensors] = _Handover.apply


def _copy(tensor: torch.Tensor, device: torch.device, copying: _Streams, computing: _Streams) -> torch.Tensor:
    copy = tensor.to(device, non_blocking=device.type == "cuda")
    # Each is used on another stream than the one that allocated it, which must not reuse its memory too early.
    if tensor.device in copying:
        tensor.record_stream(copying[tensor.device])
    if device in computing:
        copy.record_stream(computing[device])
    return copy
