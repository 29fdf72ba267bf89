"""Every output equals real fairscale's `state_dict()`, bit for bit."""

import functools
import random
import zipfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from fs_compat._shards.merge import merge_weights
from fs_compat.convert import _dcp, convert
from tests.convert.saving import Network, RandomModel, local, save_all, save_rank, sharded
from tests.support.equality import assert_same
from tests.support.libraries import on_fairscale

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
SEEDS = range(6)


def random_model(lib, seed):
    """Flattened, not flattened or mixed; the last seeds in fp16."""
    choose, dtype = random.Random(seed), torch.float16 if seed > 3 else torch.float32

    def wrap(module):
        flatten = [True, False, choose.random() < 0.5][seed % 3]
        return lib.FSDP(module.to(dtype), flatten_parameters=flatten, compute_dtype=dtype)

    return wrap(RandomModel(seed, wrap))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    @functools.cache
    def at(world_size):
        folder = tmp_path_factory.mktemp("random")

        def job(lib):
            models = [random_model(lib, seed) for seed in SEEDS]
            for seed, model in enumerate(models):
                save_rank(local(model), folder / str(seed))
            return [model.state_dict() for model in models]

        return folder, on_fairscale(job, world_size)[0]

    return at


def by_name(state):
    return dict(sorted(state.items()))


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_each_format_equals_the_state_dict_of_fairscale(checkpoints, world_size, tmp_path):
    folder, expected = checkpoints(world_size)
    for seed in SEEDS:
        for name in ("out.pt", "out.safetensors", "out"):
            convert(folder / str(seed), tmp_path / name, force=True)
        empty = {key: torch.zeros_like(value) for key, value in expected[seed].items()}
        dcp.load({"weights": empty}, checkpoint_id=tmp_path / "out")
        from_pt = torch.load(tmp_path / "out.pt", weights_only=True)["weights"]
        assert list(from_pt) == list(expected[seed])
        for state in (from_pt, load_file(tmp_path / "out.safetensors"), empty):
            assert_same(by_name(state), by_name(expected[seed]), where=f"seed {seed}")
            RandomModel(seed).load_state_dict(state, strict=True)
        assert from_pt["head.weight"].data_ptr() == from_pt["embed.weight"].data_ptr()


@pytest.mark.parametrize(("old", "new"), [(3, 2), (1, 4), (4, 1), (2, 3)])
def test_resharded_files_are_those_that_fairscale_writes(checkpoints, old, new, tmp_path):
    for seed in SEEDS:
        convert(checkpoints(old)[0] / str(seed), tmp_path / str(seed), ranks=new)
        for rank in range(new):
            name = f"{seed}/rank{rank}.pt"
            assert_same(torch.load(tmp_path / name), torch.load(checkpoints(new)[0] / name), where=name)


def test_merge_weights_keeps_ties_that_a_copy_has_hidden(checkpoints):
    folder, expected = checkpoints(3)
    for seed in SEEDS:
        files = [torch.load(folder / f"{seed}/rank{rank}.pt") for rank in range(3)]
        weights = [{key: value.clone() for key, value in file["weights"].items()} for file in files]
        metadata = [file["meta"] for file in files]
        assert_same(by_name(merge_weights(weights, metadata, strict=False)), by_name(expected[seed]))
    assert "mask" not in merge_weights(weights, metadata, with_module_buffers=False)
    with pytest.raises(KeyError, match="buffer 'cache'"):
        merge_weights(weights, metadata)
    with pytest.raises(ValueError, match="3 shards and metadata for 2"):
        merge_weights(weights, metadata[:2])


@pytest.mark.parametrize("flatten", [True, False])
def test_a_unit_under_two_names_and_extra_state(flatten, tmp_path):
    class Counted(nn.Linear):
        def get_extra_state(self):
            return {"calls": 3}

    def build(wrap):
        block = wrap(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        return nn.Sequential(block, Counted(3, 3), block)

    def job(lib):
        save_rank(local(model := sharded(lib, build, flatten_parameters=flatten)), tmp_path / "in")
        return model.state_dict()

    expected = on_fairscale(job, 2)[0]
    convert(tmp_path / "in", tmp_path / "out.pt", model_only=True)
    assert_same(torch.load(tmp_path / "out.pt"), expected)


def test_experts_that_differ_by_rank_are_never_lost_in_silence(command, tmp_path):
    def job(lib):
        alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
        shared = nn.Linear(3, 5)
        torch.manual_seed(dist.get_rank() + 1)
        options = {"process_group": alone, "process_group_reduce_scatter": alone, "no_broadcast_optim_state": True}
        model = lib.FSDP(nn.Sequential(shared, lib.FSDP(nn.Linear(5, 3), **options)))
        save_rank(local(model), tmp_path / "in")
        return model.state_dict()

    expected = on_fairscale(job, 2)
    status, text = command(tmp_path / "in", "-o", tmp_path / "0.pt", "--model-only")
    assert status == 1 and "each rank has its own 1.weight, 1.bias" in text
    assert command(tmp_path / "in", "-o", tmp_path / "1.pt", "--model-only", "--keep-rank", 1)[0] == 0
    assert_same([torch.load(tmp_path / f"{rank}.pt") for rank in range(2)], expected)
    assert command(tmp_path / "in", "-o", tmp_path / "three", "--ranks", 3)[0] == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_shards_that_were_cast_before_saving(saved, full, dtype, tmp_path):
    for file in saved:
        file["weights"] = {key: value.to(dtype) for key, value in file["weights"].items()}
    save_all(saved, tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out.pt", model_only=True)
    convert(tmp_path / "in", tmp_path / "out.safetensors")
    for state in (torch.load(tmp_path / "out.pt"), load_file(tmp_path / "out.safetensors")):
        assert {value.dtype for value in state.values()} == {dtype}
        assert_same({k: state[k].float() for k in full}, {k: value.to(dtype).float() for k, value in full.items()})


def test_large_tensors_are_cut_into_rows_for_dcp(saved, full, tmp_path, monkeypatch):
    monkeypatch.setattr(_dcp, "_CHUNK_BYTES", 100)
    convert(save_all(saved, tmp_path / "in"), tmp_path / "out", model_only=True)
    assert len(dcp.FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata["head.weight"].chunks) == 4
    state = Network().state_dict()
    dcp.load(state, checkpoint_id=tmp_path / "out")
    assert_same(by_name(state), by_name(full))


def test_the_pt_file_is_a_sound_archive_that_can_be_mapped(saved, full, tmp_path):
    seen = []
    report = convert(save_all(saved, tmp_path / "in"), tmp_path / "out.pt", progress=lambda *both: seen.append(both))
    assert report.bytes_written == (tmp_path / "out.pt").stat().st_size
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1] > 0
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        assert archive.testzip() is None
    state = torch.load(tmp_path / "out.pt", mmap=True)["weights"]
    assert_same(state, full)
    assert {value.data_ptr() % 64 for value in state.values()} == {0}


def test_safetensors_keeps_the_step_and_lists_the_rest(saved, tmp_path):
    save_all([{**file, "losses": [1.0]} for file in saved], tmp_path / "in")
    report = convert(tmp_path / "in", tmp_path / "out.safetensors")
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"step": "2", "format": "pt"}
    assert "the output holds just the model. Left out: optimizer, losses" in report.notes
