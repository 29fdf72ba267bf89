"""Across GPUs, Pipe gives fairscale's numbers with no race, in no more modelled time and memory."""

import functools
import gc
import itertools

import pytest
import torch
from torch import nn

from tests.gpu import simulator
from tests.gpu.harness import Cases, assert_like_fairscale, require_gpus, simulated_only, values_of
from tests.pipe import models
from tests.pipe.models import MODES, Autocast, blocks, sentences, train, train_and_evaluate, translator
from tests.support.equality import TOLERANCE, assert_same

jobs = Cases()  # One launch for each library.
LAYOUTS = {"even": ([2, 2, 2, 2], [0, 1, 2, 3]), "uneven": ([1, 4, 2], [0, 1, 2]), "round": ([1, 2, 1], [0, 1, 0])}
every_mode = pytest.mark.parametrize("mode", MODES)
_pipes = []


def pipe_of(*args, **options):
    """Kept for good: fairscale's threads would free an old one at any moment, even while memory is being measured."""
    _pipes.append(models.pipe_of(*args, **options))
    return _pipes[-1]


def in_every_mode(job):
    for mode in MODES:
        jobs(functools.partial(job, mode=mode), (job.__name__, mode))
    return job


def outcomes(name):
    """fs_compat's, and fairscale's."""
    require_gpus(4)
    return [jobs.outcomes(name, library, world_size=1) for library in ["fsdp1", "fairscale"]]


@in_every_mode
def dropout(lib, mode):
    return train_and_evaluate(pipe_of(lib, blocks(), [4, 4, 4], [0, 1, 2], chunks=4, checkpoint=mode))


@in_every_mode
def one_gpu(lib, mode):
    return train(pipe_of(lib, blocks(), [4, 4, 4], ["cuda"] * 3, chunks=4, checkpoint=mode), sizes=[11])


@in_every_mode
def deferred_batch_norm(lib, mode):
    model = blocks(2, nn.BatchNorm1d)
    return train_and_evaluate(pipe_of(lib, model, [3, 5], [1, 0], chunks=4, checkpoint=mode, deferred_batch_norm=True))


@in_every_mode
def batch_norm(lib, mode):
    return train(pipe_of(lib, blocks(2, nn.BatchNorm1d), [3, 5], [0, 1], chunks=4, checkpoint=mode), sizes=[11])


@in_every_mode
def tuples(lib, mode):
    pipe = pipe_of(lib, translator(tied=False), [1, 2, 2, 1], range(4), chunks=4, checkpoint=mode)
    return train(pipe, sentences, sizes=[11])


@in_every_mode
def on_the_callers_streams(lib, mode):
    pipe = pipe_of(lib, blocks(2), [4, 4], [0, 1], chunks=4, checkpoint=mode)
    for gpu in pipe.devices:
        torch.cuda.synchronize(gpu)
    with torch.cuda.stream(torch.cuda.Stream(1)), torch.cuda.stream(torch.cuda.Stream(0)):
        record = train(pipe, sizes=[11])
    for gpu in pipe.devices:
        torch.cuda.synchronize(gpu)
    return record


@every_mode
@pytest.mark.parametrize("job", [dropout, one_gpu, deferred_batch_norm, batch_norm, tuples, on_the_callers_streams])
def test_same_as_fairscale(job, mode):
    ours, theirs = outcomes((job.__name__, mode))
    assert_like_fairscale(ours, theirs)
    assert bool(ours[0].warnings) == (job is batch_norm and mode != "never")


@in_every_mode
def tied_weights(lib, mode):
    pipe = pipe_of(lib, translator(tied=True), [2, 3, 1], [0, 1, 0], chunks=4, checkpoint=mode)
    return train(pipe, sentences, sizes=[11])


@every_mode
def test_weights_tied_across_partitions_of_one_gpu(mode):
    """On either library, the timing of autograd's threads decides in which order the two partitions add theirs."""
    assert_like_fairscale(*outcomes(("tied_weights", mode)), TOLERANCE[torch.float32])


