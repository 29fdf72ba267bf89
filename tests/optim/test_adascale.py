"""AdaScale gives fairscale's numbers bit for bit, and the right ones with a warning where fairscale's were wrong."""

import contextlib
import functools
import io
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import StepLR

from tests.helpers.scenarios import Scenarios, error_of
from tests.optim.training import loss_of, weights
from tests.support.equality import TOLERANCE, assert_same
from tests.support.libraries import Library

OURS, THEIRS = Library("fs_compat"), Library("fairscale")
same, different = Scenarios(), Scenarios()


def model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2)) for _ in range(2)]
    return nn.Sequential(*blocks, nn.Linear(8, 3))


def groups(net):
    parameters = list(net.parameters())
    return [{"params": parameters[:3]}, {"params": parameters[3:], "lr": 0.05}]


def sgd(net, **options):
    return SGD(groups(net), **{"lr": 0.1, "momentum": 0.9, **options})


def oss(lib, net):
    return lib.module("optim").OSS(groups(net), SGD, lr=0.1, momentum=0.9)


def adascale(lib, optimizer, passes=2, **options):
    return lib.module("optim.adascale").AdaScale(optimizer, num_gradients_to_accumulate=passes, **options)


def train(net, optimizer, steps=range(3), passes=2, scaler=None, before_step=lambda: None, after_step=lambda: None):
    """The gains of each step, and the last weights."""
    scaler, history = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    for step in steps:
        torch.manual_seed(step)
        optimizer.zero_grad()
        for index in range(passes):
            with net.no_sync() if index < passes - 1 and hasattr(net, "no_sync") else contextlib.nullcontext():
                scaler.scale(loss_of(net, 10 * step + index) / passes).backward()
        before_step()
        scaler.step(optimizer)
        scaler.update()
        history.append(gains(optimizer))
        after_step()
    return history, weights(net)


def gains(optimizer):
    optimizer = optimizer if hasattr(optimizer, "gain") else optimizer.optim
    return [float(optimizer.gain(index)) for index in (None, *range(len(optimizer.param_groups)))]


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return file


def comparable(optimizer):
    state = torch.load(saved(optimizer), weights_only=False)
    estimates = state["state"].pop("adascale")
    return state, {name: (type(values), torch.tensor(values)) for name, values in estimates.items()}


def under_ddp(lib, passes=2, **options):
    net = DDP(model())
    return net, adascale(lib, sgd(net), passes, **options)


@same
def accumulating(lib):
    net, optimizer = under_ddp(lib)
    return gains(optimizer), train(net, optimizer), optimizer.scale, optimizer.smoothing, comparable(optimizer)


@same
def fewest_passes(lib):
    passes = 1 if dist.get_world_size() > 1 else 3
    return train(*under_ddp(lib, passes, scale=7.5), passes=passes)


@same
def ranks_on_their_own(lib):
    net = model()
    return train(net, adascale(lib, Adam(groups(net), amsgrad=True), world_size=1))


@same
def unscaled_loss(lib):
    net, optimizer = under_ddp(lib, 3, is_scaled_loss=False)
    return train(net, optimizer, passes=3, before_step=optimizer.scale_grad_by_num_grads_to_accum)


def changing_everything(lib, **options):
    net = DDP(model())
    first, second = groups(net)
    optimizer = adascale(lib, SGD([first], lr=0.1), **options)
    history = [train(net, optimizer, range(1))]
    optimizer.add_param_group(second)
    optimizer.set_scale(9)
    history += [gains(optimizer), train(net, optimizer, range(1, 2))]
    optimizer.set_scale(5, update_estimate=False)
    optimizer.set_num_gradients_to_accumulate(3, update_smoothing="smoothing" not in options)
    history.append(train(net, optimizer, range(2, 5), passes=3))
    optimizer.unhook()
    return history, train(net, optimizer, range(5, 6), passes=1), optimizer.smoothing, comparable(optimizer)


same(changing_everything)
same["changing_everything_without_debiasing"] = functools.partial(changing_everything, debias_ewma=False, smoothing=0.7)


@same
def scheduled(lib):
    net, optimizer = under_ddp(lib)
    return train(net, optimizer, after_step=StepLR(optimizer, 1, 0.5).step), comparable(optimizer)


