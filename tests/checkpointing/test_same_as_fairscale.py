"""What a forward can see of checkpointing is what it saw on fairscale."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fs_compat.nn.checkpoint import checkpoint_wrapper
from tests.checkpointing.modules import Custom, batch, gradients, mlp, train
from tests.helpers.scenarios import Scenarios, error_of
from tests.support.equality import TOLERANCE, assert_same

scenario = Scenarios()
sharded = Scenarios()


def activations(lib):
    return lib.module("nn.checkpoint.checkpoint_activations")


def reentrant(lib):
    """fairscale has no other form."""
    return functools.partial(lib.checkpoint_wrapper, **({"use_reentrant": True} if lib.name == "fs_compat" else {}))


@scenario
def the_flags_in_each_pass(lib):
    flags, seen = activations(lib), []

    def body(self, x):
        seen.append((flags.is_checkpointing(), flags.is_recomputing()))
        return self.linear(x).tanh()

    inner = lib.checkpoint_wrapper(Custom(body))
    for net in (inner, lib.checkpoint_wrapper(mlp(inner))):
        net(batch(0, True)).sum().backward()
        with flags.disable_checkpointing():
            net(batch(0, True)).sum().backward()
        with torch.no_grad(), flags.enable_checkpointing(), flags.enable_recomputing():
            net(batch())
    return seen, gradients(net), flags.is_checkpointing()


@scenario
def a_side_effect_guarded_by_is_recomputing(lib):
    def body(self, x):
        hidden = self.linear(x)
        if not activations(lib).is_recomputing():
            self.norms.append(hidden.norm().item())
        return nn.functional.dropout(hidden.tanh()), None

    torch.manual_seed(0)
    block = lib.checkpoint_wrapper(Custom(body, norms=[]), offload_to_cpu=True)
    return train(block, lambda net, x: net(x)[0]), block.norms


@scenario
def initialization_from_the_first_batch(lib):
    def body(self, x):
        if not self.ready:
            self.linear.bias.data -= self.linear(x).std(0)
            self.ready = True
        return self.linear(x).tanh()

    torch.manual_seed(0)
    return train(lib.checkpoint_wrapper(mlp(lib.checkpoint_wrapper(Custom(body, ready=False)))))


@scenario
def a_mask_changed_in_place(lib):
    torch.manual_seed(0)
    return train(lib.checkpoint_wrapper(Custom(lambda self, x: self.linear(x.clamp_(min=0) + 1).tanh())))


def alternating(self, x):
    self.calls += 1
    return self.linear(x).tanh() if self.calls % 2 else self.linear(x).sin().exp()


@scenario
def reentrant_with_any_other_branch(lib):
    torch.manual_seed(0)
    return train(reentrant(lib)(Custom(alternating, calls=0)))


@scenario
def reentrant_gives_a_stored_loss_no_gradient(lib):
    def body(self, x):
        self.balance = self.linear(x).sum()
        return self.linear(x).tanh() + x

    torch.manual_seed(0)
    return train(reentrant(lib)(Custom(body)), lambda net, x: net(x) + net.balance)


@scenario
def hooks_and_counters(lib):
    def body(self, x):
        output = self.linear(x).tanh()
        self.calls += 1
        return output

    net, fired = lib.checkpoint_wrapper(Custom(body, calls=0)), []
    net.register_forward_hook(lambda *args: fired.append("outer"))
    net.linear.register_forward_hook(lambda *args: fired.append("inner"))
    net(batch()).sum().backward()
    return net.calls, fired


@scenario
def batchnorm_that_opts_out_or_was_patched_by_hand(lib):
    results = []
    for wrap in (lib.checkpoint_wrapper, reentrant(lib)):
        torch.manual_seed(0)
        net = mlp(nn.BatchNorm1d(8), nn.BatchNorm1d(8))
        net[1].disable_patch_batchnorm = True
        if lib.name == "fs_compat":  # fairscale's wrapper does it, and twice over would stop the statistics for good.
            lib.module("nn.checkpoint.checkpoint_utils").patch_batchnorm(net)
        results.append(train(wrap(net)))
    return results


def with_a_probe():
    block = Custom(lambda self, x: (self.linear(x).tanh(), None, self.probe(x)))
    block.probe = nn.Linear(8, 8)
    return block


@scenario
def an_unused_output_gives_zeros(lib):
    results = []
    for wrap, pack in itertools.product((lib.checkpoint_wrapper, reentrant(lib)), (tuple, list)):
        torch.manual_seed(0)
        block = with_a_probe()
        net = wrap(Custom(lambda self, x, pack=pack: pack(self.block(x))))
        net.block = block
        net(batch())[0].sum().backward()
        results.append(gradients(net))
    return results


@scenario
def an_unused_output_gives_zeros_when_compiled(lib):
    torch.manual_seed(0)
    net = lib.checkpoint_wrapper(with_a_probe())

    def loss(x):
        return net(x)[0].sum()

    if lib.name == "fs_compat":
        loss = torch.compile(loss, backend="aot_eager", fullgraph=True)
    loss(batch()).backward()
    return gradients(net)


@scenario
def outputs_that_share_memory_may_not_be_changed_in_place(lib):
    torch.manual_seed(0)
    net = lib.checkpoint_wrapper(Custom(lambda self, x: (hidden := self.linear(x).tanh(), hidden[0])))
    net(batch())[1].sum().backward()
    return gradients(net), error_of(net(batch())[1].mul_, 2)[0]


def ignoring_an_input(wrap, unit=lambda module: module):
    """Like a decoder that skips its cross-attention in some steps. `late` is not checkpointed."""
    torch.manual_seed(0)
    net = Custom(lambda self, x: self.decoder(self.linear(x), self.encoder(self.early(x)), self.late(x)))
    net.early, net.encoder, net.late = unit(mlp()), unit(wrap(mlp())), mlp()
    net.decoder = unit(wrap(Custom(lambda self, x, memory, extra: self.linear(x).tanh())))
    return unit(net)


@scenario
def a_checkpoint_whose_output_the_next_ignores_gets_zeros(lib):
    net = ignoring_an_input(lib.checkpoint_wrapper)
    net(batch()).sum().backward()
    return gradients(net)


@pytest.mark.parametrize("name", scenario.with_oracle())
def test_matches_fairscale(name):
    assert_same(scenario.ours(name), scenario.theirs(name))
    assert scenario.warned(name) == []


@scenario.without_oracle
def branches_with_no_sign(lib):
    losses = [lib.checkpoint_wrapper(Custom(alternating, calls=calls))(batch()).sum() for calls in (0, 1)]
    return [error_of(loss.backward) for loss in losses]


def test_another_branch_with_no_sign_is_an_error_with_the_cure():
    for kind, text in scenario.ours("branches_with_no_sign")[0]:
        assert kind == "CheckpointError" and "Custom took another branch" in text and "use_reentrant=True" in text


@scenario.without_oracle
def a_stored_loss_guarded_by_is_recomputing(lib):
    def body(self, x):
        if not activations(lib).is_recomputing():
            self.balance = self.linear(x).sin().sum()
        return self.linear(x).tanh()

    results = []
    for wrap in (lib.checkpoint_wrapper, lambda module: module):
        torch.manual_seed(0)
        results.append(train(wrap(Custom(body)), lambda net, x: net(x) + net.balance))
    return results


def test_a_guarded_stored_loss_gets_its_gradient():
    assert_same(*scenario.ours("a_stored_loss_guarded_by_is_recomputing")[0], TOLERANCE[torch.float32])


@scenario.without_oracle
def disabled_only_during_backward(lib):
    flags = activations(lib)
    loss = lib.checkpoint_wrapper(mlp(lib.checkpoint_wrapper(mlp())))(batch()).sum()
    with flags.disable_checkpointing():
        loss.backward()
        return flags.is_checkpointing_disabled()


def test_disabling_does_not_reach_into_a_recomputation():
    assert scenario.ours("disabled_only_during_backward") == [True]


@scenario.without_oracle
def older_spellings(lib):
    wrap = lib.module("nn.misc.checkpoint_activations").checkpoint_wrapper
    return [wrap(mlp(), False, maintain_forward_counter=flag)(batch()).shape for flag in (False, True, True)]


def test_older_spellings():
    assert scenario.ours("older_spellings") == [[(6, 8)] * 3]
    [warning] = scenario.warned("older_spellings")
    assert "maintain_forward_counter has no effect" in warning


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="not 'function'"):
        checkpoint_wrapper(mlp)
    forward = checkpoint_wrapper(mlp()).forward
    with pytest.raises(RuntimeError, match="has been freed"):
        forward(batch())


def with_keywords(lib, wrap, body=lambda self, x, *, gate: self.linear(x * gate).tanh()):
    """Checkpoints inside a unit, around a unit, and around a module that holds one."""
    results = []
    for flatten in (True, False):
        torch.manual_seed(0)
        unit = functools.partial(lib.FSDP, flatten_parameters=flatten)
        holder = Custom(lambda self, x, *, gate: self.linear(self.inner(x=x, gate=gate)).sin())
        holder.inner = unit(Custom(body))
        root = Custom(lambda self, x: functools.reduce(lambda h, f: f(x=h, gate=self.linear(x)), self.blocks, x))
        root.blocks = nn.ModuleList([unit(wrap(Custom(body))), wrap(unit(Custom(body))), unit(wrap(holder))])
        results.append(train(unit(root), seed=10 * dist.get_rank()))
    return results


@sharded
def keywords_with_sharding(lib):
    return with_keywords(lib, lib.checkpoint_wrapper)


@sharded
def keywords_with_sharding_reentrant_and_offloaded(lib):
    return with_keywords(lib, functools.partial(reentrant(lib), offload_to_cpu=True))


@sharded
def keywords_with_sharding_and_a_guard(lib):
    def body(self, x, *, gate):
        if not activations(lib).is_recomputing():
            self.norm = (x * gate).norm().item()
        return self.linear(x * gate).tanh()

    return with_keywords(lib, lib.checkpoint_wrapper, body)


def decayed(net, call):
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0.5)
    for step in range(3):
        optimizer.zero_grad()
        call(net, batch(step + 10 * dist.get_rank())).pow(2).mean().backward()
        optimizer.step()
    return dict(net.state_dict())


@sharded
def an_unused_output_under_ddp_and_in_units(lib):
    wrap, unflattened = lib.checkpoint_wrapper, functools.partial(lib.FSDP, flatten_parameters=False)
    results, outputs = [], []

    def first_output(net, x):
        outputs.append(net(x))  # fairscale skips the hook of a tensor that gets the id of a freed output.
        return outputs[-1][0]

    for build in [
        lambda block: nn.parallel.DistributedDataParallel(wrap(block)),
        lambda block: lib.FSDP(wrap(block)),
        lambda block: unflattened(wrap(block)),
        lambda block: unflattened(nn.Sequential(nn.Linear(8, 8), wrap(unflattened(block)))),
    ]:
        torch.manual_seed(0)
        results.append(decayed(build(with_a_probe()), first_output))
    return results


@sharded
def an_ignored_input_under_ddp_and_in_units(lib):
    wrap = lib.checkpoint_wrapper
    nets = [nn.parallel.DistributedDataParallel(ignoring_an_input(wrap)), ignoring_an_input(wrap, lib.FSDP)]
    return [decayed(net, lambda net, x: net(x)) for net in nets]


first_in_a_unit = Scenarios()


def whether_it_trains(place, lib):
    torch.manual_seed(0)
    block = lib.checkpoint_wrapper(mlp())
    net = place(lib, block)
    before = copy.deepcopy(dict(net.state_dict()))
    return all(not torch.equal(value, before[key]) for key, value in train(net)[1].items())


for name, place in {
    "the whole unit": lambda lib, block: lib.FSDP(nn.Sequential(lib.FSDP(block), mlp())),
    "part of a unit that is not flattened": lambda lib, block: lib.FSDP(
        nn.Sequential(block, mlp()), flatten_parameters=False
    ),
    "part of a flattened unit": lambda lib, block: lib.FSDP(nn.Sequential(block, mlp())),
}.items():
    first_in_a_unit[name] = functools.partial(whether_it_trains, place)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", first_in_a_unit)
def test_a_first_layer_trains_and_warns_if_it_did_not_on_fairscale(name, world_size):
    cut_off = name == "part of a flattened unit"
    assert first_in_a_unit.theirs(name, world_size) == [not cut_off] * world_size
    assert first_in_a_unit.ours(name, world_size) == [True] * world_size
    assert ["flattened unit" in text for text in first_in_a_unit.warned(name, world_size)] == [True] * cut_off


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", sharded)
def test_matches_fairscale_with_sharding(name, world_size):
    assert_same(sharded.ours(name, world_size), sharded.theirs(name, world_size), TOLERANCE[torch.float32])
    assert sharded.warned(name, world_size) == []