@jobs
def gpu_between_cpus(lib):
    """fairscale lets the CPU read activations and gradients that have not arrived, so its run stays on the CPU."""
    model = nn.Sequential(*(layer for layer in blocks(3) if not isinstance(layer, nn.Dropout)))
    middle = "cpu" if lib.name == "fairscale" else 0
    return train(pipe_of(lib, model, [3, 3, 3], ["cpu", middle, "cpu"], chunks=4), sizes=[11])


def test_a_partition_on_the_cpu_waits_for_its_copies():
    (ours,), (theirs,) = outcomes("gpu_between_cpus")
    assert not ours.races
    assert ["on the CPU waits" in warning for warning in ours.warnings] == [True]
    assert_same(values_of(ours.value), values_of(theirs.value), TOLERANCE[torch.float32])


@jobs
def autocast(lib):
    """fairscale needs it inside each partition."""
    halves = [blocks(1), blocks(1)]
    if lib.name == "fairscale":
        halves = [Autocast(half, "cuda") for half in halves]
    pipe = pipe_of(lib, nn.Sequential(*halves), [1, 1], [0, 1], chunks=4)
    with torch.autocast("cuda", torch.bfloat16):
        output = pipe(torch.randn(8, 6).cuda())
    output.sum().backward()
    return output, [parameter.grad for parameter in pipe.parameters()]


def test_autocast_reaches_every_gpu():
    ours, theirs = outcomes("autocast")
    assert_like_fairscale(ours, theirs)
    assert ["autocast" in warning for warning in ours[0].warnings] == [True]


@jobs
def balances(lib):
    balance = lib.module("nn.pipe.balance")
    found = []
    for _ in range(4):
        widths = torch.randint(2, 60, [8]).tolist()
        model = nn.Sequential()
        for inner, outer in itertools.pairwise(widths):
            model.extend([nn.Linear(inner, outer), nn.Tanh()])
        batch = torch.randn(64, widths[0])
        found.append(balance.balance_by_size(3, model, batch))
        found.append(balance.balance_by_size(4, model, batch, chunks=8, param_scale=0.5, device=1))
    return found, sum(balance.balance_by_time(3, model, batch, timeout=0.01)), model.state_dict()


def test_balances():
    assert_like_fairscale(*outcomes("balances"))


def cost_of_a_step(lib, balance, devices, mode):
    """Each layer's matmul is large enough to take modelled time."""
    layers = [nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(sum(balance))]
    pipe = pipe_of(lib, nn.Sequential(*layers), balance, devices, chunks=6, checkpoint=mode)
    batch = torch.randn(6 * 32, 32).cuda()
    gc.collect()
    in_use = {gpu: torch.cuda.memory_allocated(gpu) for gpu in devices}
    for gpu in in_use:
        torch.cuda.reset_peak_memory_stats(gpu)
    start = simulator.modelled_time()
    loss = pipe(batch).sum()
    middle = simulator.modelled_time()
    loss.backward()
    times = {"forward": middle - start, "backward": simulator.modelled_time() - middle}
    return times, {f"bytes on {gpu}": torch.cuda.max_memory_allocated(gpu) - in_use[gpu] for gpu in in_use}


@in_every_mode
def costs(lib, mode):
    found = {}
    for name, layout in LAYOUTS.items():
        # With a thread for each GPU, chance decides how many gradients wait at once, and which partition goes first.
        with torch.autograd.set_multithreading_enabled(False):
            times, peaks = cost_of_a_step(lib, *layout, mode)
        found[name] = times | peaks
    found["even, with threads"] = cost_of_a_step(lib, *LAYOUTS["even"], mode)[0]
    return found


@simulated_only
@every_mode
def test_no_more_time_or_memory(mode):
    (ours,), (theirs,) = outcomes(("costs", mode))
    assert not ours.races
    for layout, limits in theirs.value.items():
        for what, limit in limits.items():
            assert 0 < ours.value[layout][what] <= limit, f"{layout}: {what}"
