"""On GPUs, where backward runs in a thread of its own, AdaScale gives fairscale's gains."""

import functools

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD

from tests.gpu.harness import ENGINES, Cases, assert_like_fairscale, checked, run_each, values_of
from tests.optim.test_adascale import ROUNDING, adascale, model, oss, train
from tests.support.equality import assert_same

cases = Cases()


def on_gpu():
    net = model().cuda()
    net.register_forward_pre_hook(lambda _, inputs: inputs[0].cuda())
    return net


def trained(lib, net, inner=None, **options):
    return train(net, adascale(lib, inner or SGD(net.parameters(), lr=0.1)), range(2), **options)


@cases
def over_oss_with_a_scaler(lib):
    net = DDP(on_gpu())
    return trained(lib, net, oss(lib, net), scaler=torch.amp.GradScaler("cuda", 4.0))


@cases
def checkpointed(lib):
    """fairscale's own checkpoints upset its count of backward passes, so it runs without."""
    net = on_gpu()
    if lib.name == "fs_compat":
        lib.checkpoint_wrapper(net[0])
        lib.checkpoint_wrapper(net[1], use_reentrant=True)
    return trained(lib, DDP(net))


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("name", cases.jobs)
def test_like_fairscale(name, world_size):
    assert_like_fairscale(cases.outcomes(name, "fsdp1", world_size), cases.outcomes(name, "fairscale", world_size))


def under_fsdp(lib, **options):
    return trained(lib, lib.FSDP(on_gpu(), **options))


def under_sharded_ddp(lib):
    inner = lib.module("optim").OSS((net := on_gpu()).parameters(), SGD, lr=0.1)
    return trained(lib, lib.ShardedDataParallel(net, inner, reduce_buffer_size=0), inner)


@pytest.mark.parametrize("engine", ENGINES)
def test_sharded_gradients_give_the_gains_of_ddp(engine):
    jobs = [
        under_fsdp,
        under_sharded_ddp if engine == "fsdp1" else functools.partial(under_fsdp, flatten_parameters=False),
    ]
    expected, _ = values_of(cases.outcomes("checkpointed", "fairscale")[0].value)
    for outcomes in run_each(jobs, engine):
        for outcome in checked(outcomes):
            assert not outcome.races
            assert_same(outcome.value[0], expected, ROUNDING)
