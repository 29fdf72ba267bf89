"""Files that do not make one whole checkpoint are never passed off as one, and those that do still convert."""

import fractions
import zipfile

import numpy
import pytest
import torch
from torch import nn

from fs_compat.convert import convert
from tests.convert.saving import contents, local, save_all, save_rank, sharded
from tests.support.equality import assert_same
from tests.support.libraries import on_fairscale, on_fs_compat


@pytest.fixture
def bare(saved):
    """Shards with nothing in them that tells their step."""
    return [{"weights": file["weights"], "meta": file["meta"]} for file in saved]


@pytest.fixture
def converted(command, tmp_path):
    """Convert what lies in `in/`, which must stay as it is."""

    def run(*arguments):
        before = contents(tmp_path / "in")
        status, text = command(*arguments, "-o", tmp_path / "out.pt", "--force")
        assert contents(tmp_path / "in") == before
        assert (tmp_path / "out.pt").exists() == (status != 2) and "could not be converted" not in text, text
        return status, text

    return run


def save_as(values, folder, names):
    paths = [folder / name for name in names.split()]
    for value, path in zip(values, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(value, path)
    return paths


@pytest.mark.parametrize(
    ("names", "status", "message"),
    [
        ("step2_rank0.pt step2_rank1.pt step3_rank2.pt", 2, "step3_rank2.pt is from another step"),
        ("epoch=0/0.pt epoch=1/1.pt epoch=1/2.pt", 2, "another step"),
        ("a_iter5.pt b_iter5.pt c_iter6.pt", 2, "another step"),
        ("checkpoint_1_50-shard0.pt checkpoint_1_50-shard1.pt checkpoint_1_60-shard2.pt", 1, "may be from another"),
        ("m-model_part-0-shard0.pt m-model_part-0-shard1.pt m-model_part-1-shard2.pt", 2, "model-parallel part"),
        ("mp_rank_00/model.pt mp_rank_01/model.pt mp_rank_02/model.pt", 2, "model-parallel part"),
        ("part0_rank0.pt part1_rank0.pt part2_rank0.pt", 2, "model-parallel part"),
    ],
)
def test_names_that_do_not_belong_together(bare, converted, tmp_path, names, status, message):
    found, text = converted(*save_as(bare, tmp_path / "in", names))
    assert found == status and message in text


@pytest.mark.parametrize(
    "names",
    [
        "step2_0.pt step2_1.pt step2_2.pt",
        "last_step_0.pt last_step_1.pt last_step_2.pt",
        "part0.pt part1.pt part2.pt",
        "consolidated.0.pt consolidated.1.pt consolidated.2.pt",
        "gpu0/step7_0.pt gpu1/step7_1.pt gpu2/step7_2.pt",
        "node17/rank0.pt node17/rank1.pt node18/rank0.pt",
        "rank0_loss0.53.pt rank1_loss0.41.pt rank2_loss1.20.pt",
        "tp2_rank0.pt tp2_rank1.pt tp2_rank2.pt",
    ],
)
def test_names_that_rightly_differ(bare, full, converted, tmp_path, names):
    status, text = converted(*save_as(bare, tmp_path / "in", names))
    assert status == 0 and "note:" not in text
    assert_same(torch.load(tmp_path / "out.pt")["weights"], full)


def test_a_count_in_the_files_excuses_a_time_in_their_names(saved, converted, tmp_path):
    assert converted(*save_as(saved, tmp_path / "in", "r0_at_1201.pt r1_at_1201.pt r2_at_1202.pt"))[0] == 0


def test_optimizer_files_of_another_step(saved, bare, converted, tmp_path):
    weights = save_as(bare, tmp_path / "in", "model_step2_0.pt model_step2_1.pt model_step2_2.pt")
    states = save_as([file["optimizer"] for file in saved], tmp_path / "in", "o_step3_0.pt o_step3_1.pt o_step3_2.pt")
    assert "o_step3_0.pt is from another step" in converted(*weights, "--optimizer-files", *states)[1]


@pytest.mark.parametrize(
    ("key", "entries"),
    [
        ("step", lambda count: {"step": torch.tensor(count)}),
        ("epoch", lambda count: {"epoch": torch.tensor([float(count)])}),
        ("iteration", lambda count: {"iteration": numpy.int64(count)}),
        ("total_steps", lambda count: {"total_steps": count}),
        ("scheduler.last_epoch", lambda count: {"scheduler": {"gamma": 0.1, "last_epoch": count}}),
        ("history.0.num_updates", lambda count: {"history": [{"num_updates": count}]}),
        ("mp_rank", lambda count: {"mp_rank": count}),
    ],
)
def test_counts_that_must_agree(bare, converted, tmp_path, key, entries):
    folder = save_all([file | entries(3 if rank == 1 else 2) for rank, file in enumerate(bare)], tmp_path / "in")
    status, text = converted(folder)
    assert status == 2 and "rank1.pt is from another" in text and f"its {key!r} is 3, not 2" in text
    assert converted(save_all([file | entries(2) for file in bare], folder))[0] == 0


def test_entries_that_rightly_differ(bare, converted, tmp_path):
    def own(rank):
        return {
            "tokens_seen": 100 + rank,
            "skipped_steps": rank,
            "epoch": 1.25 + rank / 100,
            "loader": {"epoch": rank, "step": 7 * rank},
            "best": {"step": rank},
            "losses": [torch.rand(3), torch.rand(3)],
            "rng": torch.Generator().manual_seed(rank).get_state(),
        }

    files = [file | own(rank) for rank, file in enumerate(bare)]
    status, text = converted(save_all(files, tmp_path / "in"))
    assert status == 0 and "these entries differ between ranks" in text
    assert_same(torch.load(tmp_path / "out.pt")["losses"], files[0]["losses"])


def test_a_flipped_bit_fails_the_checksum(bare, converted, tmp_path):
    file = save_all(bare, tmp_path / "in") / "rank1.pt"
    data = bytearray(file.read_bytes())
    data[data.index(bare[1]["weights"]["flat_param_0"].numpy().tobytes()) + 40] ^= 1
    file.write_bytes(data)
    status, text = converted(tmp_path / "in")
    assert status == 2 and "rank1.pt is damaged: it fails its own checksum" in text


def test_files_that_were_saved_without_checksums(bare, converted, tmp_path, request):
    torch.serialization.set_crc32_options(False)
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    with zipfile.ZipFile(save_all(bare, tmp_path / "in") / "rank0.pt") as archive:
        assert archive.testzip()
    assert converted(tmp_path / "in")[0] == 0


@pytest.mark.parametrize("model", ["shards", "full", "full, from rank 0 alone"])
@pytest.mark.parametrize(
    ("key", "arrange"),
    [
        ("ema", list),
        ("ema", lambda shards: dict(enumerate(shards))),
        ("ema.shadow_params", lambda shards: {"decay": 0.9, "shadow_params": shards}),
    ],
)
def test_a_moving_average_of_bare_shards_is_a_problem(bare, full, converted, tmp_path, model, key, arrange):
    files = [file | {"ema": arrange([shard / 2 for shard in file["weights"].values()])} for file in bare]
    if model != "shards":
        files = [{"weights": full, "ema": file["ema"]} for file in files][: 3 if model == "full" else 1]
    status, text = converted(save_all(files, tmp_path / "in"))
    assert status == 1 and f"problem: {key!r} is left out: it holds one rank's shards" in text
    assert torch.load(tmp_path / "out.pt").get("ema") in (None, {"decay": 0.9})


@pytest.mark.parametrize("name", ["consolidated.0{}.pth", "mp_rank_0{}/model.pt", "m-model_part-{}.pt", "rank{}.pt"])
def test_one_part_is_not_called_the_whole_model(full, converted, tmp_path, name):
    parts = [full, {key: value + 1 for key, value in full.items()}]
    first, second = save_as(parts, tmp_path / "in", f"{name.format(0)} {name.format(1)}")
    status, text = converted(first)
    assert status == 1 and "full state dict" not in text
    assert f"problem: this is one model-parallel part, not the whole model. The others are in {second}" in text


@pytest.mark.parametrize(
    ("names", "change"), [("rank0.pt rank1.pt", 0), ("epoch0.pt epoch1.pt", 1), ("tp1.pt tp2.pt", 1)]
)
def test_a_whole_model_beside_others(full, converted, tmp_path, names, change):
    first, _ = save_as([full, {key: value + change for key, value in full.items()}], tmp_path / "in", names)
    status, text = converted(first)
    assert status == 0 and "full state dict" in text


def test_the_shards_of_one_part_convert_with_a_note(bare, converted, tmp_path):
    for part in range(2):
        save_all(bare, tmp_path / "in", f"model_part-{part}-shard{{}}.pt")
    status, text = converted(tmp_path / "in/model_part-1-*")
    assert status == 0 and "note: this is one model-parallel part" in text


@pytest.mark.parametrize("options", [[], ["--model-only"]])
@pytest.mark.parametrize("key", ["adjacency", "norm._extra_state"])
def test_a_part_of_the_model_that_changes_type_is_a_problem(bare, converted, tmp_path, key, options):
    scale = fractions.Fraction(1, 3)
    value = torch.eye(3).to_sparse() if key == "adjacency" else {"scales": [scale]}
    for file in bare:
        file["weights"][key] = value
        file["meta"]["buffer_names"].append("adjacency")
    folder = save_all([{"scale": scale} | file for file in bare], tmp_path / "in")
    status, text = converted(folder, *options)
    assert status == 1 and f"problem: the model's {key} changed type" in text
    assert converted(folder, "--model-only", "--trust-pickle")[0] == 0
    kept = torch.load(tmp_path / "out.pt", weights_only=False)[key]
    assert torch.equal(kept.to_dense(), torch.eye(3)) if key == "adjacency" else kept == value


def test_plain_extra_state_beside_an_object_is_no_problem(bare, converted, tmp_path):
    for file in bare:
        file["weights"]["norm._extra_state"] = {"calls": 3}
    folder = save_all([file | {"scale": fractions.Fraction(1, 3)} for file in bare], tmp_path / "in")
    assert converted(folder, "--model-only")[0] == 0


def translator(wrap):
    torch.manual_seed(0)
    table, layer, out = nn.Embedding(7, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 7)
    out.weight = table.weight
    encoder = nn.ModuleDict({"table": table, "layers": wrap(nn.Sequential(layer, layer))})
    return nn.ModuleDict({"encoder": encoder, "decoder": nn.ModuleDict({"table": table, "out": out})})


def save_translator(on_library, folder):
    def job(lib):
        save_rank(local(model := sharded(lib, translator)), folder)
        return dict(model.state_dict())

    return on_library(job, 2)[0]


def test_a_module_in_two_places_keeps_both_names(tmp_path):
    save_translator(on_fs_compat, tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "three", ranks=3)
    for folder in ("in", "three"):
        assert convert(tmp_path / folder, tmp_path / "out.pt", force=True).notes == ()
        merged = torch.load(tmp_path / "out.pt")["weights"]
        assert_same(dict(sorted(merged.items())), dict(sorted(translator(lambda module: module).state_dict().items())))


def test_fairscale_omits_the_second_name_and_new_metadata_supplies_it(tmp_path):
    expected = save_translator(on_fairscale, tmp_path / "in")
    assert "there are no weights for decoder.table" in convert(tmp_path / "in").notes[0]
    on_fs_compat(lambda lib: torch.save(sharded(lib, translator).local_metadata_dict(), tmp_path / "metadata.pt"), 1)
    assert convert(tmp_path / "in", tmp_path / "out.pt", metadata=tmp_path / "metadata.pt").notes == ()
    assert_same(dict(sorted(torch.load(tmp_path / "out.pt")["weights"].items())), dict(sorted(expected.items())))
