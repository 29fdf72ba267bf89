"""OSS under torch's DDP gives what fairscale's gives."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD, Adam, AdamW

from tests.helpers.scenarios import Scenarios, error_of
from tests.optim.training import loss_of, model, train, weights
from tests.support.equality import TOLERANCE, assert_same
from tests.support.libraries import on_fairscale, on_fs_compat

scenario = Scenarios()


def oss(lib, *args, **kwargs):
    return lib.module("optim").OSS(*args, **kwargs)


@scenario
def groups_and_a_schedule(lib):
    net = model()
    groups = [{"params": net[0].parameters(), "lr": 0.05}, {"params": net[2:].parameters(), "weight_decay": 0.1}]
    optimizer = oss(lib, groups, AdamW, lr=0.01, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps=9)
    return train(DDP(net), optimizer, before_step=schedule.step), optimizer.state_dict(all_ranks=True)


@scenario
def the_same_share_on_each_rank(lib):
    net = model()
    net[0].weight.requires_grad_(False)
    optimizer = oss(lib, net.parameters(), SGD, lr=0.1, momentum=0.9)
    train(DDP(net), optimizer)
    shares = [[[p.shape for p in group["params"]] for group in rank] for rank in optimizer.partition_parameters()]
    facts = optimizer.rank, optimizer.world_size, optimizer.global_rank, optimizer.backend, optimizer.group.size()
    return shares, optimizer.optim.state_dict(), facts, optimizer.in_super_constructor


@scenario
def a_group_added_later(lib):
    net = model()
    wrapped, optimizer = DDP(net), oss(lib, net[4].parameters(), Adam, lr=0.01)
    train(wrapped, optimizer)
    optimizer.add_param_group({"params": net[:4].parameters(), "lr": 0.1})
    return train(wrapped, optimizer), optimizer.state_dict(all_ranks=True)


@scenario
def clipping(lib):
    results = []
    for options in [{}, {"norm_type": 1}, {"norm_type": math.inf}, {"filter_params_fn": lambda found: found[:1]}]:
        net = model()
        optimizer = oss(lib, net.parameters(), lr=0.1)
        results.append(
            train(DDP(net), optimizer, before_step=functools.partial(optimizer.clip_grad_norm, 0.05, **options))
        )
    return results


@scenario
def ranks_with_no_parameters(lib):
    torch.manual_seed(0)
    net = nn.Linear(8, 3, bias=False)
    optimizer = oss(lib, net.parameters(), Adam, lr=0.01)
    history = train(DDP(net), optimizer, before_step=lambda: optimizer.clip_grad_norm(0.1))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict(all_ranks=True)))
    return history, train(DDP(net), optimizer)


@scenario
def unfreezing(lib):
    net = model()
    net[0].requires_grad_(False)
    optimizer = oss(lib, net.parameters(), Adam, lr=0.01)
    train(net, optimizer)
    net[0].requires_grad_(True)
    optimizer.refresh_trainable()
    return train(net, optimizer)


@scenario
def broadcasting_in_fp16(lib):
    net = model()
    optimizer = oss(lib, net.parameters(), lr=0.1)
    optimizer.broadcast_fp16 = True  # As Lightning sets it.
    return train(DDP(net), optimizer)


@scenario
def state_on_the_last_rank_only(lib):
    net, last = model(), dist.get_world_size() - 1
    optimizer = oss(lib, net.parameters(), Adam, lr=0.01)
    train(DDP(net), optimizer)
    optimizer.consolidate_state_dict(recipient_rank=last)
    return optimizer.state_dict() if dist.get_rank() == last else error_of(optimizer.state_dict)[0]


@scenario
def a_subclass_around_an_optimizer_with_keywords(lib):
    class Scaled(SGD):
        supports_flat_params = True

        def step(self, closure=None, scale=1.0):
            self.param_groups[0]["last_scale"] = scale
            return super().step(closure)

    class Forwarding(lib.module("optim").OSS):
        def __getattr__(self, name):
            if name.startswith("supports"):
                return getattr(self.optim, name)
            raise AttributeError(name)

    net, hooked = model(), []
    optimizer = Forwarding(SGD(net.parameters(), lr=0.1).param_groups, Scaled, group=dist.group.WORLD, lr=0.1)
    optimizer.register_step_post_hook(lambda *args: hooked.append(None))

    def closure():
        loss = loss_of(net, 0)
        loss.backward()
        return loss.detach()

    loss = optimizer.step(closure, scale=3.0)
    return loss, weights(net), optimizer.supports_flat_params, optimizer.param_groups[0]["last_scale"], len(hooked)


@scenario
def a_subgroup(lib):
    members = list(range(dist.get_world_size()))[-2:]
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        return None
    net = model()
    optimizer = oss(lib, net.parameters(), Adam, group, lr=0.01)
    return train(DDP(net, process_group=group), optimizer), optimizer.state_dict(all_ranks=True), optimizer.global_rank


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("name", scenario.with_oracle())
def test_matches_fairscale(name, world_size):
    assert_same(scenario.ours(name, world_size), scenario.theirs(name, world_size))
    assert scenario.warned(name, world_size) == []


@scenario.without_oracle
def old_and_mixed_state(lib):
    """Adam's step as a number, and fp32 state for bfloat16 weights beside fp32 ones."""
    net = model()
    plain = Adam(net.parameters(), lr=0.01)
    train(net, plain)
    saved = copy.deepcopy(plain.state_dict())
    for state in saved["state"].values():
        state["step"] = 3
    net[0].bfloat16()
    optimizer, untouched = oss(lib, net.parameters(), Adam, lr=0.5), copy.deepcopy(saved)
    optimizer.load_state_dict(saved)
    assert_same(saved, untouched)
    owned = optimizer.optim.state.values()
    facts = {(state["exp_avg"].dtype, state["step"].item()) for state in owned}, optimizer.optim.param_groups[0]["lr"]
    return facts, len(owned), isinstance(optimizer, ZeroRedundancyOptimizer)


