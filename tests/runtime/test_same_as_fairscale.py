"""Habits of old training code give what they gave on real fairscale."""

import collections
import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.runtime.models import Apply, batch, block, gradients, loss_of, placed, sgd, sharder, stack, train, weights
from tests.runtime.suite import Suite, every_engine
from tests.support.equality import TOLERANCE, assert_same

case = Suite()

OPTIONS = {
    "default": {},
    "not_flattened": {"flatten_parameters": False},
    "no_reshard": {"reshard_after_forward": False},
    "reshard_root": {"disable_reshard_on_root": False},
    "offload": {"cpu_offload": True},
    "predivide": {"gradient_predivide_factor": 4.0},
    "fp16": {"mixed_precision": True, "clear_autocast_cache": True},
    "fp16_reduce_fp32": {"mixed_precision": True, "fp32_reduce_scatter": True},
    "fp16_not_flattened": {"mixed_precision": True, "flatten_parameters": False},
}


def trains_and_shows_its_shards(options, lib):
    model = stack(sharder(lib, **options))
    optimizer = sgd(model)
    result = train(model, optimizer)
    parameters = [(name, p.data, p.grad, p._is_sharded, p._orig_size) for name, p in model.named_parameters()]
    state = optimizer.state_dict()
    return result, parameters, state, dict(model.local_state_dict()), model.local_metadata_dict()


for name, options in OPTIONS.items():
    marks = {"dtype": torch.float16} if "fp16" in name else {"flat": "not_flattened" not in name}
    if name in ("predivide", "fp16", "fp16_not_flattened"):  # On one rank fairscale is wrong about these.
        marks["ranks"] = [2, 3]
    case(functools.partial(trains_and_shows_its_shards, options), name=name, **marks)


@case(flat=False)
def flattened_and_not_in_one_model(lib):
    results = []
    for outer in (True, False):
        shard = sharder(lib)
        middle = shard(
            nn.Sequential(nn.Linear(6, 6), shard(block(), flatten_parameters=outer)), flatten_parameters=not outer
        )
        results.append(train(shard(nn.Sequential(nn.Linear(6, 6), middle), flatten_parameters=outer)))
    return results


@case
def units_without_parameters(lib):
    shard = sharder(lib)
    return train(shard(nn.Sequential(shard(block()), shard(nn.Tanh()), shard(shard(block())))))


@case
def units_without_a_root(lib):
    shard = sharder(lib)
    return train(nn.Sequential(shard(block()), shard(block(), disable_reshard_on_root=False)))


@case
def frozen_unit(lib):
    shard = sharder(lib)
    return train(shard(nn.Sequential(nn.Linear(6, 6), shard(block().requires_grad_(False)), shard(block()))))


@case(flat=False)
def partly_frozen_and_not_flattened(lib):
    shard, inner = sharder(lib, flatten_parameters=False), block()
    inner[0].requires_grad_(False)
    return train(shard(nn.Sequential(nn.Linear(6, 6), shard(inner))))


@case
def unfrozen_later(lib):
    model = stack(sharder(lib))
    optimizer = sgd(model)
    model[1].requires_grad_(False)
    first = train(model, optimizer)
    model[1].requires_grad_(True)
    return first, train(model, optimizer)


@case(flat=False, ranks=[2, 3])
def scalar_and_channels_last(lib):
    def forward(self, x):
        return self.conv(x.view(5, 2, 1, 3)) * self.scale

    def build():
        conv = nn.Conv2d(2, 3, (1, 2)).to(memory_format=torch.channels_last)
        return Apply(forward, conv=conv, scale=nn.Parameter(torch.tensor(2.0)))

    return train(sharder(lib)(build())), train(sharder(lib, flatten_parameters=False)(build()))


@case
def tied_within_a_unit(lib):
    model = nn.Sequential(nn.Linear(6, 6), sharder(lib)(block()), Apply(lambda m, x: x @ m.matrix + m.shift))
    model[2].matrix, model[2].shift = model[0].weight, nn.Parameter(torch.ones(6))
    model = sharder(lib)(model)
    return train(model), model.local_metadata_dict()


@case
def unused_flat_parameter_decays(lib):
    model = block()
    model[0].spare = nn.Parameter(torch.ones(3))
    return train(sharder(lib)(model))


@case
def ranks_take_different_branches(lib):
    return train(sharder(lib)(Apply(lambda m, x: (m.a if dist.get_rank() else m.b)(x), a=block(), b=block())))


@case
def unit_called_twice(lib):
    shard = sharder(lib)
    return train(shard(Apply(lambda m, x: m.unit(m.unit(m.first(x))), first=nn.Linear(6, 6), unit=shard(block()))))


@case
def two_forwards_one_backward(lib):
    return train(stack(sharder(lib)), backward=lambda m, s: (loss_of(m, s) + loss_of(m, s + 9)).backward())


