"""What fairscale refuses or gets wrong trains like the model without FSDP."""

import contextlib
import copy
import dataclasses
import functools
import pickle

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.runtime.models import Apply, batch, block, device, loss_of, sgd, sharder, stack, train, unwrapped, weights
from tests.runtime.suite import Suite, every_engine
from tests.support.equality import TOLERANCE, assert_same

suite = Suite()


def case(function=None, *, layouts=(True, False), **marks):
    """A case takes `shard`, which is FSDP, flattened or not, and then nothing."""
    if function is None:
        return functools.partial(case, layouts=layouts, **marks)

    def both(lib):
        results = []
        for shard in [*(sharder(lib, flatten_parameters=flag) for flag in layouts), unwrapped]:
            torch.manual_seed(0)
            results.append(function(shard))
        return results

    suite(both, name=function.__name__, **marks)
    return function


def no_sync(model):
    return getattr(model, "no_sync", contextlib.nullcontext)()


@case
def partly_frozen(shard):
    inner = block()
    inner[0].requires_grad_(False)
    return train(shard(nn.Sequential(nn.Linear(6, 6), shard(inner))))


@case(dtype=torch.bfloat16)
def bfloat16_parameters(shard):
    model = shard(nn.Sequential(nn.Linear(6, 6).bfloat16(), shard(block().bfloat16())))
    return train(model, dtype=torch.bfloat16)


@case(dtype=torch.bfloat16)
def bfloat16_mixed_precision(shard):
    return train(stack(functools.partial(shard, mixed_precision=True, compute_dtype=torch.bfloat16)))


@case(dtype=torch.float16)
def mixed_precision_in_any_order(shard):
    def backward(model, step):
        model(batch(8))
        first, second, third = (loss_of(model, step + offset) for offset in range(3))
        (first + third).backward()
        second.backward()

    return train(stack(functools.partial(shard, mixed_precision=True)), backward=backward)


def any_order(model, step):
    first, second, third = (loss_of(model, step + offset) for offset in range(3))
    second.backward(retain_graph=True)
    first.backward()
    (second + third).backward()


def interleaved(model, step):
    for offset in range(3):
        with no_sync(model) if offset == 1 else contextlib.nullcontext():
            loss_of(model, step + offset).backward()


@case
def one_element_parameters_accumulate(shard):
    gain = Apply(lambda m, x: x * m.gain, gain=nn.Parameter(torch.ones(1)))
    return train(shard(nn.Sequential(nn.Linear(6, 1), shard(gain))), backward=interleaved)


@case
def backwards_in_any_order(shard):
    return [
        train(stack(functools.partial(shard, reshard_after_forward=flag)), backward=any_order) for flag in (True, False)
    ]


@case(warns="divide factors", ranks=[1], layouts=[True])
def divide_factors_on_one_rank(shard):
    if shard is unwrapped:
        return train(shard(block()), backward=lambda m, step: (loss_of(m, step) / 4).backward())
    return train(shard(block(), gradient_predivide_factor=4), backward=lambda m, step: loss_of(m, step).backward())


@case
def skipped_units(shard):
    def backward(model, step):
        with no_sync(model):
            model(batch(step), step % 2).square().mean().backward()
        model(batch(step + 9), 0).square().mean().backward()

    units = nn.ModuleList([shard(block()), shard(block())])
    return train(shard(Apply(lambda m, x, i: m.units[i](m.first(x)), first=block(), units=units)), backward=backward)


@case(layouts=[False], warns="different parameters", ranks=[2])
def unused_parameters_and_branches_by_rank(shard):
    def forward(self, x):
        return (self.a if dist.get_rank() else self.b)(x)

    return train(shard(Apply(forward, a=block(), b=block(), never=block(), empty=nn.Parameter(torch.ones(0, 2)))))


@case
def inner_unit_trained_directly(shard):
    model = stack(shard)
    optimizer = sgd(model)
    train(model, optimizer)
    return train(model, optimizer, backward=lambda m, step: loss_of(m[1], step).backward())


@case
def inner_unit_and_root_in_one_first_graph(shard):
    return train(stack(shard), backward=lambda m, step: (loss_of(m[1], step) + loss_of(m, step)).backward())


@case
def gradient_of_the_input_between_accumulations(shard):
    def backward(model, step):
        loss_of(model, step).backward()
        inputs = batch(step).requires_grad_()
        (direction,) = torch.autograd.grad(model(inputs).sum(), inputs)
        model(inputs.detach() + direction).square().mean().backward()

    return train(stack(shard), backward=backward)


@case(warns="frozen unit", ranks=[2])
def frozen_for_the_other_models_step(shard):
    maker, judge = shard(block()), stack(shard)
    optimizers = sgd(maker), sgd(judge)
    for step in range(2):
        train(judge.requires_grad_(True), optimizers[1], [step])
        judge.requires_grad_(False)
        train(maker, optimizers[0], [step], backward=lambda m, s: judge(m(batch(s))).square().mean().backward())
    return weights(maker), weights(judge)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor


class Custom:
    def __init__(self, value):
        self.inside, self.cycle = Slotted(value), self


@case
def custom_output_objects(shard):
    unit = shard(Apply(lambda m, x: Custom(m.layers(x)), layers=block()))
    return train(shard(Apply(lambda m, x: m.unit(m.first(x)).inside.value, first=block(), unit=unit)))


@case
def output_changed_in_place(shard):
    return train(shard(Apply(lambda m, x: m.unit(m.first(x)[None]).mul_(2), first=block(), unit=shard(block()))))


