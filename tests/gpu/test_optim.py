"""On GPUs, OSS, ShardedDataParallel and the scalers give fairscale's numbers and devices, in no more memory."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Adam, AdamW

from tests.gpu import simulator
from tests.gpu.harness import ENGINES, Cases, assert_like_fairscale, peak_of, run

WIDTH = 32
cases, measures, ours_alone = Cases(), Cases(), Cases()


def model(layers=3, *first):
    torch.manual_seed(0)
    return nn.Sequential(*first, *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers)))


def loss_of(net, step):
    values = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
    return net(values.pin_memory().cuda(non_blocking=True)).float().square().mean()


def train(net, optimizer, before_step=lambda: None):
    history = []
    for step in range(3):
        optimizer.zero_grad()
        loss_of(net, step).backward()
        history.append(before_step())
        optimizer.step()
    return history, copy.deepcopy(dict(net.state_dict()))


def average(parameter):
    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


def replicated(net):
    """Averages the gradients, as DDP does, with no buckets to count as memory."""
    for parameter in net.parameters():
        parameter.register_post_accumulate_grad_hook(average)
    return net


def oss(lib, net, kind=AdamW, **options):
    return lib.module("optim").OSS(net.parameters(), kind, lr=0.01, **options)


def sharded(lib, net, **options):
    optimizer = oss(lib, net.cuda())
    return lib.ShardedDataParallel(net, optimizer, **{"reduce_buffer_size": 0, **options}), optimizer


def consolidated(lib, optimizer, recipient):
    """The state as a file would have it, straight after the call."""
    optimizer.consolidate_state_dict(recipient)
    if lib.name == "fairscale":
        torch.cuda.synchronize()  # It does not wait for its own copies.
    return copy.deepcopy(optimizer.state_dict()) if recipient in (-1, dist.get_rank()) else None


@cases
def oss_with_clipping(lib):
    net = model().cuda()
    optimizer = oss(lib, net)
    return train(replicated(net), optimizer, lambda: optimizer.clip_grad_norm(0.01)), optimizer.optim.state_dict()


@cases
def oss_broadcasts_in_fp16(lib):
    net = model().cuda()
    return train(replicated(net), oss(lib, net, broadcast_fp16=True))


@cases
def oss_built_before_the_model_moves(lib):
    net = model()
    optimizer = oss(lib, net)
    return train(replicated(net.cuda()), optimizer), consolidated(lib, optimizer, 0)


@cases
def oss_consolidates_anywhere_and_resumes(lib):
    net = model().cuda()
    wrapped, optimizer = replicated(net), oss(lib, net)
    train(wrapped, optimizer)
    states = [consolidated(lib, optimizer, recipient) for recipient in (0, dist.get_world_size() - 1, -1)]
    resumed = oss(lib, net)
    resumed.load_state_dict(copy.deepcopy(states[-1]))
    return states, train(wrapped, resumed), [state["exp_avg"] for state in resumed.optim.state.values()]


@cases
def sharded_ddp_with_buffers_and_clipping(lib):
    net, optimizer = sharded(lib, model(3, nn.BatchNorm1d(WIDTH)))
    return train(net, optimizer, lambda: optimizer.clip_grad_norm(0.01)), [p.grad for p in net.parameters()]


@cases
def sharded_ddp_reduces_in_fp16(lib):
    return train(*sharded(lib, model(), reduce_fp16=True))


@cases
def sharded_ddp_accumulates_in_buckets(lib):
    net, optimizer = sharded(lib, model(), reduce_buffer_size=2**23)
    for step in range(2):
        net.zero_grad()
        with net.no_sync():
            loss_of(net, 10 + step).backward()
        loss_of(net, step).backward()
        optimizer.step()
    return dict(net.state_dict())


@cases
def sharded_ddp_around_offloaded_checkpoints(lib):
    net = model(4)
    for block in net[1:3]:
        lib.checkpoint_wrapper(block, offload_to_cpu=True)
    return train(*sharded(lib, net))


def scalers(lib):
    return lib.module("optim.grad_scaler")


def scaled_run(net, optimizer, scaler, before_step=lambda: None):
    """The scale starts too high for float16, and grows until it is too high again."""
    scales = []
    for step in range(8):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = loss_of(net, step)
        scaler.scale(loss).backward()
        before_step()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales[0] < 2.0**30 and any(map(float.__lt__, scales, scales[1:])), scales
    return scales, copy.deepcopy(dict(net.state_dict())), scaler.state_dict()


def too_high(kind):
    return kind(init_scale=2.0**30, growth_factor=64.0, backoff_factor=1 / 64, growth_interval=2)


@cases
def scaler_with_sharded_ddp_and_clipping(lib):
    (net, optimizer), scaler = sharded(lib, model()), too_high(scalers(lib).ShardedGradScaler)
    return scaled_run(net, optimizer, scaler, lambda: (scaler.unscale_(optimizer), optimizer.clip_grad_norm(0.01)))


@cases
def scaler_with_fp16_gradients(lib):
    net = model().half().cuda()
    return scaled_run(replicated(net), SGD(net.parameters(), lr=0.1), too_high(scalers(lib).GradScaler))


def scaler_with_fsdp(lib):
    net = lib.FSDP(model(), mixed_precision=True, bucket_cap_mb=0).cuda()
    return scaled_run(net, SGD(net.parameters(), lr=0.1), too_high(scalers(lib).ShardedGradScaler))


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", cases.jobs)
def test_matches_fairscale(name, world_size):
    ours, theirs = (cases.outcomes(name, library, world_size) for library in ("fsdp1", "fairscale"))
    assert_like_fairscale(ours, theirs)
    for new, old in zip(ours, theirs, strict=True):
        assert new.warnings == []
        assert new.peak <= old.peak


def test_the_scaler_with_fsdp_matches_fairscale():
    on_fairscale = run(scaler_with_fsdp, "fairscale")
    for engine in ENGINES:
        assert_like_fairscale(run(scaler_with_fsdp, engine), on_fairscale)


def costs(wrap, lib):
    """The peaks of a third step and of consolidating, and how often that step made the host wait."""
    start = torch.cuda.memory_allocated()
    net, optimizer = wrap(lib, model(16))

    def step():
        net.zero_grad()
        loss_of(net, 0).backward()
        optimizer.step()

    for _ in range(3):
        simulator.host_waits.clear()
        peak = peak_of(step) - start
    waits = simulator.host_waits.total()
    return {"step": peak, "saving": peak_of(optimizer.consolidate_state_dict) - start, "waits": waits}


def with_oss(lib, net, **options):
    optimizer = oss(lib, net.cuda(), **options)
    return replicated(net), optimizer


measures(functools.partial(costs, with_oss), "oss")
measures(functools.partial(costs, functools.partial(with_oss, broadcast_fp16=True)), "oss in fp16")
measures(functools.partial(costs, sharded), "sharded_ddp")
measures(functools.partial(costs, functools.partial(sharded, reduce_buffer_size=2**23)), "sharded_ddp with buckets")


@pytest.mark.parametrize("name", measures.jobs)
def test_needs_no_more_memory_or_waiting_than_fairscale(name):
    for new, old in zip(measures.outcomes(name, "fsdp1"), measures.outcomes(name, "fairscale"), strict=True):
        assert not new.races
        assert new.value["step"] <= old.value["step"] and new.value["waits"] == 0
        assert new.value["saving"] <= old.value["saving"] + 1024  # A pickle's length varies with its addresses.


def overflow_on_one_rank(kind, place, lib):
    """Weights that stay on `place`, and gradients that are not shared. Rank 0's overflow in the second step."""
    weight = nn.Parameter(torch.ones(4, device=place))
    weight._is_sharded = True
    optimizer, scaler, history = kind([weight], lr=0.25), scalers(lib).ShardedGradScaler(init_scale=1024.0), []
    for step in range(3):
        optimizer.zero_grad()
        factor = 1000.0 if (step, dist.get_rank()) == (1, 0) else 1.0
        scaler.scale((weight.cuda().half() * factor).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append([scaler.get_scale(), round(weight[0].item(), 4)])
    return history


for place in ("cuda", "cpu"):
    for label, kind in {"SGD": SGD, "fused Adam": functools.partial(Adam, fused=True)}.items():
        ours_alone(functools.partial(overflow_on_one_rank, kind, place), f"{label} on {place}")


@pytest.mark.parametrize("name", ours_alone.jobs)
def test_an_overflow_on_one_rank_skips_the_step_on_all(name):
    overflowed, other = ours_alone.outcomes(name, "fsdp1")
    for outcome in (overflowed, other):
        assert not outcome.races
        assert outcome.value == [[1024.0, 0.75], [512.0, 0.75], [512.0, 0.5]]
    # fairscale's ranks agreed only about gradients on the GPU.
    assert ["skips this step on every rank" in warning for warning in other.warnings] == [True] * name.endswith("cpu")
