"""The checks of test_memory.py that need a GPU, in a process of their own."""

import functools

import torch
from torch import nn

from fs_compat.nn.checkpoint import checkpoint_wrapper
from tests.support.equality import assert_same


def run(wrap):
    """Return what stays on the GPU after the forward, in multiples of the input's size, and the gradients."""
    torch.manual_seed(0)
    net = wrap(nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Dropout()) for _ in range(4)))).cuda()
    leaf = torch.randn(256, 256, device="cuda", requires_grad=True)
    net(leaf).sum().backward()  # The first pass allocates cuBLAS's workspace.
    before = torch.cuda.memory_allocated()
    loss = net(input=leaf + 1).sum()
    kept = torch.cuda.memory_allocated() - before
    loss.backward()
    return kept // leaf.nbytes, [parameter.grad for parameter in net.parameters()]


def main():
    inputs_kept, expected = run(lambda module: module)
    assert inputs_kept >= 8
    for use_reentrant in (False, True):
        for offload in (False, True):
            wrap = functools.partial(checkpoint_wrapper, offload_to_cpu=offload, use_reentrant=use_reentrant)
            assert_same(run(wrap), (0 if offload else 1, expected))


if __name__ == "__main__":
    main()