@case
def checkpoints_of_both_kinds(shard):
    def twice(self, x, reentrant):
        return checkpoint(self.b, checkpoint(self.a, x, use_reentrant=reentrant), use_reentrant=reentrant)

    results = []
    for reentrant in (True, False):
        forward, reused = functools.partial(twice, reentrant=reentrant), shard(block())
        inside, around = shard(Apply(forward, a=block(), b=block())), Apply(forward, a=reused, b=reused)
        frozen = Apply(forward, a=shard(block().requires_grad_(False)), b=shard(block()))
        results.append(train(shard(nn.Sequential(nn.Linear(6, 6), inside, around, frozen))))
    return results


@case
def keywords_under_checkpoint_wrapper(shard):
    from fs_compat.nn import checkpoint_wrapper

    def layer():
        return Apply(lambda m, x, *, gate: m.layers(x) * gate, layers=block())

    def forward(self, x):
        x = self.first(x)
        return self.outside(x=self.inside(x, gate=x.sigmoid()), gate=x.tanh())

    results = []
    for reentrant in (True, False):
        keep = unwrapped if shard is unwrapped else functools.partial(checkpoint_wrapper, use_reentrant=reentrant)
        results.append(
            train(shard(Apply(forward, first=block(), inside=shard(keep(layer())), outside=keep(shard(layer())))))
        )
    return results


@case(layouts=[False])
def append_shared_param(shard):
    first, last = nn.Linear(6, 6), nn.Linear(6, 6)
    last.weight = first.weight
    model = shard(nn.Sequential(shard(first), block(), shard(last)))
    if shard is not unwrapped:
        model[2].append_shared_param(first.weight)
        assert len(model[2].params) == 2 and len(model[2].non_shared_params()) == 1
    model.load_state_dict(weights(model))
    return train(model), train(model, backward=any_order), train(model, backward=interleaved)


@case(layouts=[False], dtype=torch.float16)
def a_root_shares_its_inner_units_parameter(shard):
    results = []
    for options in ({}, {"mixed_precision": True}):
        first, last = nn.Linear(6, 6), nn.Linear(6, 6)
        last.weight = first.weight
        model = shard(nn.Sequential(shard(first, **options), block(), last), **options)
        if shard is not unwrapped:
            model.append_shared_param(first.weight)
        results.append(train(model))
    return results


@case
def copies_train_apart(shard):
    model = stack(shard)
    train(model)
    model(batch(0))
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    return [train(each, steps=[index]) for index, each in enumerate([*twins, model])]


@case(ranks=[2], layouts=[False])
def under_torch_compile(shard):
    model = stack(shard)
    if shard is not unwrapped:
        model.compile(backend="eager")
    return train(model)


@case
def inference_mode_first(shard):
    model = stack(shard)
    with torch.inference_mode():
        output = model(batch(0))
    return output.clone(), train(model)


@case
def errors_in_forward_and_backward_are_survived(shard):
    def fail(gradient):
        raise MemoryError

    def middle(self, x):
        if self.mode == "forward":
            raise MemoryError
        y = self.a(x)
        if self.mode == "backward":
            y.register_hook(fail)
        return self.b(y)

    inner = Apply(middle, a=block(), b=block())
    model = shard(nn.Sequential(nn.Linear(6, 6), shard(inner), shard(block())))
    results = []
    for inner.mode in ("forward", "backward"):
        with contextlib.suppress(MemoryError):
            loss_of(model, 0).backward()
        inner.mode = None
        results.append(train(model))
    return results


@case
def built_on_the_meta_device(shard):
    state = weights(stack(unwrapped))
    with torch.device("meta"):
        model = stack(shard)
    assert all(p.is_meta for p in model.parameters()) and list(model.state_dict()) == list(state)
    model.to_empty(device=device()).load_state_dict(state)
    return train(model)


@case
def loaded_through_a_plain_parent(shard):
    state = weights(nn.Sequential(block(), stack(unwrapped)))
    model = nn.Sequential(shard(block()), stack(shard))
    assert not any(model.load_state_dict(state))
    return train(model)


@case
def missing_and_unexpected_keys(shard):
    state = weights(stack(unwrapped))
    state["1.9.weight"] = state.pop("1.0.weight")
    model = stack(shard)
    return list(model.load_state_dict(state, strict=False)), weights(model)


@case(warns="still gathered", ranks=[2])
def forward_between_backward_and_step(shard):
    def backward(model, step):
        loss_of(model, step).backward()
        with torch.no_grad():
            model(batch(9))

    return train(stack(shard), backward=backward)


@case(warns="replaced, not changed in place")
def data_replaced_in_apply(shard):
    def initialise(layer):
        if isinstance(layer, nn.Linear):
            layer.bias.data = torch.full_like(layer.bias, 0.25)

    return train(stack(shard).apply(initialise))


@case(warns="of a sharded parameter was replaced")
def data_of_shards_replaced(shard):
    def backward(model, step):
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.9
        loss_of(model, step).backward()

    return train(stack(shard), backward=backward)


@case
def forward_while_summoned(shard):
    model = stack(shard)
    with getattr(model, "summon_full_params", contextlib.nullcontext)(), torch.no_grad():
        output = model(batch(0))
    return output, train(model)


@case(layouts=[False])
def attributes_of_parameters(shard):
    layer = Apply(lambda m, x: x * m.weight * m.weight.factor, weight=nn.Parameter(torch.ones(6)))
    layer.weight.factor = 3
    model = shard(layer)
    return train(model), [p.factor for p in model.parameters()]


@every_engine
@suite.parametrize([1, 2])
def test_same_as_without_fsdp(name, world_size, engine):
    tolerance = TOLERANCE[suite.cases[name].marks.get("dtype", torch.float32)]
    for *sharded, plain in suite.values(name, engine, world_size):
        assert_same(sharded, [plain] * len(sharded), tolerance)
