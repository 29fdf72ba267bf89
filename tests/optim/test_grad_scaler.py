"""The gradient scalers follow fairscale's, which is switched on for the CPU here."""

import pickle

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD, Adam

from tests.helpers.scenarios import Scenarios
from tests.optim.training import loss_of, model, weights
from tests.support.equality import assert_same


def switch_on_fairscales(lib):
    if lib.name == "fairscale":
        torch.cuda.amp.common.amp_definitely_not_available = lambda: False
        lib.module("optim.grad_scaler").amp_definitely_not_available = lambda: False


scenario = Scenarios(switch_on_fairscales)


def scalers(lib):
    return lib.module("optim.grad_scaler")


def scaled_run(net, optimizer, scaler, steps, overflow_at=None):
    history = []
    for step in steps:
        optimizer.zero_grad()
        scaler.scale(loss_of(net, step)).backward()
        if step == overflow_at:
            next(p.grad for p in net.parameters() if p.grad is not None).view(-1)[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        history.append((scaler.get_scale(), weights(net)))
    return history


@scenario
def growth_and_resuming(lib):
    inner = model()
    optimizer = lib.module("optim").OSS(inner.parameters(), Adam, lr=0.01)
    net = lib.ShardedDataParallel(inner, optimizer, reduce_buffer_size=0)
    scaler, resumed = scalers(lib).ShardedGradScaler(64.0, 4.0, 0.25, 3), scalers(lib).ShardedGradScaler()
    history = scaled_run(net, optimizer, scaler, range(2))
    saved = {
        key: getattr(scaler, f"get_{key}")() for key in ["scale", "growth_factor", "backoff_factor", "growth_interval"]
    }
    resumed.load_state_dict({**saved, "_growth_tracker": 2})
    return history, scaled_run(net, optimizer, resumed, range(2, 4))


@scenario
def overflow_with_fp16_gradients(lib):
    results = []
    for kind, here in [(scalers(lib).GradScaler, True), (scalers(lib).ShardedGradScaler, dist.get_rank() == 0)]:
        net = model().half()
        scaler = kind(init_scale=64.0)
        results.append(scaled_run(DDP(net), SGD(net.parameters(), lr=0.1), scaler, range(3), 1 if here else None))
    return results, isinstance(scaler, torch.cuda.amp.GradScaler)


@scenario
def disabled(lib):
    net = model()
    return scaled_run(net, SGD(net.parameters(), lr=0.1), scalers(lib).ShardedGradScaler(enabled=False), range(2))


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("name", scenario.with_oracle())
def test_matches_fairscale(name, world_size):
    assert_same(scenario.ours(name, world_size), scenario.theirs(name, world_size))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_says_that_it_stays_on_without_a_gpu():
    [warning] = scenario.warned("growth_and_resuming")
    assert "turned itself off" in warning
    assert scenario.warned("disabled") == []


@scenario.without_oracle
def overflow_on_one_rank(lib):
    def with_oss(net):
        optimizer = lib.module("optim").OSS(net.parameters(), Adam, lr=0.01)
        return lib.ShardedDataParallel(net, optimizer, reduce_buffer_size=0), optimizer

    def with_fsdp(net):
        net = lib.FSDP(net)
        return net, Adam(net.parameters(), lr=0.01)

    results = []
    for kind, (net, optimizer) in [
        (scalers(lib).ShardedGradScaler, with_oss(model())),
        (scalers(lib).ShardedGradScaler, with_oss(torch.nn.Linear(8, 3, bias=False))),  # Rank 1 owns nothing.
        (scalers(lib).ShardedGradScaler, with_fsdp(model())),
        (scalers(lib).ShardedGradScaler, (plain := model(), Adam(plain.parameters(), lr=0.01, fused=True))),
        (scalers(lib).GradScaler, with_oss(model())),
        (scalers(lib).GradScaler, with_fsdp(model())),
    ]:
        scaler = pickle.loads(pickle.dumps(kind(init_scale=64.0)))
        results.append(scaled_run(net, optimizer, scaler, range(3), 1 if dist.get_rank() == 0 else None))
    return results


@pytest.mark.parametrize("world_size", [2, 3])
def test_an_overflow_on_one_rank_skips_the_step_on_all(world_size):
    for rank in scenario.ours("overflow_on_one_rank", world_size):
        for first, skipped, last in rank:
            assert [first[0], skipped[0], last[0]] == [64, 32, 32]
            assert_same(skipped[1], first[1])
            assert not any(torch.equal(last[1][key], value) for key, value in skipped[1].items())
    assert any(
        warning.startswith("GradScaler skips") for warning in scenario.warned("overflow_on_one_rank", world_size)
    )
