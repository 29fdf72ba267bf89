"""On GPUs, a mixture of experts gives fairscale's numbers and devices, in no more memory."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.gpu.harness import Cases, assert_like_fairscale
from tests.moe.experts import keep_experts_apart, mixture, train

cases = Cases()


@cases
def under_ddp(lib):
    return train(DDP(keep_experts_apart(mixture(lib).cuda())), range(2))


@cases
def checkpointed(lib):
    net = mixture(lib, local_experts=1).cuda()
    lib.checkpoint_wrapper(net[1])
    return train(net, range(2), balance=0)


@cases
def autocast(lib):
    with torch.autocast("cuda", torch.float16):
        return train(mixture(lib, local_experts=1).cuda(), range(1))


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("name", cases.jobs)
def test_like_fairscale(name, world_size):
    assert_like_fairscale(cases.outcomes(name, "fsdp1", world_size), cases.outcomes(name, "fairscale", world_size))


def test_the_peak_is_no_higher():
    ours, theirs = (cases.outcomes("under_ddp", library)[0].peak for library in ("fsdp1", "fairscale"))
    assert ours <= theirs