def test_loading_keeps_dtypes_upgrades_steps_and_takes_only_a_share():
    ranks = scenario.ours("old_and_mixed_state", 2)
    assert [(facts, is_torchs) for facts, _, is_torchs in ranks] == [(({(torch.float32, 3.0)}, 0.01), True)] * 2
    assert sum(count for _, count, _ in ranks) == 6


@scenario.without_oracle
def unfreezing_with_no_refresh(lib):
    def run(build):
        net = model()
        net[:4].requires_grad_(False)
        optimizer = build(net.parameters())
        clip = getattr(optimizer, "clip_grad_norm", functools.partial(nn.utils.clip_grad_norm_, list(net.parameters())))
        train(DDP(net), optimizer, before_step=lambda: clip(0.05))
        net.requires_grad_(True)
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
        clip(0.05)
        return train(DDP(net), optimizer, before_step=lambda: clip(0.05))

    return run(lambda params: oss(lib, params, Adam, lr=0.01)), run(lambda params: Adam(params, lr=0.01))


def test_parameters_unfrozen_later_are_clipped_and_shared():
    for sharded, plain in scenario.ours("unfreezing_with_no_refresh", 2):
        assert_same(sharded, plain, TOLERANCE[torch.float32])
    [warning] = scenario.warned("unfreezing_with_no_refresh", 2)
    assert "counts every gradient" in warning


def after(change, refresh):
    """Whether the ranks still agree when `change` has been made to a model whose first layer was frozen."""

    def job(lib):
        net = model()
        net[0].requires_grad_(False)
        optimizer = oss(lib, net.parameters(), lr=0.1)
        change(net)
        if refresh:
            optimizer.refresh_trainable()
        every = [None] * dist.get_world_size()
        dist.all_gather_object(every, train(DDP(net), optimizer)[1])
        return all(torch.equal(value, every[-1][key]) for key, value in every[0].items())

    return job


changed = Scenarios()
CHANGES = {
    "unfrozen": lambda net: net.requires_grad_(True),
    "cast": lambda net: net.double(),
    "given new data": lambda net: setattr(net[2].weight, "data", net[2].weight.data * 2),
}
for name, change in CHANGES.items():
    changed[name], changed[f"{name} and refreshed"] = after(change, False), after(change, True)


