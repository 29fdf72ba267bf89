"""Checkpoint one partition's work on one micro-batch.

It is reentrant, as fairscale's was: that fixes the order in which gradients add up. torch's reentrant checkpoint
will not do, since it refuses a frozen partition and `autograd.grad`, and sets the CPU's generator from every thread.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fs_compat._torch.recomputation import times_written
from fs_compat.nn.checkpoint._side_effects import norms_with_statistics, statistics_kept
from fs_compat.nn.pipe import _differences
from fs_compat.nn.pipe._batches import Batch, Tensors
from fs_compat.nn.pipe.batchnorm import DeferredBatchNorm
from fs_compat.nn.pipe.checkpoint import enable_checkpointing, enable_recomputing

# Each GPU's backward has a thread of its own, and they all share the CPU's generator.
_cpu_generator = threading.RLock()


def run_checkpointed(partition: nn.Sequential, device: torch.device, batch: Batch) -> Batch:
    passes = _Passes(partition, device, batch.is_tuple)
    # Without an input that requires a gradient, autograd would give the weights none.
    anchor = torch.empty(0, device=device, requires_grad=True)
    outputs = _Checkpoint.apply(passes, anchor, *batch.tensors)  # type: ignore[no-untyped-call]
    return Batch(outputs, passes.returns_tuple)


def autocast_dtypes(device: torch.device) -> dict[str, torch.dtype]:
    """The autocast in force for this kind of device, if any."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return {device.type: torch.get_autocast_dtype(device.type)}
    return {}


class _Passes:
    """The first pass, and what the second needs to repeat it. It lives until backward, so it holds no activations."""

    def __init__(self, partition: nn.Sequential, device: torch.device, takes_tuple: bool) -> None:
        self._partition = partition
        self._device = device
        self._takes_tuple = takes_tuple
        self._autocast = autocast_dtypes(device)
        self._cpu_state = torch.get_rng_state()
        self._gpu_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def first(self, inputs: Tensors) -> Tensors:
        writes = _writes_to_activations(inputs)
        with enable_checkpointing():
            outputs, self.returns_tuple = self._run(Batch(inputs, self._takes_tuple))
        self._drew_on_cpu = not torch.equal(self._cpu_state, torch.get_rng_state())
        self._overwrote_input = _writes_to_activations(inputs) != writes
        return outputs

    def second(self, inputs: Tensors, gradients: Tensors) -> list[torch.Tensor | None]:
        """Run forward again, and backward from the outputs' `gradients`. Return the inputs' gradients."""
        if self._overwrote_input:
            raise RuntimeError(
                f"The partition that starts with {type(self._partition[0]).__name__} changed its input in place, so"
                " Pipe cannot recompute it. Use inplace=False there, another balance, or checkpoint='never'."
            )
        norms = norms_with_statistics(list(self._partition.modules()))
        norms = [norm for norm in norms if not isinstance(norm, DeferredBatchNorm)]
        if norms:
            _differences.statistics_move_once()
        leaves = Batch(inputs, self._takes_tuple).detached()
        with statistics_kept(norms):  # Also in backward, where a checkpoint inside the partition runs its layers again.
            with self._same_random_numbers(), enable_recomputing(), torch.enable_grad():
                outputs = self._run(leaves).tensors
            _backward(outputs, gradients)
        return [leaf.grad for leaf in leaves.tensors]

    def _run(self, batch: Batch) -> Batch:
        with contextlib.ExitStack() as stack:
            for kind, dtype in self._autocast.items():
                # A weight that was cast and cached under no_grad would give later micro-batches no gradient.
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            return batch.through(self._partition)

    @contextlib.contextmanager
    def _same_random_numbers(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._drew_on_cpu:
                stack.enter_context(_cpu_generator)
                stack.callback(torch.set_rng_state, torch.get_rng_state())
                torch.set_rng_state(self._cpu_state)
            if self._gpu_state is not None:
                stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(self._device), self._device)
                torch.cuda.set_rng_state(self._gpu_state, self._device)
            yield


def _backward(outputs: Tensors, gradients: Tensors) -> None:
    _differences.check_gradient_order(outputs)
    wanted = [position for position, output in enumerate(outputs) if output.requires_grad]
    if wanted:
        torch.autograd.backward([outputs[at] for at in wanted], [gradients[at] for at in wanted])


def _writes_to_activations(tensors: Tensors) -> list[int]:
    return [times_written(tensor) for tensor in tensors if tensor.requires_grad]


class _Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, anchor: torch.Tensor, *inputs: torch.Tensor) -> Tensors:
        ctx.passes = passes
        ctx.save_for_backward(*inputs)
        return passes.first(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.passes.second(ctx.saved_tensors, gradients)