@case
def two_forwards_two_backwards(lib):
    def backward(model, step):
        first, second = loss_of(model, step), loss_of(model, step + 9)
        with model.no_sync():
            first.backward()
        second.backward()

    return train(stack(sharder(lib)), backward=backward)


@case
def accumulation_with_and_without_no_sync(lib):
    def backward(model, step):
        loss_of(model, step).backward()
        with model.no_sync():
            loss_of(model, step + 3).backward()
            loss_of(model, step + 6).backward()
        loss_of(model, step + 9).backward()

    return [train(stack(sharder(lib, reshard_after_forward=flag)), backward=backward) for flag in (True, False)]


@case
def zero_grad_drops_what_no_sync_kept(lib):
    def backward(model, step):
        with model.no_sync():
            loss_of(model, step).backward()
        model.zero_grad(set_to_none=step == 1)
        loss_of(model, step + 9).backward()

    return train(stack(sharder(lib)), backward=backward)


@case
def forwards_without_backward(lib):
    def backward(model, step):
        with torch.no_grad():
            model(batch(7))
        model(batch(8))
        loss_of(model, step).backward()

    return train(stack(sharder(lib)), backward=backward)


@case
def inner_unit_runs_first_and_model_is_wrapped_again(lib):
    shard = sharder(lib)
    inner = stack(shard)
    first = train(inner)
    return first, train(shard(nn.Sequential(inner, nn.Linear(2, 2))))


@case
def several_outputs_and_a_changed_input(lib):
    pair = collections.namedtuple("pair", "hidden extra")

    def inner(self, x, log):
        log["seen"] = True
        return pair(self.a(x.relu_()), {"logits": self.b(x)})

    def outer(self, x):
        result = self.unit(self.first(x), log=(log := {}))
        assert log == {"seen": True}
        return result.hidden + result.extra["logits"]

    shard = sharder(lib)
    return train(shard(Apply(outer, first=nn.Linear(6, 6), unit=shard(Apply(inner, a=block(), b=block())))))


@case
def checkpoints_inside_and_around_units(lib):
    shard = sharder(lib)
    region = lib.checkpoint_wrapper(nn.Sequential(shard(block()), nn.Tanh(), shard(block())))
    return train(shard(nn.Sequential(nn.Linear(6, 6), region, shard(lib.checkpoint_wrapper(block())))))


@case(dtype=torch.float32, warns="nested in a module's result")  # The LSTM's pair of states.
def checkpointed_recurrent_layers(lib):
    """They keep a list of their weights, which are stale views once the optimizer has stepped."""
    shard = sharder(lib)
    layers = {"gru": lib.checkpoint_wrapper(nn.GRU(6, 6)), "lstm": shard(lib.checkpoint_wrapper(nn.LSTM(6, 6)))}
    return train(shard(Apply(lambda m, x: m.lstm(m.gru(m.first(x))[0])[0], first=nn.Linear(6, 6), **layers)))


@case(flat=False)
def reentrant_checkpoints_share_an_unflattened_unit(lib):
    def forward(self, x):
        return checkpoint(self.b, checkpoint(self.a, x, use_reentrant=True), use_reentrant=True)

    shard = sharder(lib, flatten_parameters=False)
    return train(shard(nn.Sequential(nn.Linear(6, 6), shard(Apply(forward, a=block(), b=block())))))


@case(flat=False)
def hooks_on_parameters_and_references_to_them(lib):
    def forward(self, x):
        assert isinstance(self.gain, nn.Parameter)
        return self.recurrent(x)[0] * self.listed[0]

    module = Apply(forward, recurrent=nn.LSTM(6, 3), gain=nn.Parameter(torch.ones(3)))
    module.listed = [module.gain]
    models = sharder(lib, flatten_parameters=False)(module), sharder(lib)(Apply(lambda m, x: m.r(x)[0], r=nn.GRU(6, 3)))
    for model in models:
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.002, 0.002))
    return [train(model) for model in models]


@case
def clipping(lib):
    model, results = stack(sharder(lib)), []
    for limit, kind in [(0.01, 2), (0.01, 1), (0.01, math.inf), (1e3, 2)]:
        model.zero_grad()
        loss_of(model, 0).backward()
        results.append((model.clip_grad_norm_(limit, kind), gradients(model), len(model.params_with_grad)))
    return results


@case(ranks=[2, 3])
def divide_factors_set_mid_run(lib):
    model = stack(sharder(lib))
    first = train(model)
    model.set_gradient_divide_factors(2, 4, recursive=True)
    return first, train(model)


