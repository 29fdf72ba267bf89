"""What only a GPU can get wrong in FSDP: where things are, copies in flight, and autograd's second thread."""

import functools
import threading

import pytest
import torch
from torch import nn

from tests.gpu import simulator
from tests.gpu.harness import (
    Cases,
    assert_like_fairscale,
    every_engine,
    peak_of,
    run,
    simulated_only,
)
from tests.runtime.models import Apply, batch, block, gradients, loss_of, sharder, stack, train, weights

cases = Cases()


def each_layout(job):
    for flatten in (True, False):
        cases(functools.partial(job, flatten=flatten), f"{job.__name__}-{'flat' if flatten else 'unflattened'}")
    return job


@cases
def inputs_stay_where_they_are(lib):
    model = sharder(lib)(Apply(lambda m, x, lengths: (m.layers(x), lengths), layers=block()))
    return model(batch(0), torch.ones(5))


@each_layout
def offloaded_and_computed_on_a_gpu_that_is_not_current(lib, flatten):
    device = torch.device("cuda", (torch.cuda.current_device() + 1) % torch.cuda.device_count())
    model = sharder(lib, cpu_offload=True, compute_device=device, flatten_parameters=flatten)(block().cpu())
    output = model(batch(0).to(device))
    output.sum().backward()
    return output


@each_layout
def local_state_loaded_after_an_offloaded_forward(lib, flatten):
    model = stack(sharder(lib, cpu_offload=True, flatten_parameters=flatten))
    other = {key: value + 1 for key, value in model.local_state_dict().items()}
    with torch.no_grad():
        loss = loss_of(model, 0)
    model.load_local_state_dict(other)
    return loss, weights(model)


@each_layout
def offloaded_weights_are_summoned_to_the_gpu(lib, flatten):
    model = stack(sharder(lib, cpu_offload=True, flatten_parameters=flatten))
    with model.summon_full_params():
        seen = [parameter.detach().clone() for parameter in model.parameters()]
        model[0].bias.data.fill_(0.5)
    return seen, train(model)


@each_layout
def offloaded_gradients_under_no_sync(lib, flatten):
    def backward(model, step):
        with model.no_sync():
            loss_of(model, step).backward()
        loss_of(model, step + 9).backward()

    return train(stack(sharder(lib, cpu_offload=True, flatten_parameters=flatten)), backward=backward)


def towers_with_a_cpu_operation(lib, flatten, frozen):
    """The right tower waits on the CPU while the GPU's thread runs the left one, so that all ranks keep one order."""
    left_is_done = threading.Event()

    def right(self, x):
        on_cpu = self.before(x).cpu().tanh()
        on_cpu.register_hook(lambda gradient: gradient * left_is_done.wait(60))
        return self.after(on_cpu.cuda())

    shard = sharder(lib, flatten_parameters=flatten)
    hopping = Apply(right, before=nn.Linear(6, 6), after=nn.Linear(6, 6)).requires_grad_(not frozen)
    towers = {"left": shard(nn.Linear(6, 6, bias=False)), "right": shard(hopping)}
    model = shard(nn.Sequential(nn.Linear(6, 6), Apply(lambda m, x: m.left(x) + m.right(x), **towers)))
    towers["left"].params[0].register_hook(lambda gradient: left_is_done.set())
    loss_of(model, 0).backward()
    return gradients(model)


@each_layout
def cpu_operation_inside_a_unit(lib, flatten):
    return towers_with_a_cpu_operation(lib, flatten, frozen=False)


@each_layout
def cpu_operation_inside_a_frozen_unit(lib, flatten):
    return towers_with_a_cpu_operation(lib, flatten, frozen=True)


@pytest.mark.parametrize("name", cases.jobs)
@every_engine
@pytest.mark.parametrize("world_size", [1, 2])
def test_same_as_fairscale(name, engine, world_size):
    ours, theirs = (cases.outcomes(name, library, world_size) for library in [engine, "fairscale"])
    assert_like_fairscale(ours, theirs)
    assert [outcome.warnings for outcome in ours] == [[]] * world_size


def never_moved(lib):
    model = stack(lib.FSDP)
    return train(model), gradients(model)


def moved(lib):
    model = stack(sharder(lib))
    return train(model), gradients(model)


@every_engine
def test_a_model_that_is_never_moved_trains_on_the_gpu(engine):
    assert_like_fairscale(run(never_moved, engine), run(moved, "fairscale"))


def accumulation(lib):
    model = stack(sharder(lib, cpu_offload=True))
    for step in range(2):
        loss_of(model, step).backward()


@every_engine
@pytest.mark.parametrize("world_size", [1, 2])
def test_offloaded_gradients_that_add_up_are_announced(engine, world_size):
    for outcome in run(accumulation, engine, world_size):
        (warning,) = outcome.warnings
        assert "adds them up" in warning


def peak_of_a_backward(lib, hands_on, frozen=False):
    """Eight checkpointed units. Each may return one of its inputs as it is, as T5's blocks do the position bias."""

    def layer(self, x, bias):
        return self.linear(x + bias).tanh(), bias if hands_on else None

    def chain(self, x):
        first = bias = self.bias * 2
        for unit in self.units:
            x, bias = unit(x, bias if hands_on else first)
        return x

    shard = sharder(lib)
    layers = [Apply(layer, linear=nn.Linear(64, 64).requires_grad_(not frozen)) for _ in range(8)]
    units = nn.ModuleList(lib.checkpoint_wrapper(shard(each)) for each in layers)
    model = shard(Apply(chain, units=units, bias=nn.Parameter(torch.ones(64))))
    for _ in range(2000):  # As in a real run, this thread's node numbers are far ahead of the backward thread's.
        torch.ones(1, requires_grad=True) * 2
    in_use = torch.cuda.memory_allocated()
    return peak_of(model(torch.ones(1, 64, device="cuda")).sum().backward) - in_use


@every_engine
def test_a_tensor_that_is_handed_on_keeps_no_unit_gathered(engine):
    with_it, without = (run(functools.partial(peak_of_a_backward, hands_on=flag), engine)[0] for flag in (True, False))
    assert with_it.value < without.value + 64 * 64


@simulated_only
@every_engine
def test_frozen_units_are_freed_during_the_backward(engine):
    (outcome, _) = run(functools.partial(peak_of_a_backward, hands_on=False, frozen=True), engine)
    assert outcome.value < 4 * (4 * 64 * 64)


def host_waits_in_a_step(lib, **options):
    model, inputs = stack(sharder(lib, **options)), batch(0)
    for _ in range(2):
        model.zero_grad(set_to_none=False)
        simulator.host_waits.clear()
        model(inputs).sum().backward()
    return [wait for wait in simulator.host_waits if not wait.startswith(("event", "stream"))]


@simulated_only
@every_engine
@pytest.mark.parametrize("world_size", [1, 2])
def test_an_offloaded_step_has_no_blocking_copy(engine, world_size):
    job = functools.partial(host_waits_in_a_step, cpu_offload=True)
    assert [outcome.value for outcome in run(job, engine, world_size)] == [[]] * world_size
