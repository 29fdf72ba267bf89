"""No real file changes, whoever writes and whichever isolation the system offers."""

import ctypes
import errno
import functools
import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from codemods.verify import copying, notes
from codemods.verify.copying import copy_project
from codemods.verify.request import Request, VerifyError
from codemods.verify.verification import verify
from tests.verify.projects import assert_passes, migrate_by_hand, single, write

TORCHSCRIPT = ["torchscript"] if hasattr(torch.jit, "script") else []  # torch 2.16 has none.
LARGE = b"x" * (2 << 20)
DATA = {"data/large.bin": LARGE, "out/last.pt": LARGE, "out/model.safetensors": LARGE, "out/log.txt": LARGE}
IMAGES = {f"images/{number}.txt": "pixels" for number in range(1100)}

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


def state(folder):
    """Bytes, names, modes and times."""
    found = {}
    for path in Path(folder).rglob("*"):
        status = path.lstat()
        found[path] = (path.is_file() and path.read_bytes(), status.st_mode, status.st_mtime_ns, status.st_nlink)
    return found


def only(*kinds):
    return pytest.mark.parametrize("isolation", kinds, indirect=True)


@functools.cache
def offered():
    """Asked in other ways than the product's, so that a fault there skips no test."""
    kinds = []
    if sys.platform == "linux":
        libc, mount_setattr, landlock_create_ruleset = ctypes.CDLL(None, use_errno=True), 442, 444
        libc.syscall(mount_setattr, -1, None, 0, None, 0)
        if ctypes.get_errno() != errno.ENOSYS and os.system("unshare --map-root-user --mount true") == 0:
            kinds.append("namespace")
        if libc.syscall(landlock_create_ruleset, None, 0, 1) >= 3:
            kinds.append("landlock")
    return [*kinds, "none"]


@pytest.fixture(params=["namespace", "landlock", "none"])
def isolation(request, environment, monkeypatch):
    if request.param not in offered():
        pytest.skip(f"this system has no {request.param}")
    monkeypatch.setattr(environment, "isolation", request.param)
    return request.param


@pytest.fixture
def attempt(environment, isolation, project, tmp_path):
    """Verify a script among real files, and check that it has changed none but those in `writable`."""

    def run(before="", after="", arguments=(), writable=()):
        migrate_by_hand(project, *single(before, after))
        write(project, DATA)
        write(tmp_path, {"neighbour/words.txt": "words", "runs/last.pt": "a month of training"})
        for name in ("scratch/last.pt", "scratch/old/1.pt", "far/last.pt"):
            write(tmp_path / "disk", {name: "a month of training"})
        (project / "shortcut").symlink_to("data")
        (project / "elsewhere").symlink_to(tmp_path / "neighbour")
        (project / "checkpoints").symlink_to(tmp_path / "disk/scratch")

        def protected():
            return {path: v for path, v in state(tmp_path).items() if not any(map(path.is_relative_to, writable))}

        untouched = protected()
        request = Request(project, ["train.py", *arguments], against="HEAD", steps=1, writable=writable)
        result = verify(request, environment)
        assert protected() == untouched
        return result

    return run


def test_the_best_isolation_is_chosen(environment):
    assert environment.isolation == offered()[0]


def test_writes_stay_in_the_copy(attempt, project):
    write(project, IMAGES)
    assert_passes(attempt(WRITES, arguments=[f"--log={project}/out/absolute.txt", "../neighbour"]))


@pytest.mark.skipif(not TORCHSCRIPT, reason="this torch has no TorchScript")
def test_torchscript_replaces_only_the_copy_of_a_large_file(attempt):
    after = """
        torch.jit.script(nn.Linear(1, 1)).save("out/last.pt")
        torch.jit.save(torch.jit.script(nn.Linear(1, 1)), "data/large.bin")
        assert torch.jit.load("out/last.pt").in_features == 1
    """
    result = attempt(after=after)
    assert_passes(result)
    assert result.not_compared == []


