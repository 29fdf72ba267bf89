"""A model that a policy has sharded trains as the plain model does."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard

import fs_compat.nn
from fs_compat._tables.wrappers import without_wrappers
from fs_compat.policies import PolicyError, apply_policy, by_class, by_name, default_policy
from tests.policies.models import Hybrid, Language
from tests.support.before_and_after import averaging_fully_shard
from tests.support.equality import TOLERANCE, assert_same
from tests.support.ranks import on_ranks

CPU = torch.device("cpu")
POLICIES = {Hybrid: by_class("Stem", "ConvBlock", "AttentionBlock", "Head"), Language: default_policy()}


def with_auto_wrap(model, policy):
    with fs_compat.nn.enable_wrap(policy):
        return fs_compat.nn.auto_wrap(model)


WAYS = {
    "fs_compat": functools.partial(apply_policy, checkpoint=True),
    "auto_wrap": with_auto_wrap,
    "fully_shard": functools.partial(apply_policy, shard=averaging_fully_shard, checkpoint=True),
    "FSDP1": functools.partial(apply_policy, shard=FullyShardedDataParallel, device_id=CPU),
    "auto_wrap_policy": lambda model, policy: FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=CPU),
}


def train(model, build, average=False):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        inputs = torch.randn(4, 3, 4, 4) if build is Hybrid else torch.randint(31, (4, 3))
        losses.append(nn.functional.cross_entropy(model(inputs), torch.arange(4)))
        losses[-1].backward()
        for parameter in model.parameters() if average else ():
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
        optimizer.step()
    return [loss.item() for loss in losses]


def units_in(model):
    kinds = (fs_compat.nn.FullyShardedDataParallel, FullyShardedDataParallel, FSDPModule)
    return {without_wrappers(name) for name, module in model.named_modules() if isinstance(module, kinds)}


@pytest.mark.parametrize(
    ("engine", "ways"), [("fsdp1", list(WAYS)), ("fsdp2", ["fs_compat", "auto_wrap"])], ids=["fsdp1", "fsdp2"]
)
def test_sharded_training_follows_the_plain_model(engine, ways):
    def run(build, way):
        model = WAYS[way](build(), POLICIES[build]) if way else build()
        losses = train(model, build, average=not way)
        whole = StateDictOptions(full_state_dict=True)
        state = get_model_state_dict(model, options=whole) if way == "fully_shard" else model.state_dict()
        build().load_state_dict(state, strict=True)
        if way:
            assert units_in(model) == {"", *POLICIES[build].units(build())}, way
        return losses, dict(sorted(state.items()))

    def job():
        os.environ["FS_COMPAT_ENGINE"] = engine
        with torch.profiler.profile() as profile:
            apply_policy(Language())(torch.zeros(1, 1, dtype=torch.long))
        assert any(event.name.startswith("FSDP::") for event in profile.events()) == (engine == "fsdp2")
        return [{way: run(build, way) for way in [None, *ways]} for build in POLICIES]

    for rank in on_ranks(job, 2):
        for results in rank:
            assert_same(results, dict.fromkeys(results, results[None]), TOLERANCE[torch.float32])


def test_checkpointing_is_inside_sharding_and_may_have_its_own_policy():
    def calls(**options):
        model, seen = Language(), []
        for index, block in enumerate(model.layers):
            block.mlp.register_forward_pre_hook(lambda *_, index=index: seen.append(index))
        model = apply_policy(model, **options)
        with torch.profiler.profile() as profile:
            model(torch.zeros(2, 3, dtype=torch.long)).sum().backward()
        return seen, sum(event.name == "gloo:all_gather" for event in profile.events())

    def job():
        with pytest.raises(PolicyError, match="already sharded"):
            apply_policy(apply_policy(Language(), shard=fully_shard))
        first = by_name(r"layers\.0")
        return calls(), calls(checkpoint=True), calls(checkpoint=first), calls(shard=False, checkpoint=True)

    assert on_ranks(job, 2)[0] == (([0, 1], 5), ([0, 1, 1, 0], 5), ([0, 1, 0], 5), ([0, 1, 1, 0], 0))
