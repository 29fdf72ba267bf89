"""`get_shard_from_optim_state_dict` takes what gathering gave, and what `convert` merged."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fs_compat.convert import convert
from tests.helpers.scenarios import Scenarios, error_of
from tests.optim.training import loss_of, train
from tests.support.equality import TOLERANCE, assert_same
from tests.support.libraries import on_fairscale, on_fs_compat

WRAPPINGS = ["flat", "unflattened", "grouped", "one unit"]
scenario = Scenarios()


def build(lib, wrapping, kind=torch.optim.AdamW):
    torch.manual_seed(0)
    shard = functools.partial(lib.FSDP, flatten_parameters=wrapping in ("flat", "one unit"))
    inner = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 8))
    net = nn.Sequential(nn.Linear(8, 8), inner if wrapping == "one unit" else shard(inner), nn.Linear(8, 8))
    net[2].weight = net[0].weight
    net = shard(net)
    groups = list(net.parameters())
    if wrapping == "grouped":
        biases = [p for name, p in net.named_parameters() if "bias" in name]
        others = [p for name, p in net.named_parameters() if "bias" not in name]
        groups = [{"params": others}, {"params": biases, "lr": 0.05}]
    return net, kind(groups, lr=0.01)


def train_alike(net, optimizer, steps):
    """Every rank has the same data, so the number of ranks does not matter."""
    for step in steps:
        optimizer.zero_grad()
        loss_of(net, step, rank=0).backward()
        optimizer.step()
    return dict(sorted(net.state_dict().items()))


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """For each wrapping, the merged checkpoint of three ranks of fairscale, and the weights that they went on to."""
    folder = tmp_path_factory.mktemp("runs")

    def job(lib):
        ends = {}
        for wrapping in WRAPPINGS:
            net, optimizer = build(lib, wrapping)
            train_alike(net, optimizer, range(2))
            saved = {"weights": net.local_state_dict(), "meta": net.local_metadata_dict()}
            torch.save({**saved, "optimizer": optimizer.state_dict()}, folder / f"{wrapping}-{dist.get_rank()}.pt")
            ends[wrapping] = train_alike(net, optimizer, range(2, 4))
        return ends

    ends, runs = on_fairscale(job, 3)[0], {}
    for wrapping in WRAPPINGS:
        convert(sorted(folder.glob(f"{wrapping}-*.pt")), folder / f"{wrapping}.pt")
        runs[wrapping] = torch.load(folder / f"{wrapping}.pt"), ends[wrapping]
    return runs


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_merged_checkpoint_resumes_with_any_wrapping(merged, world_size):
    def resume(saved_as, wrapping, lib):
        net, optimizer = build(lib, wrapping)
        checkpoint = copy.deepcopy(merged[saved_as][0])
        net.load_state_dict(checkpoint["weights"])
        optimizer.load_state_dict(net.get_shard_from_optim_state_dict(checkpoint["optimizer"]))
        return train_alike(net, optimizer, range(2, 4))

    resumed = Scenarios()
    rewrapped = [("flat", "unflattened"), ("unflattened", "flat"), ("flat", "one unit")]
    for pair in [*zip(WRAPPINGS, WRAPPINGS, strict=True), *rewrapped]:
        resumed[pair] = functools.partial(resume, *pair)
    for pair in resumed:
        assert_same(resumed.ours(pair, world_size), [merged[pair[0]][1]] * world_size, TOLERANCE[torch.float32])
        reordered = pair == ("flat", "unflattened")
        assert ["model.parameters()" in text for text in resumed.warned(pair, world_size)] == [True] * reordered


def test_a_state_that_does_not_fit_is_refused_and_left_whole(merged):
    def job(lib):
        net, _ = build(lib, "flat")
        grouped = copy.deepcopy(merged["grouped"][0]["optimizer"])
        unknown, late, resized = (copy.deepcopy(merged["flat"][0]["optimizer"]) for _ in range(3))
        unknown["param_groups"][0]["params"].append("head.weight")
        late["state"]["0.bias"]["step"] += 1
        resized["state"]["1.0.weight"]["exp_avg"] = torch.ones(8, 5)
        states = [grouped, unknown, late, resized, {"state": {}, "param_groups": [{"params": [0, 1]}]}]
        before = copy.deepcopy(states)
        errors = [error_of(net.get_shard_from_optim_state_dict, state)[1] for state in states]
        assert_same(states, before)
        return errors

    [(grouped, unknown, late, resized, one_ranks)] = on_fs_compat(job, 1)
    assert "'0.weight' is flattened together" in grouped and "at another step" in late
    assert "'head.weight', which the model does not have" in unknown
    assert "'1.0.weight' has shape [8, 5], not [5, 8]" in resized
    assert "not the result of gather_full_optim_state_dict() or of fs-migrate convert" in one_ranks


class CountsInPython(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["step"] = self.state[parameter].get("step", 0) + 1


@scenario
def round_trips(lib):
    results = []
    for wrapping, kind in [
        ("flat", torch.optim.Adam),
        ("flat", CountsInPython),
        ("grouped", torch.optim.NAdam),
        ("unflattened", lambda parameters, lr: torch.optim.Adam(parameters[::-1], lr)),
    ]:
        net, optimizer = build(lib, wrapping, kind)
        train(net, optimizer)
        whole = [net.gather_full_optim_state_dict(optimizer)]
        dist.broadcast_object_list(whole)
        results.append((net.get_shard_from_optim_state_dict(whole[0]), optimizer.state_dict()))
    return results


@pytest.mark.parametrize("world_size", [1, 2])
def test_gathering_and_sharding_keep_the_order_and_the_type_of_step(world_size):
    for back, original in scenario.ours("round_trips", world_size)[-1]:
        assert_same(back["param_groups"], original["param_groups"])
        assert_same(back["state"], dict(sorted(original["state"].items())))
        assert type(back["state"][0]["step"]) is type(original["state"][0]["step"])
