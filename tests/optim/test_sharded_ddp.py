"""ShardedDataParallel gives what fairscale's gives without buckets, and what DDP gives where fairscale is wrong."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Adam

from tests.helpers.scenarios import Scenarios, error_of
from tests.optim.training import batch, gradients, loss_of, model, train, weights
from tests.support.equality import TOLERANCE, assert_same

scenario = Scenarios()


def sharded(lib, net, **options):
    optimizer = lib.module("optim").OSS(net.parameters(), SGD, lr=0.1, momentum=0.9, weight_decay=0.01)
    return lib.ShardedDataParallel(net, optimizer, **{"reduce_buffer_size": 0, **options}), optimizer


@scenario
def gradients_only_on_their_owner(lib):
    net, optimizer = sharded(lib, model(seed=dist.get_rank()))
    return train(net, optimizer, before_step=lambda: (gradients(net), optimizer.clip_grad_norm(0.1)))


@scenario
def accumulation(lib):
    net, optimizer = sharded(lib, model())
    for step in range(2):
        net.zero_grad()
        with net.no_sync():
            loss_of(net, 10 + step).backward()
            local = gradients(net)
        loss_of(net, step).backward()
        optimizer.step()
    return local, weights(net)


@scenario
def reducing_by_hand(lib):
    net, _ = sharded(lib, model())
    with net.no_sync():
        loss_of(net, 0).backward()
        loss_of(net, 1).backward()
    net.reduce()
    return gradients(net), error_of(net.reduce)[0]


@scenario
def reducing_in_fp16(lib):
    return train(*sharded(lib, model(), reduce_fp16=True))


@scenario
def buffers(lib):
    results = []
    for options in [{}, {"broadcast_buffers": False, "sync_models_at_startup": False}]:
        net = nn.Sequential(nn.BatchNorm1d(8), model(seed=dist.get_rank()))
        net, optimizer = sharded(lib, net, **options)
        results.append(train(net, optimizer))
        net.sync_buffers(blocking=True)
        results.append(weights(net))
    return results


@scenario
def two_optimizers(lib):
    net, OSS = model(), lib.module("optim").OSS
    optimizers = [OSS(net[0].parameters(), SGD, lr=0.1), OSS(net[2:].parameters(), Adam, lr=0.01)]
    wrapped = lib.ShardedDataParallel(net, optimizers, reduce_buffer_size=0)
    for step in range(3):
        wrapped.zero_grad(set_to_none=True)
        loss_of(wrapped, step).backward()
        for optimizer in optimizers:
            optimizer.step()
    return weights(wrapped)


@scenario
def freezing_and_evaluating_in_between(lib):
    net, optimizer = sharded(lib, model())
    results = [train(net, optimizer)]
    net.module[2].requires_grad_(False)
    results.append(train(net, optimizer))
    with torch.no_grad():
        results.append(net.eval()(batch(9)))
    optimizer.zero_grad()
    loss_of(net, 8).backward()
    results.append(gradients(net))
    net.train().requires_grad_(True)
    return results, train(net, optimizer)


@scenario
def members_and_casting(lib):
    inner = model()
    inner.label = "mine"
    net, _ = sharded(lib, inner)
    net.to(torch.device("cpu"), torch.float64)
    loss_of(net, 0).backward()
    return net.label, net.module is inner, net.device_type, net.is_multi_device_module, gradients(net)


@scenario
def a_gradient_that_requires_a_gradient(lib):
    net, _ = sharded(lib, model())
    weight = net.module[0].weight
    weight.grad = torch.ones_like(weight, requires_grad=True)
    errors = [error_of(net, batch(0)), error_of(net.eval(), batch(0)), error_of(net.train(), batch(0))]
    weight.grad = None
    return [error and (error[0], "don't require grad" in error[1]) for error in errors], net(batch(0)).detach()


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("name", scenario.with_oracle())
def test_matches_fairscale(name, world_size):
    assert_same(scenario.ours(name, world_size), scenario.theirs(name, world_size))
    assert scenario.warned(name, world_size) == []


class Branches(nn.Module):
    """Ranks take different branches, one layer runs twice under reentrant checkpoints, and one is never used."""

    def __init__(self, checkpoint):
        super().__init__()
        torch.manual_seed(0)
        self.unused = nn.Linear(2, 2)
        self.branches = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.reused = checkpoint(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))

    def forward(self, x, rank):
        x = self.reused(self.reused(self.branches[rank % 2](x)))
        return {"loss": (x if rank else self.branches[1](x)).pow(2).mean()}


def awkward_run(net, optimizer, ranks):
    """Two backward passes a step with no `no_sync`, and gradients cleared in both ways."""
    for step in range(3):
        optimizer.zero_grad(set_to_none=step != 1)
        for rank in ranks:
            for half in (0, 10):
                (net(batch(step + half, rank), rank)["loss"] / len(ranks)).backward()
        optimizer.step()
    return list(weights(net).values())


@scenario.without_oracle
def awkward_models(lib):
    results = []
    for size in (0, 70, 2**23):
        inner = Branches(lambda block: lib.checkpoint_wrapper(block, use_reentrant=True))
        results.append(awkward_run(*sharded(lib, inner, reduce_buffer_size=size), [dist.get_rank()]))
    plain = Branches(lambda block: block)
    optimizer = SGD(plain.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    return results, awkward_run(plain, optimizer, range(dist.get_world_size()))


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_awkward_models_train_as_on_one_process(world_size):
    for results, plain in scenario.ours("awkward_models", world_size):
        assert_same(results, [plain] * 3, TOLERANCE[torch.float32])
    warned = scenario.warned("awkward_models", world_size)
    assert len(warned) == (5 if world_size > 1 else 0)
    for fragment in ["used again", "too early", "different parameters", "earlier backward pass", "are None"]:
        assert sum(fragment in warning for warning in warned) == (world_size > 1), fragment


def layer():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh())


def reused(wrap):
    block = wrap(layer())
    return nn.Sequential(block, block, layer())


def tied(wrap):
    net = nn.Sequential(layer(), wrap(layer()), layer(), layer())
    net[2][0].weight = net[1][0].weight
    return net


class ByHand(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self[1], self[0](x), use_reentrant=True)


checkpointed = Scenarios()
CHECKPOINTED = {
    "last": (lambda wrap: nn.Sequential(layer(), wrap(layer())), ["too early"]),
    "last, by hand": (lambda wrap: ByHand(layer(), layer()), ["too early"]),
    "reused": (reused, ["used again"]),
    "reused inside another": (lambda wrap: nn.Sequential(wrap(reused(wrap)), layer()), ["used again"]),
    "tied": (tied, ["used again"]),
    "before a head": (lambda wrap: nn.Sequential(layer(), wrap(layer()), wrap(layer()), layer()), []),
    "nested before a head": (lambda wrap: nn.Sequential(wrap(nn.Sequential(layer(), wrap(layer()))), layer()), []),
}


def first_gradients(build, lib):
    """This rank's gradients with the default buckets, and those of DDP with no checkpoints."""
    torch.manual_seed(0)
    net, optimizer = sharded(lib, build(lib.checkpoint_wrapper), reduce_buffer_size=2**23)
    torch.manual_seed(0)
    plain = nn.parallel.DistributedDataParallel(build(lambda module: module))
    for each in (net, plain):
        loss_of(each, 0).backward()
    owned = {id(p) for p in optimizer.optim.param_groups[0]["params"]}
    pairs = [(p.grad, q.grad) for p, q in zip(net.parameters(), plain.parameters(), strict=True) if id(p) in owned]
    return all(torch.allclose(*pair, atol=1e-7) for pair in pairs)