@same
def scaled_and_clipped(lib):
    (net, optimizer), scaler = under_ddp(lib), torch.amp.GradScaler("cpu", 4.0, growth_interval=2)

    def clip():
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)

    return train(net, optimizer, scaler=scaler, before_step=clip)


@same
def step_with_a_closure(lib):
    net, optimizer = under_ddp(lib)

    def closure():
        for index in range(2):
            (loss := loss_of(net, index)).backward()
        return loss.detach()

    return optimizer.step(closure), gains(optimizer), weights(net)


@same
def over_oss(lib):
    net = DDP(model())
    return train(net, adascale(lib, oss(lib, net)))


@same
def wrapper(lib):
    net, kind = DDP(model()), lib.module("optim.adascale").AdaScaleWrapper
    return train(net, kind(groups(net), None, 6, 0.5, 2, optim_cls=Adam, lr=0.01))


@same
def wrapper_inside_oss(lib):
    net, kind = DDP(model()), lib.module("optim.adascale").AdaScaleWrapper
    optimizer = lib.module("optim").OSS(net.parameters(), kind, num_gradients_to_accumulate=2, lr=0.1, momentum=0.9)
    history = train(net, optimizer)
    optimizer.load_state_dict(optimizer.state_dict(all_ranks=True))
    return history, train(net, optimizer, range(3, 5))


def resumed(lib, source, **options):
    net, first = under_ddp(source, **options)
    train(net, first)
    first.unhook()
    optimizer = adascale(lib, sgd(net), **options)
    optimizer.load_state_dict(torch.load(saved(first), weights_only=False))
    return net, optimizer


@same
def resumed_from_the_other_library(lib):
    other = OURS if lib.name == "fairscale" else THEIRS
    return [train(*resumed(lib, other, debias_ewma=debias), range(3, 5)) for debias in (True, False)]


@same
def resumed_from_a_plain_optimizer(lib):
    net, optimizer = under_ddp(lib)
    train(net, optimizer)
    optimizer.load_state_dict(sgd(net).state_dict())
    return train(net, optimizer, range(3, 5))


@same
def resumed_through_the_wrapped_optimizer(lib):
    net = DDP(model())
    inner = sgd(net)
    first = adascale(lib, inner)
    train(net, first)
    first.unhook()
    state, inner = inner.state_dict(), sgd(net)
    optimizer = adascale(lib, inner)
    inner.load_state_dict(state)
    return train(net, optimizer, range(3, 5))


@pytest.mark.parametrize("name", same)
def test_same_as_fairscale(name):
    assert_same(same.ours(name, 2), same.theirs(name, 2))
    assert same.warned(name, 2) == []


def test_the_gain_is_not_trivial():
    history, _ = same.ours("fewest_passes", 2)[0]
    assert all(1.5 < whole < 7 for whole, *_ in history)


# What fairscale got wrong, or raised for. The oracle is fairscale with the cause taken away.


@different
def plain(lib):
    return train(*under_ddp(lib))


@different
def plain_and_longer(lib):
    return train(*under_ddp(lib), range(5))


@different
def checkpointed(lib):
    net = model()
    lib.checkpoint_wrapper(net[1], **({"use_reentrant": True} if lib.name == "fs_compat" else {}))
    net = DDP(net)
    return train(net, adascale(lib, sgd(net)))


@different.without_oracle
def checkpointed_without_reentry(lib):
    net = model()
    for block in net[:2]:
        lib.checkpoint_wrapper(block)
    net = DDP(net)
    return train(net, adascale(lib, sgd(net)))


@different.without_oracle
def checkpoints_within_a_checkpoint(lib):
    """No parameter gets its gradient in the outermost pass."""
    net = model()
    for part in (*net[:2], net):
        lib.checkpoint_wrapper(part, use_reentrant=True)
    net = DDP(net)
    return train(net, adascale(lib, sgd(net)))


@different
def under_sharded_ddp(lib):
    net = model()
    sharded = lib.module("optim").OSS(net.parameters(), SGD, lr=0.1)
    optimizer = adascale(lib, sharded)
    # Without buckets fairscale raised, and its buckets need gradients that are never None.
    optimizer.zero_grad = (wrapped := lib.ShardedDataParallel(net, sharded, broadcast_buffers=False)).zero_grad
    return train(wrapped, optimizer)[0], weights(net)