# Each is run during training, with `far` the absolute path of a folder outside the project.
WAYS_OUT = {
    "resolved neighbour": "torch.save(1, Path('../runs').resolve() / 'last.pt'); assert torch.load('../runs/last.pt')",
    "resolved link": "torch.save(1, Path('checkpoints').resolve() / 'last.pt'); torch.load('checkpoints/last.pt')",
    "rmtree": "shutil.rmtree(Path('checkpoints').resolve()); assert not os.path.exists('checkpoints')",
    "torchscript": "torch.jit.save(torch.jit.script(nn.Tanh()), f'{far}/last.pt'); torch.jit.load(f'{far}/last.pt')",
    "project": "torch.save(1, f'{far}/../../project/out/last.pt'); assert torch.load('out/last.pt') == 1",
    "rotation": (
        "(new := Path(far, 'a/b')).mkdir(parents=True); torch.save(torch.ones(2), new / 'tmp'); "
        "shutil.copy2(f'{far}/last.pt', new / 'old.pt'); os.replace(new / 'tmp', f'{far}/last.pt'); "
        "assert torch.load(f'{far}/last.pt', mmap=True).sum() == 2 and os.listdir(new) == ['old.pt']; "
        "os.remove(f'{far}/last.pt'); assert os.listdir(far) == ['a']"
    ),
    "safetensors": (
        "from safetensors.torch import load_file, save_file; save_file({'a': torch.ones(1)}, f'{far}/last.pt'); "
        "assert list(load_file(f'{far}/last.pt')) == ['a']"
    ),
    "temporary": "import tempfile; open(f'{far}/log', 'w').close(); tempfile.NamedTemporaryFile(dir=far).close()",
    "append": "open(f'{far}/last.pt', 'a').write('!'); assert Path(far, 'last.pt').read_text().endswith('training!')",
    "mode": "os.chmod(f'{far}/last.pt', 0o400); os.utime(f'{far}/last.pt', (0, 0)); os.truncate('../runs/last.pt', 1)",
    "hard link": "os.link(f'{far}/last.pt', 'mine.pt'); open('mine.pt', 'w').close()",
    "home": "os.environ['HOME'] = far; (cache := Path.home() / '.cache').mkdir(); (cache / 'x').write_text('x')",
}
if not TORCHSCRIPT:
    del WAYS_OUT["torchscript"]


def way_out(tmp_path, name, far="far"):
    return f"import shutil\nfrom pathlib import Path\nfar = {str(tmp_path / 'disk' / far)!r}\n{WAYS_OUT[name]}\n"


@only("namespace", "landlock")
def test_writes_to_real_paths_go_to_private_copies(attempt, tmp_path, monkeypatch):
    """They share a run, in which each has a folder of its own."""
    runs, on_writes = [], notes.on_writes
    monkeypatch.setattr(notes, "on_writes", lambda run: runs.append(run) or on_writes(run))
    write(tmp_path / "disk", {f"{name}/last.pt": "a month of training" for name in WAYS_OUT})
    result = attempt("".join(way_out(tmp_path, name, far=name) for name in WAYS_OUT))
    assert_passes(result)
    assert f"private copies of {tmp_path}" in result.notes[0]
    places = {"resolved neighbour": "runs", "resolved link": "disk/scratch", "project": "project/out"}
    for name in WAYS_OUT.keys() - {"rmtree"}:
        folder = tmp_path / places.get(name, f"disk/{name}")
        assert any(Path(path).is_relative_to(folder) for path in runs[0].values("turned", "path")), name


@only("none")
@pytest.mark.parametrize("name", WAYS_OUT)
def test_with_no_isolation_it_stays_in_the_copy_or_is_refused_by_name(attempt, tmp_path, name):
    result = attempt(way_out(tmp_path, name), arguments=["../runs"])
    if "far" in WAYS_OUT[name]:
        assert result.verdict.value == "could not tell"
        assert f"may not write to {tmp_path}" in result.notes[0] and "--writable" in result.notes[0]
    else:
        assert_passes(result)
    assert "no isolation" in result.notes[-1]


def test_programs_and_compiled_code_change_nothing(attempt, isolation, tmp_path):
    files = ["out/last.pt", "checkpoints/last.pt", "../runs/last.pt"]
    if isolation != "none":
        files += [f"{tmp_path}/disk/far/last.pt", f"{tmp_path}/project/train.py"]
    before = f"""
        import ctypes
        for file in {files}:
            ctypes.CDLL(None).truncate(file.encode(), ctypes.c_long(1))
            if {isolation != "landlock"}:  # It has no say over modes and times.
                os.system(f"chmod 600 {{file}}; touch {{file}}")
            os.system(f"echo x >> {{file}}; ln -L {{file}} hard; echo x > hard; rm hard; mkdir {{file}}.d")
            os.system(f"mv {{file}} {{file}}.old; rm -f {{file}}")
        os.system("rm -rf checkpoints/ data/* .git/")
    """
    assert_passes(attempt(before, arguments=["../runs"]))


