"""On a GPU, checkpointing gives fairscale's numbers and devices, in no more memory and with no more waiting."""

import dataclasses
import functools
import itertools

import pytest
import torch
from torch import nn

from tests.gpu import simulator
from tests.gpu.harness import Cases, assert_like_fairscale, peak_of, simulated_only
from tests.gpu.ranks import SIMULATED
from tests.support.equality import assert_same

WIDTH = 64
FORMS = {
    "default": {},
    "offloaded": {"offload_to_cpu": True},
    "reentrant": {"use_reentrant": True},
    "reentrant_offloaded": {"use_reentrant": True, "offload_to_cpu": True},
}
cases, measures, unwrapped = Cases(), Cases(), Cases()


def with_form(function, form, lib):
    options = dict(FORMS[form])
    if lib.name == "fairscale":
        options.pop("use_reentrant", None)  # It has no other form.
    return function(functools.partial(lib.checkpoint_wrapper, **options))


def in_every_form(collection):
    """Collect a function of `wrap`."""

    def register(function):
        for form in FORMS:
            collection(functools.partial(with_form, function, form), f"{function.__name__}-{form}")
        return function

    return register


def outcomes(collection, name):
    return [collection.outcomes(name, library, world_size=1) for library in ("fsdp1", "fairscale")]


def block(*middle):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), *middle, nn.Dropout(), nn.Linear(WIDTH, WIDTH))


def batch(step=0):
    values = torch.randn(4 * WIDTH, WIDTH, generator=torch.Generator().manual_seed(step))
    return values.pin_memory().cuda(non_blocking=True)


def trained(net, call=lambda net, x: net(x)):
    """The weights after two steps, and the next random numbers of the GPU and the CPU."""
    optimizer = torch.optim.AdamW(net.cuda().parameters(), lr=0.01)
    for step in range(2):
        optimizer.zero_grad()
        call(net, batch(step)).float().square().mean().backward()
        optimizer.step()
    return dict(net.state_dict()), torch.rand(2, device="cuda"), torch.rand(2)


def stack(wrap, *middle):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *(wrap(block(*middle)) for _ in range(4)))


class Opens(nn.Module):
    """A block that finds its input with `find`."""

    def __init__(self, find):
        super().__init__()
        self.block, self.find = block(), find

    def forward(self, *args, **kwargs):
        return self.block(self.find(*args, **kwargs))


@dataclasses.dataclass
class Record:
    x: torch.Tensor


class Opaque:
    def __init__(self, x):
        self.x = x


@in_every_form(cases)
def dropout_with_any_kind_of_argument(wrap):
    results = []
    for call, find in [
        (lambda net, x: net(x), lambda x: x),
        (lambda net, x: net(x=x), lambda x: x),
        (lambda net, x: net([{"x": x}]), lambda nested: nested[0]["x"]),
        (lambda net, x: net(Record(x)), lambda record: record.x),
        (lambda net, x: net(Opaque(x)), lambda opaque: opaque.x),
        (lambda net, x: net(x.cpu()), lambda x: nn.functional.dropout(x).cuda()),
        (lambda net, x: net(3), lambda rows: torch.randn(rows, WIDTH, device="cuda")),
    ]:
        results.append(trained(wrap(Opens(find)), call))
    return results


def under_autocast(net, x, dtype=torch.float16):
    with torch.autocast("cuda", dtype):
        return net(x)


@in_every_form(cases)
def autocast(wrap):
    return trained(stack(wrap), under_autocast)


@in_every_form(cases)
def autocast_with_no_argument_on_the_gpu(wrap):
    return trained(wrap(Opens(lambda x: x.cuda())), lambda net, x: under_autocast(net, x.cpu()))


@in_every_form(cases)
def batchnorm_and_an_inner_checkpoint(wrap):
    return trained(wrap(block(nn.BatchNorm1d(WIDTH), wrap(block()))))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = block(), block()

    def forward(self, x):
        return self.used(x), self.unused(x).cpu()


@in_every_form(cases)
def an_unused_output(wrap):
    return trained(wrap(TwoHeads()), lambda net, x: net(x)[0])


@in_every_form(cases)
def the_recomputation_sees_the_same_devices_and_strides(wrap):
    seen = []

    def find(transposed, lengths, mask):
        seen.append([(str(each.device), each.stride(), each.dtype) for each in (transposed, lengths, mask)])
        return transposed.t() * mask * len(lengths)

    return trained(wrap(Opens(find)), lambda net, x: net(x.t(), torch.ones(2), mask=x > 0)), seen


@pytest.mark.parametrize("name", cases.jobs)
def test_matches_fairscale(name):
    ours, theirs = outcomes(cases, name)
    assert_like_fairscale(ours, theirs)
    assert ours[0].warnings == []


