"""Time one forward and backward of small checkpointed modules, as a ratio to fairscale's wrapper in the same run.

python benchmarks/training.py --only checkpoint
"""

import functools
import random
import statistics
import time

import fairscale.nn
import torch
import torch.utils.checkpoint
from torch import nn

import fs_compat.nn

SECONDS_PER_TURN = 0.005


class QuickGELU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


def transformer_layer(width):
    return nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)


# How to build each module, and the shape of its input.
MODULES = {
    "`nn.GELU`": (nn.GELU, (4, 16, 64)),
    "`nn.ReLU`": (nn.ReLU, (4, 16, 64)),
    "`nn.Tanh`": (nn.Tanh, (4, 16, 64)),
    "A GELU of three operations": (QuickGELU, (4, 16, 64)),
    "A transformer layer of width 64, 64 tokens": (lambda: transformer_layer(64), (4, 16, 64)),
    "A transformer layer of width 256, 512 tokens": (lambda: transformer_layer(256), (4, 128, 256)),
}
WRAPPERS = {
    "fairscale": fairscale.nn.checkpoint_wrapper,
    "fairscale again": fairscale.nn.checkpoint_wrapper,
    "fs_compat": fs_compat.nn.checkpoint_wrapper,
    "with `use_reentrant=True`": functools.partial(fs_compat.nn.checkpoint_wrapper, use_reentrant=True),
    "torch's checkpoint": lambda module: functools.partial(
        torch.utils.checkpoint.checkpoint, module, use_reentrant=False
    ),
}


def seconds_per_call(function, x, gradient):
    start, calls = time.process_time(), 0
    while (elapsed := time.process_time() - start) < SECONDS_PER_TURN:
        function(x).backward(gradient)
        calls += 1
    return elapsed / calls


def one_round(functions, x, gradient):
    """The order is shuffled, since whichever comes after another library starts with cold caches."""
    order = random.sample(range(len(functions)), len(functions))
    times = {index: seconds_per_call(functions[index], x, gradient) for index in order}
    return [times[index] for index in range(len(functions))]


def table(count):
    """The header and the rows, from `count` rounds."""
    torch.set_num_threads(1)
    random.seed(0)
    rows = []
    for name, (build, shape) in MODULES.items():
        functions = [wrap(build()) for wrap in WRAPPERS.values()]
        x, gradient = torch.randn(shape, requires_grad=True), torch.ones(shape)
        rounds = [one_round(functions, x, gradient) for _ in range(count)]
        ratios = [statistics.median(times[i] / times[0] for times in rounds) for i in range(1, len(functions))]
        base = statistics.median(times[0] for times in rounds)
        rows.append([name, f"{base * 1e6:.0f}", *(f"{ratio:.2f}" for ratio in ratios)])
    return ["Module", "fairscale, µs", *list(WRAPPERS)[1:]], rows
