"""Mistakes raise at once, on every rank, with the cause and the cure. Options without effect say so."""

import pickle
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fs_compat
from fs_compat._tables import engines
from fs_compat.nn import FullyShardedDataParallel as FSDP
from fs_compat.nn.data_parallel import _options, no_pre_load_state_dict_hook
from fs_compat.utils.testing import DummyProcessGroup
from tests.runtime.models import Apply, batch, block, loss_of, stack, train, unwrapped, weights
from tests.runtime.suite import Suite, every_engine
from tests.support.equality import assert_same
from tests.support.ranks import on_ranks

check = Suite()


@check
def options_are_checked_before_the_module_is_touched(lib):
    rows = [
        ({"sharding_strategy": 1}, TypeError, "sharding_strategy"),
        ({"fp32_reduce_scatter": True}, ValueError, "needs mixed_precision=True"),
        ({"compute_dtype": torch.half}, ValueError, "Cast the module, or set mixed_precision"),
        ({"compute_dtype": "fp16"}, TypeError, "compute_dtype must be"),
        ({"process_group": dist.GroupMember.NON_GROUP_MEMBER}, TypeError, "this rank belongs to"),
        ({"process_group_reduce_scatter": 3}, TypeError, "process_group_reduce_scatter must be"),
    ]
    module = block()
    before = weights(module)
    for options, kind, message in rows:
        with pytest.raises(kind, match=message):
            FSDP(module, **options)
    assert_same(weights(module), before)
    with pytest.raises(TypeError, match="not a list"):
        FSDP([module])


@check
def dtypes_that_cannot_work(lib):
    with pytest.raises(ValueError, match=r"'0.bias' is torch.float32 and '1.bias' is torch.float16"):
        FSDP(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).half()))
    with pytest.raises(ValueError, match="keeps float32 weights"):
        FSDP(block().half(), mixed_precision=True)
    with pytest.raises(AssertionError, match="keeps float32 weights"):
        FSDP(block(), mixed_precision=True).half()(batch(0))
    with pytest.raises(ValueError, match="Cast the model"):
        FSDP(block(), compute_dtype=torch.bfloat16)(batch(0))


def tied():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    return first, second


@check
def weights_tied_across_units(lib):
    def refused():
        return pytest.raises(ValueError, match=r"weight' is tied .* append_shared_param")

    for flatten_first, flatten_second in [(True, True), (True, False), (False, True)]:
        first, second = tied()
        inner = FSDP(first, flatten_parameters=flatten_first)
        with refused():
            FSDP(second, flatten_parameters=flatten_second)
        with refused():
            FSDP(nn.Sequential(inner, second), flatten_parameters=flatten_second)
    model = FSDP(nn.Sequential(*(FSDP(module, flatten_parameters=False) for module in tied())))
    with refused():  # Until now append_shared_param could still have come.
        model(batch(0))
    shared = nn.Linear(6, 6)
    FSDP(nn.Sequential(shared))
    with pytest.raises(ValueError, match="'0' is tied"):
        FSDP(nn.Sequential(shared))
    with pytest.raises(AssertionError, match="flatten_parameters=False"):
        FSDP(block()).append_shared_param(model[0].weight)


@check
def weights_used_or_replaced_outside_their_unit(lib):
    model = stack(FSDP)
    with pytest.raises(RuntimeError, match="summon_full_params"):
        model.module.module(batch(0))
    with pytest.raises(RuntimeError, match="summon_full_params"):
        nn.init.zeros_(model[0].weight)
    with pytest.raises(ValueError, match="go through the FSDP unit"):
        model.module.state_dict()
    with pytest.raises(ValueError, match="resized after wrapping"), model.summon_full_params():
        model[0].weight = nn.Parameter(torch.ones(2))
    train(model)
    model = stack(FSDP)
    model[0].weight = nn.Parameter(torch.ones(6, 6))
    with pytest.raises(RuntimeError, match=r"'0.weight' was replaced"):
        model(batch(0))


@check
def calls_in_the_wrong_place(lib):
    model = stack(FSDP)
    loss = loss_of(model, 0)
    with pytest.raises(AssertionError, match="outermost"):
        model[1].clip_grad_norm_(1)
    with pytest.raises(AssertionError, match="outermost"), model[1].no_sync():
        pass
    with pytest.raises(RuntimeError, match="allow_reset_parameters"):
        model.reset_parameters()
    with model.summon_full_params():
        for call in (model.local_state_dict, model.half, lambda: model.apply(print), lambda: model(batch(0))):
            with pytest.raises(ValueError, match=r"(?i)summon_full_params"):
                call()
    model.double()
    with pytest.raises(RuntimeError, match="Run the forward again"):
        loss.backward()
    experts = FSDP(nn.Sequential(nn.Linear(6, 6), FSDP(block(), DummyProcessGroup(0, 1))))
    with pytest.raises(NotImplementedError, match="one process group"):
        experts.clip_grad_norm_(1)


