"""MOELayer and its gate give fairscale's numbers, bit for bit."""

import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.helpers.scenarios import Scenarios, error_of
from tests.moe.experts import WIDTH, batch, keep_experts_apart, mixture, train
from tests.support.equality import TOLERANCE, assert_same
from tests.support.libraries import Library

OURS, THEIRS = Library("fs_compat"), Library("fairscale")
scenario = Scenarios()


@scenario
def one_expert_on_each_rank(lib):
    return train(mixture(lib, local_experts=1))


@scenario
def two_experts_on_each_rank(lib):
    net = mixture(lib)
    members = net[1].world_size, net[1].num_local_experts, net[1].group is dist.group.WORLD
    return train(net), members, [getattr(parameter, "expert", None) for parameter in net.parameters()]


@scenario
def in_subgroups(lib):
    return train(mixture(lib, group=subgroup()))


def subgroup():
    """Ranks 0 and 2 together, and rank 1 alone."""
    ranks = range(dist.get_world_size())
    return dist.new_subgroups_by_enumeration([list(part) for part in (ranks[::2], ranks[1::2]) if part])[0]


@scenario
def evaluation(lib):
    net = mixture(lib).eval()
    with torch.no_grad():
        return [net(batch(0)) for _ in range(2)]


@scenario
def autocast(lib):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        return train(mixture(lib))


@scenario
def checkpointed_experts(lib):
    net = mixture(lib)
    for expert in net[1].experts:
        lib.checkpoint_wrapper(expert)
    return train(net)


@scenario
def checkpointed_layer(lib):
    net = mixture(lib)
    lib.checkpoint_wrapper(net[1])
    return train(net, balance=0)


@scenario
def checkpointed_layer_whose_balancing_loss_has_no_gradient(lib):
    net = mixture(lib)
    lib.checkpoint_wrapper(net[1], **({"use_reentrant": True} if lib.name == "fs_compat" else {}))
    return train(net)


@scenario
def ddp_over_everything(lib):
    return train(DDP(mixture(lib)))


@scenario
def ddp_without_the_experts(lib):
    return train(DDP(keep_experts_apart(mixture(lib))))


@scenario
def ddp_over_replicas_of_the_experts(lib):
    return train(DDP(mixture(lib, group=dist.new_subgroups(1)[0])))


@scenario
def experts_in_fsdp_units_of_one_rank(lib):
    net, alone = mixture(lib), dist.new_subgroups(1)[0]
    for index, expert in enumerate(net[1].experts):
        net[1].experts[index] = lib.FSDP(expert, process_group=alone)
    return train(lib.FSDP(net, bucket_cap_mb=0))


@scenario
def resumed_from_the_other_library(lib):
    other, file = mixture(OURS if lib.name == "fairscale" else THEIRS), io.BytesIO()
    torch.save(train(other)[1], file)
    net = mixture(lib, seed=7)
    net.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return train(net, range(3, 5))


@scenario.without_oracle
def checkpointed_layer_with_its_balancing_loss(lib):
    net = mixture(lib)
    lib.checkpoint_wrapper(net[1])
    return train(net)