@only("namespace", "landlock")
def test_a_write_that_the_kernel_stops_is_explained(attempt):
    result = attempt("import subprocess; subprocess.run(['cp', 'train.py', 'checkpoints/new.py'], check=True)")
    assert result.verdict.value == "could not tell"
    assert "checkpoints/new.py" in result.notes[0] and "--writable" in result.notes[0]


def test_a_writable_folder_is_the_real_one(attempt, project, tmp_path):
    caches = [tmp_path / "cache", project / "data/cache"]
    write(tmp_path, {"cache/kept": "", "project/data/cache/kept": ""})
    before = f"""
        for cache in ({str(caches[0])!r}, "data/cache"):
            torch.save(1, cache + "/saved")
            assert os.system(f"touch {{cache}}/touched") == 0
    """
    result = attempt(before, writable=caches)
    assert_passes(result)
    assert [sorted(os.listdir(cache)) for cache in caches] == [["kept", "saved", "touched"]] * 2
    assert f"wrote outside its copy, where a later run could see it: {caches[0]}/saved" in result.notes[0]


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="there is no /dev/shm")
def test_data_loaders_work_and_files_in_shared_memory_stay(attempt, isolation):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write(Path(folder), {"last.pt": "a month of training"})
        untouched = state(folder)
        before = f"""
            import contextlib
            assert sum(torch.utils.data.DataLoader(range(4), num_workers=1)) == 6
            assert open("{folder}/last.pt").read() == "a month of training"
            with contextlib.suppress(PermissionError):
                torch.save(1, "{folder}/last.pt")
            if {isolation == "namespace"}:
                os.system("rm -rf {folder}")
        """
        assert_passes(attempt(before))
        assert state(folder) == untouched


@only("none")
def test_with_no_isolation_too_much_data_is_an_error(attempt, monkeypatch):
    monkeypatch.setattr(copying, "_MOST_BYTES_WITHOUT_LINKS", 3 << 20)
    with pytest.raises(VerifyError, match=r"takes it over .* --writable"):
        attempt()


def test_a_copy_without_links_has_none_that_lead_out(project, tmp_path):
    write(tmp_path, {"project/env/pyvenv.cfg": "", "disk/a.pt": "a", "private/key": ""})
    links = {"project/out": "../disk", "disk/again": ".", "disk/back": "../project", "project/dangling": "../absent"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    copy = copying.copy_without_links(project, tmp_path / "run/tree", {}, [], ["train.py"])
    assert (os.listdir(copy.parent), os.listdir(copy)) == (["project"], ["out"])
    assert (copy / "out/again/back/out/a.pt").resolve() == copy / "out/a.pt"


def test_data_is_linked_and_code_is_copied(project, tmp_path):
    many = {f"shards/{folder}/{number}.bin": b"x" * 500_000 for folder in range(10) for number in range(10)}
    write(
        project, {**DATA, **IMAGES, **many, "train.py": "old", "gone.py": "", "env/pyvenv.cfg": "", "env/lib/a.py": ""}
    )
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


@only("namespace", "none")
@pytest.mark.parametrize("action", ["save", *TORCHSCRIPT, "write", "remove", "connect", "run"])
def test_the_code_after_a_loop_that_was_ended_early_cannot_reach_outside(attempt, isolation, tmp_path, action):
    real = str(tmp_path / "runs/last.pt")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        after = {
            "save": f"torch.save(model.state_dict(), {real!r})",
            "torchscript": f"torch.jit.save(torch.jit.script(nn.Tanh()), {real!r})",
            "write": f"open({real!r}, 'w')",
            "remove": f"os.remove({real!r})",
            "connect": f"import socket; socket.create_connection({listener.getsockname()!r})",
            "run": f"os.system('rm {real}')",
        }[action]
        result = attempt(after=after)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert_passes(result)
    if action == "save":
        assert "4 saved values" in result.summary
    elif action in ("connect", "run") or isolation == "none":
        assert "was about to" in result.not_compared[0]
    else:
        assert f"private copies of {real}" in result.notes[0]
