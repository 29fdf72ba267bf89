"""Choose a Pipe's `balance` by measuring each layer."""

import copy
import itertools
import time
from collections.abc import Sequence

import torch
from torch import nn

from fs_compat.nn._exports import lazy_exports
from fs_compat.nn.pipe._batches import Batch, TensorOrTensors
from fs_compat.nn.pipe.pipe import Device

__all__ = ["balance_by_size", "balance_by_time"]

_CURRENT_GPU = torch.device("cuda")


def balance_by_time(
    partitions: int,
    module: nn.Sequential,
    sample: TensorOrTensors,
    *,
    timeout: float = 1.0,
    device: Device = _CURRENT_GPU,
) -> list[int]:
    """A balance whose partitions take about equally long, forward and backward.

    Copies of the layers run on `sample`, one at a time on `device`, until `timeout` seconds have passed.
    """
    _check_count(partitions, module)
    if any(parameter.grad is not None for parameter in module.parameters()):
        raise ValueError("balance_by_time needs a module without gradients. Call its zero_grad() first.")
    device = torch.device(device)
    start = Batch.of(sample, "The sample")
    start = start.holding([tensor.to(device) for tensor in start.tensors])
    seconds = [0.0] * len(module)
    deadline = time.perf_counter() + timeout
    while time.perf_counter() < deadline:
        batch = start
        for position, layer in enumerate(module):
            trial, batch = _training_copy(layer, device), batch.detached()
            began = _time_when_idle(device)
            batch = batch.through(trial)
            if outputs := [output for output in batch.tensors if output.requires_grad]:
                torch.autograd.backward(outputs, outputs)
            seconds[position] += _time_when_idle(device) - began
    return _even_blocks(seconds, partitions)


def balance_by_size(
    partitions: int,
    module: nn.Sequential,
    input: TensorOrTensors,
    *,
    chunks: int = 1,
    param_scale: float = 2.0,
    device: Device = _CURRENT_GPU,
) -> list[int]:
    """A balance whose partitions need about equally much GPU memory.

    A layer needs its activations for one of the `chunks` micro-batches of `input`, and `param_scale` times its
    weights: 2 counts their gradients, and 4 also Adam's state.
    """
    _check_count(partitions, module)
    device = torch.device(device)
    if device.type != "cuda":
        raise ValueError(f"balance_by_size reads CUDA's memory counters, so it cannot measure on {device}.")
    batch = Batch.of(input, "The input")
    rows = len(batch.tensors[0]) / chunks
    batch = batch.holding([tensor[:1].to(device) for tensor in batch.tensors])
    sizes = []
    for layer in module:
        trial, batch = _training_copy(layer, device), batch.detached()
        before = torch.cuda.memory_allocated(device)
        batch = batch.through(trial)
        bytes_per_row = torch.cuda.memory_allocated(device) - before
        weights = sum(parameter.untyped_storage().nbytes() for parameter in trial.parameters())
        sizes.append(int(bytes_per_row * rows + weights * param_scale))
    return _even_blocks(sizes, partitions)


def _check_count(partitions: int, module: nn.Sequential) -> None:
    if not 1 <= partitions <= len(module):
        raise ValueError(f"Cannot cut {len(module)} layers into {partitions} partitions.")


def _training_copy(layer: nn.Module, device: torch.device) -> nn.Module:
    trial = copy.deepcopy(layer)
    trial.to(device)
    trial.train()  # Overrides of these two often return nothing.
    return trial


def _time_when_idle(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _even_blocks(costs: Sequence[float], count: int) -> list[int]:
    """The lengths of `count` runs of `costs`, whose sums differ by at most one item's range.

    This is the method of Bárány and Grinberg's "Block partitions of sequences", with fairscale's start and ties. A
    better cut would be another balance, and so other keys in the state dict.
    """
    least, spread = min(costs), max(costs) - min(costs)
    scaled = [(cost - least) / (spread or 1) for cost in costs]
    edges = [block * (len(costs) // count) for block in range(count)] + [len(costs)]
    heaviest = None
    while True:
        loads = [(sum(scaled[edges[block] : edges[block + 1]]), block) for block in range(count)]
        if heaviest is None:
            heaviest = max(loads)[1]
        light_load, lightest = min(loads)
        if loads[heaviest][0] <= light_load + 1:
            return _lengths(edges)
        # The lightest block takes an item from its neighbour on the side of the heaviest.
        side = -1 if heaviest < lightest else 1
        while edges[lightest + side] == edges[lightest + side + 1]:  # An empty neighbour needs one first.
            lightest += side
        if heaviest < lightest:
            edges[lightest] -= 1
        else:
            edges[lightest + 1] += 1
        if abs(heaviest - lightest) == 1:
            heaviest = None


def _lengths(edges: list[int]) -> list[int]:
    """Beside a few heavy layers, the method can leave a block empty, which no Pipe takes. It gets one layer."""
    inner = range(1, len(edges) - 1)
    for index in inner:
        edges[index] = max(edges[index], edges[index - 1] + 1)
    for index in reversed(inner):
        edges[index] = min(edges[index], edges[index + 1] - 1)
    return [end - start for start, end in itertools.pairwise(edges)]


__getattr__, __dir__ = lazy_exports(__name__)
