"""The project is never written to, and its data is never duplicated."""

import os
import socket

import pytest

from codemods.verify.copying import copy_project
from codemods.verify.request import Request
from codemods.verify.verification import verify
from tests.verify.projects import assert_passes, contents, migrate_by_hand, single, write

LARGE = b"x" * (2 << 20)
DATA = {"data/large.bin": LARGE, "out/last.pt": LARGE, "out/model.safetensors": LARGE, "out/log.txt": LARGE}
DATA |= {f"images/{number}.txt": "pixels" for number in range(1100)}

WRITES = """
import pathlib, shutil, safetensors.torch
assert os.path.getsize("out/last.pt") == os.path.getsize("data/large.bin") == 2 << 20
assert open("../neighbour/words.txt").read() == "words" and open("images/7.txt").read() == "pixels"
torch.save(1, "out/last.pt")
assert torch.load("out/last.pt") == 1
safetensors.torch.save_file({"a": torch.ones(1)}, "out/model.safetensors")
with open("out/log.txt", "a") as log:
    log.write("more")
assert os.path.getsize("out/log.txt") == (2 << 20) + 4
pathlib.Path("images/cache.txt").write_text("new")
pathlib.Path("images/1.txt").write_text("changed")
os.remove("images/2.txt")
os.rename("images/3.txt", "images/4.txt")
shutil.rmtree("images")
open("shortcut/large.bin", "w").close()
open("elsewhere/words.txt", "w").close()
open("../neighbour/new.txt", "w").close()
open(sys.argv[1].partition("=")[2], "w").close()
"""


def test_writes_stay_in_the_copy(environment, project, tmp_path):
    migrate_by_hand(project, *single(WRITES))
    write(project, DATA)
    write(tmp_path, {"neighbour/words.txt": "words"})
    (project / "shortcut").symlink_to("data")
    (project / "elsewhere").symlink_to(tmp_path / "neighbour")
    before = contents(tmp_path)
    request = Request(project, ["train.py", f"--log={project}/out/absolute.txt"], against="HEAD", steps=1)
    assert_passes(verify(request, environment))
    assert contents(tmp_path) == before


def test_a_path_into_the_project_that_the_script_spells_out_is_refused(prove, project):
    result = prove(*single(f"torch.save(1, {str(project / 'model.pt')!r})"))
    assert "never writes into the project itself" in result.excerpts[0].lines[-1]
    assert not (project / "model.pt").exists()


def test_data_is_linked_and_code_is_copied(project, tmp_path):
    many = {f"shards/{folder}/{number}.bin": b"x" * 500_000 for folder in range(10) for number in range(10)}
    write(project, {**DATA, **many, "train.py": "old", "gone.py": "", "env/pyvenv.cfg": "", "env/lib/a.py": ""})
    copy = copy_project(project, tmp_path / "tree", {"train.py": b"new", "gone.py": None})
    files = [os.path.join(parent, name) for parent, _, names in os.walk(copy) for name in names]
    assert sum(os.lstat(file).st_size for file in files) < 17 << 20
    assert [(copy / name).is_symlink() for name in ["images", "env", "data/large.bin"]] == [True] * 3
    assert ((copy / "train.py").read_text(), (copy / "gone.py").exists()) == ("new", False)
    assert (copy / "shards/9/9.bin").stat().st_size == 500_000


def test_a_project_that_is_installed_in_place_still_runs_from_its_copy(prove, project):
    old, new = (
        {"train.py": f"import sys; sys.path.append({str(project / 'src')!r})\n" + files["train.py"]}
        | {"src/library.py": files["library.py"]}
        for files in single(after="torch.save(checkpoint.__module__, 'who.pt')")
    )
    assert "in place of 'fairscale.nn." in prove(old, new).summary


@pytest.mark.parametrize("action", ["save", "write", "remove", "connect", "run"])
def test_the_code_after_a_loop_that_was_ended_early_cannot_reach_outside(environment, tmp_path, action):
    real = tmp_path / "real.pt"
    real.write_text("a month of training")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        after = {
            "save": f"torch.save(model.state_dict(), {str(real)!r})",
            "write": f"open({str(real)!r}, 'w')",
            "remove": f"os.remove({str(real)!r})",
            "connect": f"import socket; socket.create_connection({listener.getsockname()!r})",
            "run": f"os.system('rm {real}')",
        }[action]
        migrate_by_hand(tmp_path / "project", *single(after=after))
        result = verify(Request(tmp_path / "project", ["train.py"], against="HEAD", steps=1), environment)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert_passes(result)
    assert real.read_text() == "a month of training"
    assert "4 saved values" in result.summary if action == "save" else "was about to" in result.not_compared[0]