for name, (build, _) in CHECKPOINTED.items():
    checkpointed[name] = functools.partial(first_gradients, build)


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_checkpoints_warn_where_fairscale_was_wrong(name):
    fragments, warned = CHECKPOINTED[name][1], checkpointed.warned(name, 2)
    assert checkpointed.ours(name, 2) == [True, True]
    assert len(warned) == len(fragments) and all(map(str.__contains__, warned, fragments)), warned
    assert checkpointed.warned(name, 1) == []
    if not fragments:  # In the other cases fairscale races with its own messages, so it is sometimes right.
        assert checkpointed.theirs(name, 2) == [True, True]


@scenario.without_oracle
def a_parameter_that_no_rank_uses(lib):
    inner = model()
    inner.unused = nn.Parameter(torch.ones(2))
    net, _ = sharded(lib, inner, reduce_buffer_size=2**23)
    loss_of(net, 0).backward()
    return inner.unused.grad


def test_an_unused_parameter_has_no_gradient_and_buckets_say_so():
    assert scenario.ours("a_parameter_that_no_rank_uses", 2) == [None, None]
    [warning] = scenario.warned("a_parameter_that_no_rank_uses", 2)
    assert "gave unused parameters zeros" in warning


@scenario.without_oracle
def default_buckets(lib):
    plain = model()
    optimizer = SGD(plain.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    with_ddp = train(nn.parallel.DistributedDataParallel(plain), optimizer)
    return train(*sharded(lib, model(), reduce_buffer_size=2**23, reduce_fp16=True)), with_ddp


def test_default_buckets_give_ddps_results_and_say_so():
    for ours, with_ddp in scenario.ours("default_buckets", 2):
        assert_same(ours, with_ddp)
    no_effect, differs = scenario.warned("default_buckets", 2)
    assert "reduce_fp16 has no effect" in no_effect and "optimizer.zero_grad()" in differs


@scenario.without_oracle
def wrapped_again_with_a_new_group(lib):
    inner, OSS = model(), lib.module("optim").OSS
    optimizer = OSS(inner[4].parameters(), lr=0.1)
    first = lib.ShardedDataParallel(inner, optimizer)
    loss_of(first, 0).backward()
    second = lib.ShardedDataParallel(inner, optimizer, reduce_buffer_size=0)
    optimizer.add_param_group({"params": inner[:4].parameters()})
    with torch.inference_mode():
        second(batch(0))
    plain = model()
    return train(second, optimizer), train(nn.parallel.DistributedDataParallel(plain), SGD(plain.parameters(), lr=0.1))


def test_a_second_wrapper_takes_over_and_covers_added_groups():
    for ours, with_ddp in scenario.ours("wrapped_again_with_a_new_group", 2):
        assert_same(ours, with_ddp)
    [warning] = scenario.warned("wrapped_again_with_a_new_group", 2)
    assert "added to the optimizer later" in warning


@scenario.without_oracle
def a_subgroup(lib):
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return None
    inner, plain = model(seed=dist.get_rank()), model(seed=dist.get_rank())
    optimizer = lib.module("optim").OSS(inner.parameters(), group=group, lr=0.1)
    ours = train(lib.ShardedDataParallel(inner, optimizer, group, reduce_buffer_size=0), optimizer)
    return ours, train(nn.parallel.DistributedDataParallel(plain, process_group=group), SGD(plain.parameters(), lr=0.1))


def test_a_subgroup_trains_as_under_ddp():
    for ours, with_ddp in scenario.ours("a_subgroup", 3)[1:]:
        assert_same(ours, with_ddp)
    [warning] = scenario.warned("a_subgroup", 3)
    assert "subgroup" in warning


@scenario.without_oracle
def gradient_memory(lib):
    torch.manual_seed(0)
    inner = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(24)))
    net, optimizer = sharded(lib, inner)
    held = []
    for layer in inner:
        layer.weight.register_hook(lambda _: held.append(sum(p.grad is not None for p in inner.parameters())))
    train(net, optimizer, range(2))
    stored = sum(p.grad.untyped_storage().nbytes() for p in inner.parameters() if p.grad is not None)
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        reference = weakref.ref(net)
        del net
        return max(held), stored, reference() is None


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_rank_holds_only_its_share_of_the_gradients_even_during_backward(world_size):
    for most, stored, freed in scenario.ours("gradient_memory", world_size):
        assert most <= 24 // world_size
        assert stored == 24 * 64 * 4 // world_size
        assert freed


@scenario.without_oracle
def mistakes(lib):
    inner = model()
    alone = dist.new_subgroups(1)[0]
    return [
        error_of(lib.ShardedDataParallel, inner, SGD(inner.parameters(), lr=0.1)),
        error_of(lib.ShardedDataParallel, inner, lib.module("optim").OSS(inner.parameters(), group=alone, lr=0.1)),
        error_of(sharded(lib, inner)[0].to, "meta"),
    ]


def test_mistakes_are_named():
    optimizer, group, device = scenario.ours("mistakes", 2)[0]
    assert optimizer[0] == "TypeError" and "not torch.optim.sgd.SGD" in optimizer[1]
    assert "over 1 ranks, but process_group has 2" in group[1]
    assert "Changing devices is not supported" in device[1]