@case(dtype=torch.float16)
def buffers_and_inputs_under_mixed_precision(lib):
    def forward(self, x, wide):
        self.seen = [x.dtype, wide.dtype, self.mix.dtype, self.count.dtype, self.layer.weight.dtype]
        return self.layer(x) @ self.mix

    module = Apply(forward, layer=nn.Linear(6, 6))
    module.register_buffer("mix", torch.rand(6, 6))
    module.register_buffer("count", torch.tensor(3))
    model, source = sharder(lib, mixed_precision=True, fp32_reduce_scatter=True)(module), placed(nn.Linear(6, 6))
    before = weights(model)
    model(source(batch(0)), wide=torch.ones(1, dtype=torch.float64)).float().sum().backward()
    return before, model.seen, source.weight.grad, gradients(model), weights(model), dict(model.local_state_dict())


@case(dtype=torch.float16)
def half_after_wrapping(lib):
    return train(stack(sharder(lib)).half(), dtype=torch.half)


@case(dtype=torch.float16)
def batch_norm_in_units_of_its_own(lib):
    results = []
    for config in (None, {"flatten_parameters": False, "force_input_to_fp32": True}):
        model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
        model = lib.module("nn.data_parallel").auto_wrap_bn(model, fsdp_config=config)
        results.append(train(sharder(lib, mixed_precision=config is not None)(model)))
    return results


@case(flat=False)
def experts_with_groups_of_their_own(lib):
    own = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    shard = sharder(lib, process_group=dist.group.WORLD)
    model = shard(nn.Sequential(nn.Linear(6, 6), shard(block(), process_group=own)))
    return train(model), model.local_metadata_dict(), [p.shape for p in model.parameters()]


@case(flat=False)
def summon_and_apply(lib):
    def ramp(layer):
        if isinstance(layer, nn.Linear):
            layer.weight.data.copy_(torch.arange(layer.weight.numel()).view_as(layer.weight) / 50)

    results = []
    for flatten in (True, False):
        model = stack(sharder(lib, flatten_parameters=flatten)).apply(ramp)
        train(model)
        with model.summon_full_params():
            results.append([(name, p.detach().clone()) for name, p in model.named_parameters()])
            results.append((model.training_state.name, weights(model)))
            model[1][0].bias.data.fill_(0.5)
        with model.summon_full_params(recurse=False):
            results.append([(name, p.shape) for name, p in model.named_parameters()])
        results.append(train(model))
    return results


@case
def state_dict_on_rank_0_only(lib):
    return weights(stack(sharder(lib, state_dict_on_rank_0_only=True)))


@case
def subclass_that_saves_on_rank_0_or_shards(lib):
    class Custom(lib.FSDP):
        def __init__(self, *args, sharded, **kwargs):
            super().__init__(*args, **kwargs)
            self.sharded = sharded

        def state_dict(self, destination=None, prefix="", keep_vars=False):
            if self.sharded:
                return super().local_state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
            if self.rank == 0:
                return super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
            super().state_dict()
            return destination or {}

    results = []
    for sharded in (True, False):
        with lib.enable_wrap(wrapper_cls=Custom, sharded=sharded, bucket_cap_mb=0):
            results.append(train(placed(stack(lib.wrap))))
    return results


@case
def members_and_repr(lib):
    model = stack(sharder(lib))
    units = lib.module("nn.data_parallel").get_fsdp_instances(model)
    names = "rank world_size _is_root reshard_after_forward compute_dtype buffer_dtype cpu_offload move_grads_to_cpu"
    names += " gradient_predivide_factor gradient_postdivide_factor numel_padded_per_param has_full_params"

    def members():
        return [[getattr(unit, name) for name in names.split()] + [unit.training_state.name] for unit in units]

    seen = [members(), repr(model), [name for name, _ in model.named_modules()], model[0].in_features]
    with torch.no_grad():
        model(batch(0))
    seen += [members(), isinstance(model.module, lib.FlattenParamsWrapper), model.module.flat_param is model.params[0]]
    train(model)
    for unit in units:
        unit._reset_lazy_init()
    return seen, [unit._is_root for unit in units], model[1][0].weight.shape, train(model)


@case(ranks=[1])
def helpers_beside_the_class(lib):
    module = lib.module("nn.data_parallel.fully_sharded_data_parallel")
    tensor, sizes = torch.ones(4), []
    casts = [module.cast_floats_to_right_precision(half, True, tensor, k=[tensor.half()]) for half in (True, False)]
    other = torch.ones(4)
    for change in (module.free_storage_, lambda data: module.alloc_storage_(data, data.shape)):
        change(other)
        sizes.append(other.untyped_storage().nbytes())
    with pytest.raises(AssertionError):
        module.p_assert(False, "cause")
    return casts, sizes


@every_engine
@case.parametrize([1, 2, 3])
def test_same_as_fairscale(name, world_size, engine):
    marks = case.cases[name].marks
    same_order = world_size < 3 or (engine == "fsdp1" and marks.get("flat", True))
    tolerance = TOLERANCE[marks["dtype"]] if "dtype" in marks else 0.0 if same_order else TOLERANCE[torch.float32]
    assert_same(case.values(name, engine, world_size), case.values(name, "fairscale", world_size), tolerance)
