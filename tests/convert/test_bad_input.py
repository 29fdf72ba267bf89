"""Bad input is named in one error, and leaves everything as it was."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard

from fs_compat.convert import ConvertError, convert
from tests.convert.saving import Network, contents, edit, save_all, save_rank, sharded, trained
from tests.support.equality import assert_same
from tests.support.libraries import Library, on_fairscale, on_fs_compat
from tests.support.ranks import on_ranks


def deflate(path):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in records.items():
            archive.writestr(name, data)


def first_unit(saved):
    return saved["meta"]["param_metadata"][0]["params"]["flat_param_0"]


DAMAGE = {
    "split across 3 ranks, but there are shards of 2. The numbering skips": os.remove,
    "rank1.pt repeats": lambda path: shutil.copy(path.with_name("rank0.pt"), path),
    "rank1.pt cannot be rank 1": lambda path: shutil.copy(path.with_name("rank2.pt"), path),
    "repeated or belongs to another checkpoint": lambda path: shutil.copy(path, path.with_name("rank3.pt")),
    "rank1.pt is truncated": lambda path: os.truncate(path, 2000),
    "rank1.pt is empty": lambda path: os.truncate(path, 0),
    "rank1.pt is a Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\r\n"),
    "rank1.pt was not written by torch.save": lambda path: path.write_text("hello"),
    "rank1.pt was compressed": deflate,
    "'step' is 5, not 2": lambda path: edit(path, lambda saved: saved.update(step=5)),
    "optimizer is at step 3, not 2": lambda path: edit(path, lambda s: s["optimizer"]["state"][1]["step"].add_(1)),
    "rank1.pt has the metadata of another model": lambda path: edit(path, lambda s: s["meta"]["param_metadata"].pop()),
    "rank1.pt: the metadata is damaged": lambda path: edit(path, lambda saved: first_unit(saved)["names"].pop()),
    "rank1.pt: this is not the result of local_metadata_dict": lambda path: torch.save([1], path),
    "rank1.pt lacks the tensor 'flat_param_0'": lambda path: edit(path, lambda s: s["weights"].pop("flat_param_0")),
    "rank1.pt was saved at another number of ranks": lambda path: torch.save(trained(2)[0][1], path),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_shard_is_named(saved, refused, message, tmp_path):
    DAMAGE[message](save_all(saved, tmp_path / "in") / "rank1.pt")
    assert message in refused(tmp_path / "in")


def test_wrong_paths_and_options(saved, refused, tmp_path):
    folder = save_all(saved, tmp_path / "in")
    assert "no such file" in refused(tmp_path / "missing*.pt")
    assert "\x1b" not in refused(tmp_path / "\x1b[2Jmissing.pt")
    assert "rank0.pt is given twice" in refused(folder, folder / "rank0.pt")
    assert "split across 3 ranks" in refused(folder / "rank0.pt")
    assert "Found: 'weights'" in refused(folder, "--weights-key", "model")
    assert "no rank 3" in refused(folder, "--keep-rank", 3)
    assert "at least 1" in refused(folder, "-o", tmp_path / "out", "--ranks", 0)
    assert "cannot write '.onnx'" in refused(folder, "-o", tmp_path / "out.onnx")
    assert "cannot be written" in refused(folder, "-o", folder / "rank0.pt/out.pt")
    save_all(saved, folder, "best{}.pt")
    assert f"{folder}/best*.pt, {folder}/rank*.pt" in refused(folder)


def test_an_output_is_replaced_only_on_request_and_never_an_input(saved, refused, command, tmp_path):
    folder = save_all(saved, tmp_path / "in")
    for name in ("out.pt", "out"):
        assert command(folder, "-o", tmp_path / name)[0] == 0
        assert "--force" in refused(folder, "-o", tmp_path / name)
        status, text = command(folder, "-o", tmp_path / name, "--force")
        assert status == 0 and text.splitlines()[-1].startswith("Wrote 48 tensors, ")
    (tmp_path / "link.pt").symlink_to(folder / "rank0.pt")
    for target in (folder / "rank0.pt", folder, tmp_path, tmp_path / "link.pt"):
        assert "would replace the input" in refused(folder, "-o", target, "--force")
    (tmp_path / "out/notes.txt").touch()
    assert "notes.txt" in refused(folder, "-o", tmp_path / "out", "--force")


@pytest.mark.parametrize("options", [[], ["--ranks", 2], ["--format", "pt"]])
def test_force_removes_no_other_checkpoint(saved, refused, options, tmp_path):
    folder = save_all(saved, tmp_path / "in")
    save_all(saved, tmp_path / "models", "best{}.pt")
    assert "(best0.pt, best1.pt, best2.pt)" in refused(folder, "-o", tmp_path / "models", "--force", *options)


def test_force_replaces_only_files_of_the_same_names(saved, refused, command, tmp_path):
    folder, out = save_all(saved, tmp_path / "in"), tmp_path / "out"
    for ranks in (2, 2, 4):
        assert command(folder, "-o", out, "--ranks", ranks, "--force")[0] == 0
    assert "(rank2.pt, rank3.pt)" in refused(folder, "-o", out, "--ranks", 2, "--force")
    (tmp_path / "notes").write_text("kept")
    assert "is a file" in refused(folder, "-o", tmp_path / "notes", "--force")


def test_a_file_that_arrives_during_the_run_is_kept(saved, tmp_path):
    (out := tmp_path / "out").mkdir()
    with pytest.raises(ConvertError, match=r"late\.pt"):
        convert(save_all(saved, tmp_path / "in"), out, progress=lambda *_: (out / "late.pt").write_text("kept"))
    assert contents(out) == {out / "late.pt": b"kept"}


def test_the_next_run_removes_what_a_killed_one_left_and_nothing_else(saved, tmp_path):
    folder = save_all(saved, tmp_path / "in")
    save_all(saved, tmp_path / ".fs-migrate-mine")
    before = contents(tmp_path)
    code = (
        "import os, sys, fs_compat.convert as c; c.convert(*sys.argv[1:], progress=lambda *_: os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", code, folder, tmp_path / "killed.pt"]).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob(".fs-migrate-*/new"))) == 1

    def run_another_meanwhile(done, total):
        if done == total:
            convert(folder, tmp_path / "b.pt", force=True)

    convert(folder, tmp_path / "a.pt", progress=run_another_meanwhile)
    for name in ("a.pt", "b.pt"):
        (tmp_path / name).unlink()
    assert contents(tmp_path) == before


def test_a_folder_that_a_killed_run_had_moved_aside_is_kept_and_named(saved, tmp_path):
    (scratch := tmp_path / ".fs-migrate-killed").mkdir()
    save_all(saved, scratch / "new")
    before = contents(save_all(saved, scratch / "old"))
    assert str(scratch / "old") in convert(save_all(saved, tmp_path / "in"), tmp_path / "out").notes[0]
    assert contents(scratch / "old") == before


@pytest.mark.parametrize("name", ["old.pt", "new.safetensors", "new"])
def test_a_run_that_fails_midway_leaves_nothing(saved, name, tmp_path):
    def fail(done, total):
        if 2 * done > total:
            raise OSError(28, "No space left on device")

    folder = save_all(saved, tmp_path / "in")
    (tmp_path / "old.pt").write_text("kept")
    before = contents(tmp_path)
    with pytest.raises(ConvertError, match="No space left"):
        convert(folder, tmp_path / name, force=True, progress=fail)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("flatten", "on_library"), [(True, on_fs_compat), (False, on_fs_compat), (True, on_fairscale)])
def test_the_recipe_for_files_with_no_metadata(flatten, on_library, refused, tmp_path):
    files, expected = trained(3, flatten_parameters=flatten)
    folder = save_all([file["weights"] for file in files], tmp_path / "in")
    assert "--metadata" in refused(folder)
    assert "--metadata" in refused(folder / "rank0.pt")
    metadata = tmp_path / "metadata.pt"
    on_library(lambda lib: torch.save(sharded(lib, flatten_parameters=flatten).local_metadata_dict(), metadata), 1)
    convert(folder, tmp_path / "merged.pt", metadata=metadata)
    assert_same(torch.load(tmp_path / "merged.pt"), expected)
    lib = Library(on_library.__name__.removeprefix("on_"))
    convert(folder, tmp_path / "built.pt", model=lambda: sharded(lib, flatten_parameters=flatten))
    assert_same(torch.load(tmp_path / "built.pt"), expected)
    with pytest.raises(ConvertError, match="--model"):
        convert(folder, model=lambda: lib.FSDP(Network(), flatten_parameters=True))
    save_all([file["weights"] for file in reversed(files)], folder)
    assert "out of order" in refused(folder, "--metadata", metadata)


def test_the_shards_of_torch_are_recognised(refused, tmp_path):
    def job():
        second = fully_shard(Network()).state_dict()
        save_rank(second, tmp_path / "fsdp2")
        dcp.save(second, checkpoint_id=tmp_path / "dcp")
        first = FullyShardedDataParallel(Network(), device_id=torch.device("cpu"))
        with FullyShardedDataParallel.state_dict_type(first, StateDictType.LOCAL_STATE_DICT):
            save_rank({"model": first.state_dict()}, tmp_path / "fsdp1")

    on_ranks(job, 2)
    assert "torch's own FSDP" in refused(tmp_path / "fsdp1")
    assert "torch's own FSDP" in refused(tmp_path / "fsdp2")
    assert "dcp_to_torch" in refused(tmp_path / "dcp")


def test_whole_tensors_that_differ_are_not_shards(full, refused, tmp_path):
    save_all([full, {key: value + 1 for key, value in full.items()}], tmp_path / "in", "consolidated.0{}.pth")
    assert "model-parallel" in refused(tmp_path / "in")


@pytest.mark.parametrize("name", ["convert", "plan"])
def test_without_torch_the_command_says_what_to_install(name):
    code = "import sys; sys.modules['torch'] = None; from codemods.cli import main; sys.exit(main())"
    helped, failed = (
        subprocess.run([sys.executable, "-c", code, name, argument, "--ranks=2"], capture_output=True, text=True)
        for argument in ("--help", "some:thing")
    )
    assert helped.returncode == 0 and f"fs-migrate {name}" in helped.stdout
    assert failed.returncode == 2 and "pip install torch" in failed.stderr
