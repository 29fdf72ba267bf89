"""State goes through files, in every direction, among fairscale, both engines and a model without FSDP."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.runtime.models import Apply, block, sharder, train, unwrapped, weights
from tests.runtime.suite import ENGINES, run
from tests.support.equality import TOLERANCE, assert_same

LIBRARIES = ["fairscale", *ENGINES]
LAYOUTS = {"flat": True, "not_flat": False}
LATER = range(3, 5)


def build(shard, seed):
    torch.manual_seed(seed)
    scaled = Apply(lambda m, x: m.layers(x) * m.scale, layers=block())
    scaled.register_buffer("scale", torch.rand(6))
    model = nn.Sequential(nn.Linear(6, 6), shard(scaled), shard(block()), nn.Linear(6, 6, bias=False))
    model[3].weight = model[0].weight
    model = shard(model)
    return model, torch.optim.Adam(model.parameters(), 0.01)


def save(folder, lib):
    for layout, flatten in LAYOUTS.items():
        model, optimizer = build(sharder(lib, flatten_parameters=flatten), seed=1)
        train(model, optimizer)
        files = {"full": model.state_dict(), "local": model.local_state_dict(), "metadata": model.local_metadata_dict()}
        path = folder / f"{layout}{dist.get_rank()}.pt"
        torch.save({**files, "optimizer": optimizer.state_dict()}, path)
        files = {**torch.load(path), "later": train(model, optimizer, LATER)}
        if flatten and dist.get_world_size() > 1:  # fairscale cannot gather on one rank, and breaks the optimizer.
            model, optimizer = build(sharder(lib), seed=1)
            train(model, optimizer)
            files["gathered"] = model.gather_full_optim_state_dict(optimizer)
        torch.save(files, path)


def resume(root, lib):
    results = {}
    for writer, (layout, flatten) in itertools.product(LIBRARIES, LAYOUTS.items()):
        for form in ("full", "local", "gathered")[: 2 + (flatten and dist.get_world_size() > 1)]:
            files = torch.load(root / writer / f"{layout}{dist.get_rank()}.pt")
            model, optimizer = build(sharder(lib, flatten_parameters=flatten), seed=2)
            if form == "local":
                if lib.name == "fairscale":  # It cannot load shards into a model that has never been gathered.
                    with model.summon_full_params():
                        pass
                model.load_local_state_dict(files["local"])
            else:
                model.load_state_dict(files["full"])
            if form == "gathered":
                whole = torch.load(root / writer / "flat0.pt")["gathered"]
                files["optimizer"] = model.get_shard_from_optim_state_dict(whole)
            optimizer.load_state_dict(files["optimizer"])
            results[writer, layout, form] = weights(model), train(model, optimizer, LATER)
    return results


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def at(world_size):
        root = tmp_path_factory.mktemp("saved")
        for library in LIBRARIES:
            (root / library).mkdir()
            run(functools.partial(save, root / library), library, world_size)
        return root

    return at


def files_of(root, library, layout, world_size):
    return [torch.load(root / library / f"{layout}{rank}.pt") for rank in range(world_size)]


def tolerance_at(world_size):
    return 0.0 if world_size < 3 else TOLERANCE[torch.float32]


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("engine", ENGINES)
def test_files_are_fairscales(saved, engine, layout, world_size):
    ours, theirs = (files_of(saved(world_size), library, layout, world_size) for library in (engine, "fairscale"))
    assert_same(ours, theirs, 0.0 if (engine, layout) == ("fsdp1", "flat") else tolerance_at(world_size))


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("reader", LIBRARIES)
def test_a_run_resumes_on_any_library(saved, reader, world_size):
    root = saved(world_size)
    for rank, results in enumerate(run(functools.partial(resume, root), reader, world_size)):
        assert len(results) == (12 if world_size == 1 else 15)
        for (writer, layout, form), (loaded, later) in results.items():
            files, where = files_of(root, writer, layout, world_size)[rank], f"{writer} {layout} {form}"
            assert_same(loaded, files["full"], where=where)
            assert_same(later, files["later"], 0.0 if writer == reader else tolerance_at(world_size), where)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("engine", ENGINES)
def test_full_and_merged_states_load_without_fsdp(saved, engine, layout):
    from fs_compat.nn import FullyShardedDataParallel

    files = files_of(saved(3), engine, layout, 3)
    merged = FullyShardedDataParallel.consolidate_shard_weights(*([f[k] for f in files] for k in ("local", "metadata")))
    for state in (files[0]["full"], merged):
        plain, _ = build(unwrapped, seed=3)
        plain.load_state_dict(state)
        assert_same(plain.state_dict(), files[0]["full"])


@pytest.mark.parametrize("engine", ENGINES)
def test_other_world_sizes_and_a_plain_state(saved, engine):
    three = files_of(saved(3), "fairscale", "flat", 3)

    def job(lib):
        model, optimizer = build(sharder(lib), seed=2)
        before = weights(model)
        with pytest.raises(RuntimeError, match=r"'flat_param_0' has shape \(14,\), but at world size 2 .* convert"):
            model.load_local_state_dict(three[dist.get_rank()]["local"])
        assert_same(weights(model), before)
        optimizer.load_state_dict(model.get_shard_from_optim_state_dict(copy.deepcopy(three[0]["gathered"])))
        plain, _ = build(unwrapped, seed=5)
        model.load_state_dict(plain.state_dict())
        assert_same(weights(model), plain.state_dict())
        assert_same(train(model, steps=LATER), train(plain, steps=LATER))
        return model.gather_full_optim_state_dict(optimizer)

    first, second = run(job, engine, 2)
    assert second is None
    assert_same(first["state"], three[0]["gathered"]["state"])


def test_gathered_optimizer_state_beyond_fairscale():
    """Groups, unflattened and frozen units and experts: gathering and sharding again loses nothing."""

    def job(lib):
        shard, alone = sharder(lib), lib.module("utils.testing").DummyProcessGroup(0, 1)
        inner = [shard(block().requires_grad_(False)), shard(block(), flatten_parameters=False)]
        model = shard(nn.Sequential(nn.Linear(6, 6), *inner, shard(block(), process_group=alone)))
        trained = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.NAdam([{"params": trained[:2], "lr": 0.1}, {"params": trained[2:]}])
        train(model, optimizer)
        whole = [model.gather_full_optim_state_dict(optimizer)]
        dist.broadcast_object_list(whole)
        shapes = [tuple(entry["exp_avg"].shape) for entry in whole[0]["state"].values()]
        assert whole[0]["uncollected_local_ids"] == [5]
        twin = torch.optim.NAdam([{"params": trained[:2]}, {"params": trained[2:]}])
        twin.load_state_dict(model.get_shard_from_optim_state_dict(whole[0]))
        states = [each.state_dict() for each in (twin, optimizer)]
        if dist.get_rank():  # An expert's state is rank 0's.
            for state in states:
                del state["state"][5]
        assert_same(*states)
        return shapes

    assert run(job, "fsdp1", 2)[0] == [(6, 6), (6,), *[(5, 6), (5,), (6, 5), (6,)] * 2]