def under_fsdp(lib, flatten):
    net = lib.FSDP(model(), flatten_parameters=flatten, bucket_cap_mb=0)
    return train(net, adascale(lib, SGD(net.parameters(), lr=0.1)))


different["under_flat_fsdp"] = functools.partial(under_fsdp, flatten=True)
different["under_unflattened_fsdp"] = functools.partial(under_fsdp, flatten=False)


@different
def plain_with_one_group(lib):
    net = DDP(model(), broadcast_buffers=False)
    history, _ = train(net, adascale(lib, SGD(net.parameters(), lr=0.1)))
    return history, weights(net.module)


@different.without_oracle
def resumed_over_oss(lib):
    net = DDP(model())
    first = adascale(lib, oss(lib, net))
    history, _ = train(net, first)
    first.unhook()
    first.consolidate_state_dict(-1)
    before, results = weights(net), []
    for optimizer in (lambda: adascale(lib, oss(lib, net)), lambda: adascale(THEIRS, sgd(net))):
        net.load_state_dict(before)
        (optimizer := optimizer()).load_state_dict(torch.load(saved(first)))
        more, last = train(net, optimizer, range(3, 5))
        optimizer.unhook()
        results.append((history + more, last))
    return results


@different
def scheduled_after_loading(lib):
    net, optimizer = resumed(lib, lib)
    return train(net, optimizer, range(3, 6), after_step=StepLR(optimizer, 1, 0.5).step)


@different
def scheduled_without_loading(lib):
    net, optimizer = under_ddp(lib)
    train(net, optimizer)
    return train(net, optimizer, range(3, 6), after_step=StepLR(optimizer, 1, 0.5).step)


@different
def overflow_at_first(lib):
    net, optimizer = under_ddp(lib)
    before = weights(net)
    train(net, optimizer, range(1), scaler=torch.amp.GradScaler("cpu", math.inf))
    net.load_state_dict(before)
    return train(net, optimizer)


def scaled(lib, fused):
    net = DDP(model())
    return train(net, adascale(lib, sgd(net, fused=fused)), scaler=torch.amp.GradScaler("cpu", 4.0))


different["scaled_and_fused"] = functools.partial(scaled, fused=True)
different["scaled"] = functools.partial(scaled, fused=False)


@different
def rate_in_a_tensor(lib):
    net = DDP(model())
    return train(net, adascale(lib, sgd(net, lr=torch.tensor(0.1))))


@different
def wrapper_without_debiasing(lib):
    net, kind = DDP(model()), lib.module("optim.adascale").AdaScaleWrapper
    return train(net, kind(groups(net), num_gradients_to_accumulate=2, debias_ewma=False, lr=0.1, momentum=0.9))


@different
def plain_without_debiasing(lib):
    return train(*under_ddp(lib, debias_ewma=False))


@different.without_oracle
def unused_parameter(lib):
    net = DDP(model())
    first, second = groups(net)
    second["params"].append(nn.Parameter(torch.ones(2)))
    return train(net, adascale(lib, SGD([first, second], lr=0.1, momentum=0.9)))


ROUNDING = TOLERANCE[torch.float32]
MENDED = {  # The run on fairscale that it must equal, how closely, and a word of the warning.
    "checkpointed": ("plain", 0, "each checkpoint"),
    "under_sharded_ddp": ("plain_with_one_group", ROUNDING, "its shard"),
    "under_flat_fsdp": ("plain_with_one_group", ROUNDING, "its shard"),
    "under_unflattened_fsdp": ("plain_with_one_group", ROUNDING, "its shard"),
    "scheduled_after_loading": ("scheduled_without_loading", 0, "load_state_dict"),
    "overflow_at_first": ("plain", 0, "overflow"),
    "scaled_and_fused": ("scaled", ROUNDING, "fused"),
    "rate_in_a_tensor": ("plain", ROUNDING, "tensor"),
    "wrapper_without_debiasing": ("plain_without_debiasing", 0, "debias_ewma"),
}


@pytest.mark.parametrize("name", MENDED)
def test_right_where_fairscale_was_silently_wrong(name):
    oracle, tolerance, word = MENDED[name]
    right = different.theirs(oracle, 2)
    assert_same(different.ours(name, 2), right, tolerance)
    assert sum(word in warning for warning in different.warned(name, 2)) == 1
    wrong = different.theirs(name, 2)
    with pytest.raises(AssertionError):
        assert_same(wrong, right, ROUNDING)


