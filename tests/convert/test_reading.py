"""Checkpoints as people really save them."""

import argparse
import collections
import dataclasses
import enum
import gc
import os
import pathlib

import numpy
import pytest
import torch

from fs_compat.convert import convert
from tests.convert.saving import Network, local, save_all, sharded, trained
from tests.support.equality import assert_same
from tests.support.libraries import on_fairscale


def merged(source, folder, **options):
    convert(source, folder / "out.pt", force=True, **options)
    return torch.load(folder / "out.pt", weights_only=False)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda weights, meta: {"model": weights, "shard_metadata": meta, "criterion": None},
        lambda weights, meta: {"classy_state_dict": {"base_model": {"model": {"trunk": weights}, "meta": meta}}},
        lambda weights, meta: {"model": weights, "ema": weights, "fsdp_metadata": meta},
        lambda weights, meta: (weights, meta),
    ],
)
def test_weights_stay_where_the_user_put_them(saved, full, arrange, tmp_path):
    def without(value):
        return {k: without(v) for k, v in value.items() if v is not ...} if type(value) is dict else value

    result = merged(save_all([arrange(file["weights"], file["meta"]) for file in saved], tmp_path / "in"), tmp_path)
    assert_same(result, without(arrange(full, ... if isinstance(result, dict) else None)))


def test_a_trunk_and_heads_that_were_wrapped_apart_share_one_optimizer(command, tmp_path):
    def job(lib):
        trunk, head = sharded(lib), lib.FSDP(torch.nn.Linear(11, 2))
        optimizer = torch.optim.SGD([*trunk.parameters(), *head.parameters()], lr=0.1, momentum=0.9)
        head(trunk(torch.arange(4))).sum().backward()
        optimizer.step()
        parts = {key: {"trunk": local(trunk)[key], "heads": [local(head)[key]]} for key in ("weights", "meta")}
        return {**parts, "optim": optimizer.state_dict()}, {"trunk": trunk.state_dict(), "heads": [head.state_dict()]}

    files, (expected, _) = zip(*on_fairscale(job, 2), strict=True)
    result = merged(save_all(files, tmp_path / "in"), tmp_path)
    assert_same(result["weights"], expected)
    assert result["optim"]["state"]["heads.0.weight"]["momentum_buffer"].shape == (2, 11)
    status, text = command(tmp_path / "in", "-o", tmp_path / "out.safetensors")
    assert status == 2 and "'weights.trunk', 'weights.heads.0'" in text
    keys = {"weights_key": "weights.heads.0", "metadata_key": "meta.heads.0"}
    assert_same(merged(tmp_path / "in", tmp_path, model_only=True, **keys), expected["heads"][0])


def before_0_3_9(unit):
    params = list(unit["params"].values())
    return {
        "fsdp_path": unit["fsdp_path"],
        "is_flat": "flat_param_0" in unit["params"],
        "num_padded": [param["padding"] for param in params],
        **{f"param_{key}": [item for param in params for item in param[key]] for key in ("names", "shapes", "numels")},
    }


@pytest.mark.parametrize("flatten", [True, False])
def test_the_metadata_of_0_3_7(flatten, tmp_path):
    files, expected = trained(2, flatten_parameters=flatten)
    for file in files:
        file["meta"]["param_metadata"] = [before_0_3_9(unit) for unit in file["meta"]["param_metadata"]]
        file["weights"] = {key.replace("flat_param_0", "flat_param"): value for key, value in file["weights"].items()}
    report = convert(save_all(files, tmp_path / "in"), tmp_path / "out.pt")
    result = torch.load(tmp_path / "out.pt")["weights"]
    if flatten:  # Those releases kept no record of ties.
        del expected["head.weight"]
        assert any("tied" in note for note in report.notes)
    assert_same({key: result[key] for key in expected}, expected)


def test_rank10_comes_after_rank9(saved, full, command, tmp_path):
    convert(save_all(saved, tmp_path / "three", "last-shard{}.pt"), tmp_path / "many", ranks=12)
    as_a_shell_sorts = sorted(str(path) for path in (tmp_path / "many").iterdir())
    for source in (as_a_shell_sorts, tmp_path / "many", tmp_path / "many/last-*.pt"):
        assert_same(merged(source, tmp_path)["weights"], full)
    text = command(*as_a_shell_sorts)[1]
    assert "cannot prove it" in text and f"rank 10   {tmp_path}/many/last-shard10.pt" in text


def test_a_rank_entry_proves_the_order(saved, full, tmp_path):
    save_all([{**saved[rank], "rank": rank, "world_size": 3} for rank in (1, 2, 0)], tmp_path / "in")
    assert_same(merged(tmp_path / "in", tmp_path)["weights"], full)
    assert "'rank'" in convert(tmp_path / "in", tmp_path / "two", ranks=2).order
    second = torch.load(tmp_path / "two/rank1.pt")
    assert (second["rank"], second["world_size"]) == (1, 2)


def test_a_folder_for_each_rank(saved, full, tmp_path):
    (tmp_path / "in").mkdir()
    for rank, file in enumerate(saved):
        save_all([file], tmp_path / f"in/gpu{rank}", "state.pth")
    assert_same(merged(tmp_path / "in", tmp_path)["weights"], full)


