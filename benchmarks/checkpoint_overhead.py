"""Time one forward and backward of small checkpointed modules, as a ratio to fairscale's wrapper in the same run.

python benchmarks/checkpoint_overhead.py
"""

import functools
import statistics
import time

import fairscale.nn
import torch
import torch.utils.checkpoint
from torch import nn

import fs_compat.nn

ROUNDS, CALLS = 60, 20


class QuickGELU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


MODULES = {
    "nn.GELU": nn.GELU,
    "nn.ReLU": nn.ReLU,
    "nn.Tanh": nn.Tanh,
    "a GELU of three operations": QuickGELU,
    "a transformer layer": lambda: nn.TransformerEncoderLayer(64, 4, 256, batch_first=True),
}
WRAPPERS = {
    "fairscale": fairscale.nn.checkpoint_wrapper,
    "fairscale again": fairscale.nn.checkpoint_wrapper,
    "fs_compat": fs_compat.nn.checkpoint_wrapper,
    "torch's checkpoint": lambda module: functools.partial(
        torch.utils.checkpoint.checkpoint, module, use_reentrant=False
    ),
}


def seconds_per_call(function, x, gradient):
    start = time.process_time()
    for _ in range(CALLS):
        function(x).backward(gradient)
    return (time.process_time() - start) / CALLS


def main():
    torch.set_num_threads(1)
    x, gradient = torch.randn(4, 16, 64, requires_grad=True), torch.ones(4, 16, 64)
    print("| Module | fairscale, µs |", " | ".join(list(WRAPPERS)[1:]), "|")
    print("|---" * (len(WRAPPERS) + 1) + "|")
    for name, build in MODULES.items():
        functions = [wrap(build()) for wrap in WRAPPERS.values()]
        rounds = [[seconds_per_call(function, x, gradient) for function in functions] for _ in range(ROUNDS)]
        ratios = [statistics.median(times[i] / times[0] for times in rounds) for i in range(1, len(functions))]
        base = statistics.median(times[0] for times in rounds)
        print(f"| {name} | {base * 1e6:.0f} |", " | ".join(f"{ratio:.2f}" for ratio in ratios), "|")


if __name__ == "__main__":
    main()
