"""The options reach torch, and save the memory that they promise. Everything here is counted."""

import collections
import contextlib
import gc
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fs_compat
from tests.runtime.models import Apply, batch, block, loss_of, sharder, stack, train, unwrapped
from tests.runtime.suite import Suite, every_engine

check = Suite()
WIDTH = 60
LAYER_BYTES = 4 * WIDTH * WIDTH


class Observer(TorchDispatchMode):
    """Sees each collective and each tensor that torch makes."""

    def __init__(self):
        super().__init__()
        self.dtypes = collections.defaultdict(list)
        self.storages = {}
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for kind in ("allgather", "reduce_scatter"):
            if kind in str(function):
                self.dtypes[kind].append(tree_leaves(args)[0].dtype)
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_cpu:
                reference = StorageWeakRef(tensor.untyped_storage())
                self.storages[reference.cdata] = reference, tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(size for reference, size in self.storages.values() if not reference.expired()))
        return result

    @property
    def counts(self):
        return len(self.dtypes["allgather"]), len(self.dtypes["reduce_scatter"])


def one_step(model, context=contextlib.nullcontext):
    with Observer() as observer, context():
        loss_of(model, 0).backward()
    return observer


def layer():
    return nn.Linear(WIDTH, WIDTH, bias=False)


@check
def torch_runs_each_unit(lib):
    ran = []
    for flatten in (True, False):
        model = stack(sharder(lib, flatten_parameters=flatten))
        with nn.modules.module.register_module_forward_pre_hook(lambda module, args: ran.append(module)):
            model(batch(0))
    kinds = [
        sum(isinstance(module, kind) for module in ran) for kind in (fsdp.FullyShardedDataParallel, fsdp.FSDPModule)
    ]
    # Three units, and the root that torch is given.
    assert kinds == {"fsdp1": [4, 4], "fsdp2": [0, 8]}[fs_compat._tables.engines.chosen_engine()]


@check
def collectives_follow_the_options(lib):
    for flatten in (True, False):
        for options, gathers in [
            ({}, 5),
            ({"reshard_after_forward": False}, 3),
            ({"disable_reshard_on_root": False}, 6),
        ]:
            model = stack(sharder(lib, flatten_parameters=flatten, **options))
            assert [one_step(model).counts for _ in range(2)] == [(gathers, 3)] * 2
        model = stack(sharder(lib, flatten_parameters=flatten, reshard_after_forward=False))
        steps = one_step(model, model.no_sync), one_step(model, model.no_sync), one_step(model)
        assert [step.counts for step in steps] == [(3, 0), (0, 0), (0, 3)]


@check
def dtypes_follow_the_options(lib):
    rows = [
        ({}, torch.half, torch.half),
        ({"fp32_reduce_scatter": True}, torch.half, torch.float),
        ({"compute_dtype": torch.bfloat16}, torch.bfloat16, torch.bfloat16),
    ]
    for options, gathered, reduced in rows:
        model = stack(sharder(lib, mixed_precision=True, **options))
        assert one_step(model).dtypes == {"allgather": [gathered] * 5, "reduce_scatter": [reduced] * 3}
        assert {tensor.dtype for p in model.parameters() for tensor in (p, p.grad)} == {torch.float}
    model = sharder(lib, buffer_dtype=torch.double)(Apply(lambda m, x: m.norm.running_mean, norm=nn.BatchNorm1d(2)))
    assert model(None).dtype == torch.double


@check(ranks=[3])
def a_subgroup_shards_among_its_members(lib):
    groups = [dist.new_group([0, 1]), dist.new_group([2])]
    model = sharder(lib, process_group=groups[dist.get_rank() // 2])(layer())
    model(torch.full((WIDTH,), float(dist.get_rank()))).sum().backward()
    (shard,) = model.parameters()
    assert (shard.nbytes, shard.grad.unique().item()) == [(LAYER_BYTES // 2, 0.5), (LAYER_BYTES, 2.0)][
        dist.get_rank() // 2
    ]


@check
def a_rank_holds_its_share(lib):
    for flatten in (True, False):
        shard = sharder(lib, flatten_parameters=flatten)
        model = shard(nn.Sequential(layer(), shard(layer()), shard(layer())))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(WIDTH)).sum().backward()
        optimizer.step()
        for tensors in zip(*((p, p.grad, optimizer.state[p]["exp_avg"]) for p in model.parameters()), strict=True):
            held = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
            assert held == 3 * LAYER_BYTES // dist.get_world_size()


def gathered_bytes(lib, frozen=False, **options):
    """The bytes of the four inner units' whole weights: after forward, at most during backward, and at the end."""
    storages, during = [], []

    def held():
        return sum(storage.nbytes() for storage in storages)

    def forward(self, x):
        storages.append(self.inner.weight.untyped_storage())
        y = self.inner(x)
        y.register_hook(lambda gradient: during.append(held()))
        return y.tanh()

    shard = sharder(lib, **options)
    units = [shard(Apply(forward, inner=layer().requires_grad_(not frozen))) for _ in range(4)]
    loss = shard(nn.Sequential(layer(), *units))(torch.ones(WIDTH)).sum()
    after_forward = held()
    loss.backward()
    return after_forward, max(during), held()


@check
def inner_units_are_freed(lib):
    for flatten in (True, False):
        assert gathered_bytes(lib, flatten_parameters=flatten) == (0, LAYER_BYTES, 0)
        assert gathered_bytes(lib, flatten_parameters=flatten, frozen=True) == (0, LAYER_BYTES, 0)
    assert gathered_bytes(lib, reshard_after_forward=False) == (4 * LAYER_BYTES, 4 * LAYER_BYTES, 0)


@check(ranks=[1, 2])
def half_precision_copies_are_freed(lib):
    assert gathered_bytes(lib, mixed_precision=True) == (0, LAYER_BYTES // 2, 0)


@check
def building_and_loading_never_hold_the_whole_model(lib):
    def build(wrap):
        return wrap(nn.Sequential(*(wrap(layer()) for _ in range(24))))

    state, share = build(unwrapped).state_dict(), 24 * LAYER_BYTES // dist.get_world_size()
    gc.disable()  # Nothing may wait for the collector.
    try:
        with Observer() as observer:
            with lib.enable_wrap(wrapper_cls=lib.FSDP):
                model = build(lib.wrap)
            model.load_state_dict(state)
    finally:
        gc.enable()
    assert share <= observer.peak <= share + 4 * LAYER_BYTES


@check(ranks=[2])
def a_dropped_model_is_freed(lib):
    model = stack(sharder(lib))
    train(model)
    references = [weakref.ref(parameter) for parameter in model.parameters()]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@check(ranks=[2])
def the_autocast_cache_is_cleared(lib):
    weight = nn.Parameter(torch.ones(6, 6))
    for clear in (False, True):
        unit = sharder(lib, clear_autocast_cache=clear)(block())
        with torch.autocast("cpu"):
            before = (batch(0) @ weight).grad_fn.next_functions[1][0]
            unit(batch(0))
            assert ((batch(0) @ weight).grad_fn.next_functions[1][0] is not before) == clear


for function in check.cases.values():
    function.marks.setdefault("ranks", [2, 3])


@every_engine
@check.parametrize([1, 2, 3])
def test_effect(name, world_size, engine):
    assert len(check.values(name, engine, world_size)) == world_size