def test_the_format_from_before_torch_1_6(saved, full, command, tmp_path):
    folder = save_all(saved, tmp_path / "in", _use_new_zipfile_serialization=False)
    assert_same(merged(folder, tmp_path), merged(save_all(saved, tmp_path / "new"), tmp_path))
    os.truncate(folder / "rank1.pt", (folder / "rank1.pt").stat().st_size - 5)
    assert "rank1.pt is truncated" in command(folder)[1]


def test_wrapper_names_are_taken_out_of_a_full_state_dict(full, tmp_path):
    wrappers = "_fsdp_wrapped_module._fpw_module."
    dirty = {
        wrappers + key.replace("blocks.0.", f"blocks.0.{wrappers}_checkpoint_wrapped_module."): value
        for key, value in full.items()
    }
    torch.save(dirty, tmp_path / "in.pt")
    assert_same(merged(tmp_path / "in.pt", tmp_path), full)
    Network().load_state_dict(torch.load(tmp_path / "out.pt"), strict=True)


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Config:
    width: int
    mode: Mode
    parent: object = None


class Settings(dict):
    pass


def test_the_users_other_entries_are_carried_over(saved, tmp_path):
    entries = {
        "args": argparse.Namespace(lr=0.1, path=pathlib.PosixPath("data")),
        "history": collections.defaultdict(list, loss=[2.5]),
        "seen": {"a", b"b"},
        "best": numpy.float32(0.5),
        "dtype": torch.bfloat16,
    }
    files = [
        {**file, **entries, "rng": torch.tensor([rank]), "order": numpy.arange(3)} for rank, file in enumerate(saved)
    ]
    report = convert(save_all(files, tmp_path / "in"), tmp_path / "out.pt")
    result = torch.load(tmp_path / "out.pt", weights_only=False)
    assert {key: result[key] for key in entries} == entries
    assert (result["step"], result["order"].tolist(), result["history"]["new"]) == (2, [0, 1, 2], [])
    assert report.notes == ("these entries differ between ranks, and rank 0's are kept: rng",)


def test_other_dicts_of_tensors_are_not_taken_for_shards(saved, tmp_path):
    criterion = torch.nn.CrossEntropyLoss(torch.ones(11)).state_dict()
    files = [{**file, "criterion": criterion, "log": {"train.loss": torch.tensor(r)}} for r, file in enumerate(saved)]
    result = merged(save_all(files, tmp_path / "in"), tmp_path)
    assert_same([result["criterion"], result["log"]], [criterion, files[0]["log"]])


def test_the_optimizer_of_an_unsharded_model_stays_as_it_is(tmp_path):
    state = {"state": {0: {"momentum_buffer": torch.ones(2, 2)}}, "param_groups": [{"params": [0]}]}
    torch.save(checkpoint := {"model": {"weight": torch.eye(2)}, "optimizer": state}, tmp_path / "in.pt")
    assert_same(merged(tmp_path / "in.pt", tmp_path), checkpoint)


def test_unknown_classes_become_plain_data_unless_trusted(saved, tmp_path):
    config = Config(7, Mode.FAST)
    config.parent = config
    save_all([Settings(file, config=config, more=Settings(a=1)) for file in saved], tmp_path / "in")
    report = convert(tmp_path / "in", tmp_path / "out.pt")
    result = torch.load(tmp_path / "out.pt", weights_only=True)
    assert (result["config"], result["more"]) == ({"width": 7, "mode": "fast", "parent": None}, {"a": 1})
    assert "test_reading.Config" in report.notes[0]
    trusted = merged(tmp_path / "in", tmp_path, trust_pickle=True)["config"]
    assert trusted.mode is Mode.FAST and trusted.parent is trusted


@pytest.mark.parametrize("as_archive", [True, False])
def test_loading_runs_no_pickled_code(saved, as_archive, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    files = [{**file, "extra": MakesAFolder()} for file in saved]
    merged(save_all(files, tmp_path / "in", _use_new_zipfile_serialization=as_archive), tmp_path)
    assert not (tmp_path / "made").exists()
    convert(
        save_all([{"weight": torch.ones(2, 2), "bias": torch.ones(2), "extra": MakesAFolder()}], tmp_path / "one"),
        trust_pickle=True,
    )
    assert (tmp_path / "made").exists()


def test_describing_writes_nothing(saved, command, tmp_path):
    status, text = command(save_all(saved, tmp_path / "in"))
    rows = dict(line.split(maxsplit=1) for line in text.splitlines())
    assert status == 0 and [path.name for path in tmp_path.iterdir()] == ["in"]
    assert rows["kind"] == "fairscale shards, flattened"
    assert (rows["ranks"], rows["units"], rows["dtypes"]) == ("3", "3", "float32")
    assert rows["parameters"] == str(sum(parameter.numel() for parameter in Network().parameters()))
    assert rows["size"] == f"{sum(path.stat().st_size for path in (tmp_path / 'in').iterdir()):,} bytes"


def test_the_tensors_that_are_held_do_not_grow_with_the_ranks(saved, tmp_path):
    def held(folder):
        counts = []

        def count_once(*_):
            if not counts:
                gc.collect()
                counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))

        convert(folder, tmp_path / "out.pt", force=True, progress=count_once)
        return counts[0]

    convert(save_all(saved, tmp_path / "few"), tmp_path / "many", ranks=19)
    # One keeps each rank's weights mapped, and one its optimizer.
    assert held(tmp_path / "many") - held(tmp_path / "few") <= 2 * (19 - 3)