@pytest.mark.parametrize("name", changed)
def test_warns_exactly_where_fairscales_ranks_drifted_apart(name):
    refreshed = name.endswith("refreshed")
    assert changed.theirs(name, 2) == [refreshed] * 2
    assert changed.ours(name, 2) == [True] * 2
    assert ["drifted apart" in warning for warning in changed.warned(name, 2)] == [True] * (not refreshed)
    assert changed.warned(name, 1) == []


class TunedAdamW(AdamW):
    def __init__(self, params, **options):
        super().__init__(params, **{**options, "eps": 1e-6})


@scenario.without_oracle
def rebuilt_from_an_optimizer(lib):
    """As Lightning does it."""
    kinds = [AdamW, TunedAdamW, Adam, functools.partial(Adam, weight_decay=0.1, decoupled_weight_decay=True)]
    kinds += [getattr(torch.optim, name) for name in ("SGD", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adafactor")]
    results = []
    for kind in kinds:
        net, plain = model(), model()
        given = kind(net.parameters(), lr=0.01)
        given.load_state_dict(given.state_dict())
        optimizer = oss(lib, params=given.param_groups, optim=type(given), **given.defaults)
        results.append((train(DDP(net), optimizer), train(DDP(plain), kind(plain.parameters(), lr=0.01))))
    wrong = [{"weight_decya": 0.1}, {"decoupled_weight_decay": False}]
    return results, [error_of(oss, lib, model().parameters(), AdamW, **options)[0] for options in wrong]


def test_takes_the_groups_and_defaults_of_torchs_optimizers():
    for results, errors in scenario.ours("rebuilt_from_an_optimizer", 2):
        for sharded, plain in results:
            assert_same(sharded, plain)
        assert errors == ["TypeError"] * 2


@scenario.without_oracle
def mistakes(lib):
    optimizer = oss(lib, model().parameters(), lr=0.1)
    other = SGD(model()[0].parameters(), lr=0.7).state_dict()
    first_only = dist.new_group([0])
    return (
        error_of(optimizer.consolidate_state_dict, 5),
        error_of(optimizer.load_state_dict, other),
        optimizer.param_groups[0]["lr"],
        error_of(oss, lib, model().parameters(), group=first_only, lr=0.1),
    )


def test_mistakes_are_named():
    recipient, other_model, rate, outsider = scenario.ours("mistakes", 2)[1]
    assert recipient == ("ValueError", "recipient_rank is 5, but the group has 2 ranks.")
    assert "size" in other_model[1] and rate == 0.1
    assert "Rank 1 is not in the group" in outsider[1]


def test_no_process_group():
    from fs_compat.optim import OSS

    with pytest.raises(ValueError, match="init_process_group"):
        OSS(model().parameters(), lr=0.1)


@pytest.mark.parametrize(
    "saves, resumes, ranks_before, ranks_after",
    [(on_fairscale, on_fs_compat, 2, 2), (on_fairscale, on_fs_compat, 1, 3), (on_fs_compat, on_fairscale, 3, 1)],
)
def test_a_run_resumes_in_the_other_library(saves, resumes, ranks_before, ranks_after, tmp_path):
    def save(lib):
        net = model()
        optimizer = oss(lib, net.parameters(), AdamW, lr=0.01)
        train(DDP(net), optimizer)
        optimizer.consolidate_state_dict()
        if dist.get_rank() == 0:
            torch.save([net.state_dict(), optimizer.state_dict()], tmp_path / "run.pt")

    def resume(lib):
        results = []
        for build in (functools.partial(oss, lib, optim=AdamW), AdamW):
            net, saved = model(seed=1), torch.load(tmp_path / "run.pt")
            optimizer = build(net.parameters(), lr=0.5)
            net.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
            results.append(train(DDP(net), optimizer, range(3, 6)))
        return results

    saves(save, ranks_before)
    for sharded, plain in resumes(resume, ranks_after):
        assert_same(sharded, plain)
