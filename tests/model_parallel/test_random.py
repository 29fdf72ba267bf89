"""Named random streams. Without a GPU, fairscale's run here on the CPU's generator."""

import pytest
import torch
import torch.distributed as dist

from tests.helpers.scenarios import Scenarios, error_of
from tests.support.equality import assert_same

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the streams are the CPU's only without a GPU")


def prepare(lib):
    lib.module("nn.model_parallel").initialize_model_parallel(dist.get_world_size())
    if lib.name == "fairscale":
        torch.cuda.get_rng_state, torch.cuda.manual_seed = torch.get_rng_state, torch.default_generator.manual_seed
        lib.module("nn.model_parallel.random")._set_cuda_rng_state = torch.set_rng_state


scenario = Scenarios(prepare)


def seeded(lib):
    random = lib.module("nn.model_parallel.random")
    with pytest.MonkeyPatch.context() as patch:
        if lib.name == "fairscale":
            patch.setattr(torch.cuda, "is_available", lambda: True)
        random.model_parallel_cuda_manual_seed(5)
    torch.manual_seed(5)
    return random, random.get_cuda_rng_tracker()


@scenario
def streams(lib):
    _, tracker = seeded(lib)
    tracker.add("mine", 1)
    saved, draws = tracker.get_states(), []
    for names in [(), ("mine",), ()]:
        with tracker.fork(*names):
            draws.append(torch.rand(2))
        draws.append(torch.rand(2))
    tracker.set_states(saved)
    with tracker.fork():
        draws.append(torch.rand(2))
    mistakes = [
        error_of(tracker.add, "mine", 2),
        error_of(tracker.add, "new", 1),
        error_of(tracker.fork("?").__enter__),
    ]
    return draws, [mistake is not None for mistake in mistakes]


@scenario
def checkpoint_replays_them(lib):
    random, tracker = seeded(lib)

    def noisy(x):
        with tracker.fork():
            x = x * torch.rand(4)
        return x * torch.rand(4)

    x = torch.ones(4, requires_grad=True)
    output = random.checkpoint(noisy, random.checkpoint(noisy, x))
    output.sum().backward()
    return output.detach(), x.grad, noisy(torch.ones(4))


@pytest.mark.parametrize("name", scenario.with_oracle())
def test_matches_fairscale(name):
    assert_same(scenario.ours(name, 2), scenario.theirs(name, 2))


def test_ranks_differ_inside_the_stream_and_agree_outside():
    (first, _), (second, _) = scenario.ours("streams", 2)
    assert not torch.equal(first[0], second[0])
    assert torch.equal(first[1], second[1])