@pytest.mark.parametrize(
    "name", ["checkpointed_without_reentry", "checkpoints_within_a_checkpoint", "unused_parameter"]
)
def test_equals_the_plain_run(name):
    assert_same(different.ours(name, 2), different.theirs("plain", 2))


def test_a_checkpoint_without_reentry_warns_too():
    assert sum("each checkpoint" in warning for warning in different.warned("checkpointed_without_reentry", 2)) == 1


SHARDED = ["under_sharded_ddp", "under_flat_fsdp", "under_unflattened_fsdp"]
AT_EVERY_SIZE = ["fewest_passes", "changing_everything", "over_oss", "plain"]
other_sizes = Scenarios()
other_sizes.update({name: (same | different)[name] for name in [*AT_EVERY_SIZE, *SHARDED, "plain_with_one_group"]})
other_sizes.without_oracle(checkpointed_without_reentry)


@pytest.mark.parametrize("world_size", [1, 3])
def test_one_and_three_ranks(world_size):
    for name in AT_EVERY_SIZE:
        assert_same(other_sizes.ours(name, world_size), other_sizes.theirs(name, world_size), where=name)
    assert_same(other_sizes.ours("checkpointed_without_reentry", world_size), other_sizes.theirs("plain", world_size))


@pytest.mark.parametrize("name", SHARDED)
def test_sharding_at_one_and_three_ranks(name):
    assert_same(other_sizes.ours(name, 1), other_sizes.theirs(name, 1))
    assert not any("AdaScale" in warning for warning in other_sizes.warned(name, 1))
    assert_same(other_sizes.ours(name, 3), other_sizes.theirs("plain_with_one_group", 3), ROUNDING)


def test_the_state_over_oss_resumes_here_and_unsharded_on_fairscale():
    for runs, expected in zip(
        different.ours("resumed_over_oss", 2), different.theirs("plain_and_longer", 2), strict=True
    ):
        assert_same(runs, [expected, expected])


def test_a_default_torch_load_reads_our_state_and_still_no_other_array():
    optimizer = adascale(OURS, sgd(net := model()))
    for step in range(2):
        loss_of(net, step, rank=0).backward()
    loaded = torch.load(saved(optimizer))["state"]["adascale"]
    for name, values in optimizer.state["adascale"].items():
        assert type(loaded[name]) is np.ndarray
        assert loaded[name].tolist() == values.tolist()
    assert error_of(torch.load, saved(adascale(THEIRS, sgd(model()))))[0] == "UnpicklingError"


def halfway(method, *args):
    def call(lib):
        optimizer = adascale(lib, sgd(net := model()), is_scaled_loss=False)
        loss_of(net, 0, rank=0).backward()
        getattr(optimizer, method)(*args)

    return call


BAD_INPUT = {
    "more than one rank": lambda lib: adascale(lib, sgd(model()), passes=1),
    "at least 1, not 0": lambda lib: adascale(lib, sgd(model()), passes=0),
    "at least 1, not 0.5": lambda lib: adascale(lib, sgd(model()), scale=0.5),
    "frozen": lambda lib: adascale(lib, sgd(model().requires_grad_(False))),
    "is_scaled_loss=False": lambda lib: adascale(lib, sgd(model())).scale_grad_by_num_grads_to_accum(),
    "step was called after 1 of a step's 2": halfway("step"),
    "zero_grad": halfway("zero_grad"),
    ".state_dict": halfway("state_dict"),
    "load_state_dict": halfway("load_state_dict", {}),
    "add_param_group": halfway("add_param_group", {}),
    "set_scale": halfway("set_scale", 4),
    "AdaScale.set_num_gradients_to_accumulate": halfway("set_num_gradients_to_accumulate", 4),
    "scale_grad_by_num_grads_to_accum was": halfway("scale_grad_by_num_grads_to_accum"),
}


@pytest.mark.parametrize("cause", BAD_INPUT)
def test_bad_input_raises_fairscales_type_and_names_the_cause(cause):
    kind, message = error_of(BAD_INPUT[cause], OURS)
    assert kind == error_of(BAD_INPUT[cause], THEIRS)[0]
    assert cause in message
