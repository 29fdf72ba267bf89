"""The small helpers give what fairscale's give."""

import collections
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.helpers.scenarios import Scenarios, error_of
from tests.support.equality import assert_same

scenario = Scenarios()
Pair = collections.namedtuple("Pair", "left right")


def nested():
    x = torch.arange(3.0)
    packed = nn.utils.rnn.pack_sequence([x])
    return [
        x,
        (x, None),
        {"a": Pair(x, "b")},
        collections.OrderedDict(z=x),
        collections.defaultdict(int, k=x),
        {1},
        packed,
    ]


@scenario
def containers(lib):
    helpers, x = lib.module("internal.containers"), torch.ones(1)
    keys, flat = helpers.pack_kwargs(1, x, b=2, a=x)
    return (
        repr(helpers.apply_to_tensors(torch.neg, nested())),
        repr(helpers.apply_to_type(lambda value: isinstance(value, int), str, nested())),
        (keys, flat, helpers.unpack_kwargs(keys, flat), helpers.unpack_kwargs((), flat)),
        [(split := helpers.split_non_tensors(value), helpers.unpack_non_tensors(*split)) for value in (x, flat, ())],
        error_of(helpers.unpack_kwargs, keys, (1,))[0],
        error_of(helpers.unpack_non_tensors, (), helpers.split_non_tensors(flat)[1])[0],
    )


@scenario
def parameters(lib):
    helpers = lib.module("internal.params")
    torch.manual_seed(0)
    norms = []
    for dtype in (torch.float32, torch.float16):
        weights = [nn.Parameter(torch.ones(size, dtype=dtype)) for size in (5, 300, 2)]
        for weight in weights[:2]:
            weight.grad = torch.randn_like(weight)
        norms += [helpers.calc_grad_norm(some, p) for some in (weights, weights[0], []) for p in (1, 2, 3.5, math.inf)]
    moved = helpers.recursive_copy_to_device(nested()[:6], non_blocking=False, device=torch.device("meta"))
    return norms, repr(moved), helpers.get_global_rank(dist.group.WORLD, 1)


@scenario
def groups_and_chunks(lib):
    helpers = lib.module("internal.parallel")
    cached = helpers.get_process_group_cached
    helpers.validate_process_group(torch.device("cpu"), cached())
    return (
        [
            helpers.chunk_and_pad(torch.arange(size * 2).view(2, size), parts)
            for size in (1, 3, 5)
            for parts in (1, 3, 4)
        ],
        [
            cached() is cached(),
            cached() is cached("default"),
            cached() is cached(helpers.ProcessGroupName.reduce_scatter),
        ],
        [cached(ranks=[1, 0, 1]) is cached(ranks=[0, 1]), cached().size()],
    )


@scenario
def state_dicts(lib):
    helpers = lib.module("internal.state_dict")
    net = nn.Sequential(nn.Tanh(), nn.ModuleDict({"a": nn.Sequential(nn.Tanh())}))
    state = {"a.x": 1, "b": 2, "a.y": 3}
    helpers.replace_by_prefix_(state, "a.", "module.a.")
    paths = [
        [path for path, _ in helpers.find_module_instances(net, kind)] for kind in (nn.Tanh, nn.Sequential, nn.ReLU)
    ]
    return paths, state, error_of(helpers.replace_by_prefix_, state, "a", "a")[0]


@scenario
def versions(lib):
    parse = lib.module("internal").torch_version
    return parse(), [parse(text) for text in ["1.8.0", "2.10.1+cu121", "1.8.0a0fb", "1.9", "", "main"]]


@scenario
def patched_batchnorm(lib):
    net = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False))
    net[1].disable_patch_batchnorm = True
    handles = lib.module("nn.checkpoint.checkpoint_utils").patch_batchnorm(net)
    x = torch.arange(6.0).view(3, 2).requires_grad_()
    torch.utils.checkpoint.checkpoint(net, x, use_reentrant=True).sum().backward()
    for handle in handles:
        handle.remove()
    with torch.no_grad():
        net(x)
    return dict(net.state_dict()), len(handles)


@pytest.mark.parametrize("name", scenario.with_oracle())
def test_matches_fairscale(name):
    assert_same(scenario.ours(name, 2), scenario.theirs(name, 2))


@scenario.without_oracle
def older_helpers(lib):
    sent = lib.module("optim.utils").broadcast_object({"rank": [torch.tensor(dist.get_rank())]}, src_rank=1)
    group = lib.module("utils.testing").DummyProcessGroup(rank=2, size=5)
    lib.module("utils.parallel").validate_process_group(torch.device("cuda"), group)
    last_only = dist.new_group([1])
    return (
        sent,
        group.rank(),
        group.size(),
        dist.get_rank() and lib.module("utils.params").get_global_rank(last_only, 0),
    )


def test_older_helpers():
    assert_same(scenario.ours("older_helpers", 2), [({"rank": [torch.tensor(1)]}, 2, 5, rank) for rank in (0, 1)])