@scenario.without_oracle
def other_dtypes(lib):
    """Two experts that change nothing have room for all tokens, and each token's weights add up to 1."""
    moe, results = lib.module("nn.moe"), {}
    experts = nn.ModuleList(nn.Identity() for _ in range(2 // dist.get_world_size()))
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        tokens = batch(0).to(dtype).requires_grad_()
        output = moe.MOELayer(moe.Top2Gate(WIDTH, 2), experts).to(dtype)(tokens)
        output.sum().backward()
        results[dtype] = (output.detach(), tokens.grad), (tokens.detach(), torch.ones_like(tokens))
    return results


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("name", scenario.with_oracle())
def test_same_as_fairscale(name, world_size):
    assert_same(scenario.ours(name, world_size), scenario.theirs(name, world_size))


def test_the_gate_stays_random_in_eval_mode():
    first, second = scenario.ours("evaluation", 2)[0]
    assert not torch.equal(first, second)


def test_a_checkpointed_layers_balancing_loss_trains_the_gate_and_warns():
    unwrapped = [rank[0] for rank in scenario.theirs("two_experts_on_each_rank", 2)]
    assert_same(scenario.ours("checkpointed_layer_with_its_balancing_loss", 2), unwrapped)
    assert "MOELayer.l_aux" in scenario.warned("checkpointed_layer_with_its_balancing_loss", 2)[0]


@pytest.mark.parametrize("world_size", [1, 2])
def test_other_dtypes_work(world_size):
    for rank in scenario.ours("other_dtypes", world_size):
        for dtype, (actual, expected) in rank.items():
            assert_same(actual, expected, TOLERANCE.get(dtype, TOLERANCE[torch.float32]))


def test_ddp_warns_only_where_it_overwrites_experts():
    (warning,) = scenario.warned("ddp_over_everything", 2)
    assert "_ddp_params_and_buffers_to_ignore" in warning
    assert not scenario.warned("ddp_over_everything", 1)
    assert not scenario.warned("ddp_without_the_experts", 2)
    assert not scenario.warned("ddp_over_replicas_of_the_experts", 2)


def test_the_warnings_advice_keeps_the_experts_apart():
    def agree(name, key):
        return torch.equal(*[state[f"module.1.{key}.weight"] for _, state in scenario.ours(name, 2)])

    assert agree("ddp_over_everything", "experts.0.layers.0")
    assert agree("ddp_without_the_experts", "gate.wg")
    assert not agree("ddp_without_the_experts", "experts.0.layers.0")


def gating(lib, dtype, favour):
    torch.manual_seed(0)
    logits = (torch.randn(24, 6) + favour * torch.arange(6)).to(dtype).requires_grad_()
    loss, weights, routes = lib.module("nn.moe.top2gate").top2gating(logits)
    (loss + (weights * torch.randn_like(weights)).sum()).backward()
    return loss.detach(), weights.detach(), routes, logits.grad


@pytest.mark.parametrize("favour", [0, 3, 200], ids=["even", "full experts", "weights of zero"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_gating(dtype, favour):
    assert_same(gating(OURS, dtype, favour), gating(THEIRS, dtype, favour))


def test_the_gates_helpers():
    def results(gate):
        torch.manual_seed(0)
        return gate.gumbel_rsample((2, 3), torch.device("cpu")), gate.one_hot(torch.tensor([[2, 0], [1, 1]]), 4)

    assert_same(results(OURS.module("nn.moe.top2gate")), results(THEIRS.module("nn.moe.top2gate")))


def layer(lib, choices=2):
    moe = lib.module("nn.moe")
    return moe.MOELayer(moe.Top2Gate(WIDTH, choices), nn.ModuleList([nn.Identity(), nn.Identity()]))


BAD_INPUT = {
    "one tensor": lambda lib: layer(lib)(batch(0), batch(1)),
    "shape (6, 4)": lambda lib: layer(lib)(batch(0)[0]),
    "sequences, 1,": lambda lib: layer(lib)(batch(0)[:1]),
    "tokens, 12,": lambda lib: layer(lib, choices=5)(batch(0)),
    "tokens, 0,": lambda lib: lib.module("nn.moe.top2gate").top2gating(torch.ones(0, 2)),
    "among 4 experts": lambda lib: layer(lib, choices=4)(batch(0)),
    "one class": lambda lib: lib.module("nn.moe.top2gate").one_hot(torch.tensor([0]), 0),
}
mistakes = Scenarios()
mistakes.update({cause: functools.partial(error_of, mistake) for cause, mistake in BAD_INPUT.items()})


@pytest.mark.parametrize("cause", BAD_INPUT)
def test_bad_input_raises_fairscales_type_and_names_the_cause(cause):
    ((kind, message),) = mistakes.ours(cause)
    assert kind == mistakes.theirs(cause)[0][0]
    assert cause in message


def test_no_process_group():
    kind, message = error_of(layer, OURS)
    assert kind == error_of(layer, THEIRS)[0]
    assert "init_process_group" in message