@check
def a_loss_that_bypasses_the_outputs(lib):
    model = FSDP(Apply(lambda m, x: setattr(m, "kept", m.layers(x)), layers=block()))
    model(batch(0))
    with pytest.raises(RuntimeError, match="Return the tensors"):
        model.kept.sum().backward()


@check
def bad_state_dicts(lib):
    model, state = stack(FSDP), weights(stack(unwrapped))
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: "1.0.bias"'):
        model.load_state_dict({key: value for key, value in state.items() if key != "1.0.bias"})
    with pytest.raises(RuntimeError, match=r'Unexpected key\(s\) in state_dict: "flat_param_0"'):
        model.load_state_dict(model.local_state_dict())
    with pytest.raises(AssertionError, match="Wrap the model as it was"):
        model.get_shard_from_optim_state_dict({"state": {}, "param_groups": [], "param_id_map": {0: 0}})
    single = FSDP(block())
    state = weights(block())
    with no_pre_load_state_dict_hook():
        single.load_state_dict({f"_fsdp_wrapped_module.{key}": value for key, value in state.items()})
    assert_same(weights(single), state)


@check
def shards_of_another_rank_after_unpickling(lib):
    pickles = [pickle.dumps(FSDP(block(), DummyProcessGroup(0, 3)))]
    model = pickle.loads(pickles[0])
    with pytest.raises(RuntimeError, match="cannot communicate"):
        model(batch(0))
    model.process_group = dist.group.WORLD
    with pytest.raises(RuntimeError, match="rank 0 of 3"):
        model(batch(0))


@check
def defaults_and_harmless_values_say_nothing(lib):
    train(FSDP(block(), bucket_cap_mb=25, move_grads_to_cpu=False, process_group_reduce_scatter="default"))
    train(FSDP(block(), bucket_cap_mb=0, cpu_offload=True, move_grads_to_cpu=True, offload_config=None))
    train(FSDP(block(), DummyProcessGroup(0, 1), bucket_cap_mb=100))


for option, value in {
    "bucket_cap_mb": lambda: 100,
    "move_grads_to_cpu": lambda: True,
    "process_group_reduce_scatter": dist.new_group,
    "offload_config": lambda: types.SimpleNamespace(offload_type="ssd_offload"),
}.items():

    def twice(lib, option=option, value=value):
        return [FSDP(block(), **{option: value()}).rank for _ in range(2)]

    check(twice, name=f"{option}_says_so_once", warns=f"{option} has no effect")


@check(warns="ssd_offload has no effect")
def the_flat_wrappers_ssd_offload_says_so(lib):
    assert lib.module("nn.misc").FlattenParamsWrapper(block(), ssd_offload=True, ssd_directory=".").is_flattened


@every_engine
@check.parametrize([2])
def test_bad_input(name, world_size, engine):
    assert len(check.values(name, engine, world_size)) == world_size


def test_without_a_process_group():
    def job():
        with pytest.raises(RuntimeError, match="init_process_group"):
            FSDP(block())
        results = []
        for shard in (lambda module: FSDP(module, DummyProcessGroup(rank=0, size=1)), unwrapped):
            torch.manual_seed(0)
            model = stack(shard)
            model(batch(0, rank=0)).sum().backward()
            clip = getattr(
                model, "clip_grad_norm_", lambda limit, m=model: nn.utils.clip_grad_norm_(m.parameters(), limit)
            )
            norm = clip(0.5)
            torch.optim.SGD(model.parameters(), 0.1).step()
            results.append((norm, weights(model)))
        return results

    assert_same(*on_ranks(job, 1, init_group=False)[0], 1e-6)


def test_choosing_the_engine(monkeypatch):
    monkeypatch.setattr(engines, "_chosen", None)
    monkeypatch.delenv("FS_COMPAT_ENGINE", raising=False)
    assert engines.chosen_engine() == "fsdp1"
    monkeypatch.setenv("FS_COMPAT_ENGINE", "FSDP2")
    assert engines.chosen_engine() == "fsdp2"
    monkeypatch.setenv("FS_COMPAT_ENGINE", "fsdp3")
    with pytest.raises(ValueError, match="FS_COMPAT_ENGINE is 'fsdp3', but the engines are"):
        FSDP(block())
    fs_compat.set_engine("fsdp1")
    assert engines.chosen_engine() == "fsdp1"
    with pytest.raises(ValueError, match="set_engine"):
        fs_compat.set_engine(2)


def test_a_cpu_module_computes_on_the_gpu_unless_the_group_has_none():
    def job():
        parameters = list(block().parameters())
        with mock.patch("torch.cuda.is_available", lambda: True):
            groups = DummyProcessGroup(0, 1), dist.group.WORLD
            return [_options.choose_device(None, parameters, group).type for group in groups]

    assert on_ranks(job, 1) == [["cuda", "cpu"]]