def second_step(call, wrap):
    net, x = stack(wrap).cuda(), batch()
    call(net, x).sum().backward()
    net.zero_grad()
    before, start = torch.cuda.memory_allocated(), simulator.modelled_time() if SIMULATED else 0
    simulator.host_waits.clear()
    losses = []
    forward = peak_of(lambda: losses.append(call(net, x).sum())) - before
    kept = torch.cuda.memory_allocated() - before
    backward = peak_of(losses[0].backward) - before
    waits, time = simulator.host_waits.total(), simulator.modelled_time() - start if SIMULATED else 0
    return {"kept": kept, "peak": max(forward, backward), "waits": waits, "time": time}


@in_every_form(measures)
def steps(wrap):
    return [second_step(call, wrap) for call in (lambda net, x: net(x), under_autocast)]


@pytest.mark.parametrize("form", FORMS)
def test_needs_no_more_memory_than_fairscale(form):
    [ours], [theirs] = outcomes(measures, f"steps-{form}")
    for new, old in zip(ours.value, theirs.value, strict=True):
        assert new["kept"] <= old["kept"] and new["peak"] <= old["peak"]


@pytest.mark.parametrize("form", ["offloaded", "reentrant_offloaded"])
def test_offloading_leaves_only_the_loss_on_the_gpu(form):
    [kept], [offloaded] = (measures.outcomes(f"steps-{each}", "fsdp1", 1) for each in ("default", form))
    input_bytes = 4 * WIDTH * WIDTH * 4
    assert (kept.value[0]["kept"] // input_bytes, offloaded.value[0]["kept"] // input_bytes) == (4, 0)


@simulated_only
@pytest.mark.parametrize("form", FORMS)
def test_never_makes_the_host_wait(form):
    [ours], [theirs] = outcomes(measures, f"steps-{form}")
    assert not ours.races
    for new, old in zip(ours.value, theirs.value, strict=True):
        assert new["waits"] == 0 and new["time"] <= old["time"]


class OnItsOwnStream(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.stream = block(), torch.cuda.Stream()

    def forward(self, x):
        outside = torch.cuda.current_stream()
        self.stream.wait_stream(outside)
        x.record_stream(self.stream)
        with torch.cuda.stream(self.stream):
            output = self.block(x)
        outside.wait_stream(self.stream)
        output.record_stream(outside)
        return output


def bfloat16_autocast(wrap):
    return trained(stack(wrap), functools.partial(under_autocast, dtype=torch.bfloat16))


def a_stream_inside(wrap):
    return trained(nn.Sequential(nn.Linear(WIDTH, WIDTH), wrap(OnItsOwnStream())))


def both_ways(function, wrap):
    results = []
    for each in (wrap, lambda module: module):
        torch.manual_seed(0)
        results.append(function(each))
    return results


for function, form in itertools.product([bfloat16_autocast, a_stream_inside], FORMS):
    job = functools.partial(with_form, functools.partial(both_ways, function), form)
    unwrapped(job, f"{function.__name__}-{form}")


@pytest.mark.parametrize("name", unwrapped.jobs)
def test_matches_the_unwrapped_module(name):
    [outcome] = unwrapped.outcomes(name, "fsdp1", world_size=1)
    assert not outcome.races
    assert_same(*outcome.value)
    assert ["autocast dtype" in warning for warning in outcome.warnings] == [True] * name.startswith("bfloat16")


def gradient_passes(name, lib):
    """Whether a gradient gets through an offloading checkpoint."""
    x = batch().requires_grad_()
    net = OFFLOADING[name](lib, functools.partial(lib.checkpoint_wrapper, offload_to_cpu=True)).cuda()
    net(x).sum().backward()
    return x.grad is not None


OFFLOADING = {
    "an activation": lambda lib, wrap: nn.Sequential(wrap(nn.GELU()), block()),
    "frozen": lambda lib, wrap: nn.Sequential(wrap(block().requires_grad_(False)), block()),
    "part of a unit": lambda lib, wrap: lib.FSDP(nn.Sequential(wrap(block()), block())),
    "a whole unit": lambda lib, wrap: lib.FSDP(wrap(block())),
    "around a unit": lambda lib, wrap: lib.FSDP(nn.Sequential(wrap(lib.FSDP(block())), block())),
}
offloading = Cases()
for name in OFFLOADING:
    offloading(functools.partial(gradient_passes, name), name)


@pytest.mark.parametrize("name", OFFLOADING)
def test_warns_exactly_where_fairscales_offloading_stopped_the_gradient(name):
    [ours], [theirs] = outcomes(offloading, name)
    assert (ours.value, ours.races, theirs.value) == (True, [], name in ("a whole unit", "around a unit"))
    assert sum("stopped there" in warning for warning in ours.warnings) == (not theirs.value)
