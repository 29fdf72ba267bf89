"""The command as a user meets it."""

import contextlib
import ctypes
import errno
import json
import os
import signal
import struct
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest

from codemods.cli import main
from codemods.cli import verify as command
from codemods.verify.environment import Environment
from tests.verify.projects import contents, edited, migrate_by_hand, single, write

ROOT = Path(__file__).parents[2]


def test_it_rewrites_a_copy_and_prints_a_table(run, project):
    write(project, single()[0])
    before = contents(project)
    status, output, _ = run(project, "--steps", "2", "--", "python", project / "train.py")
    lines = output.splitlines()
    assert status == 0
    assert lines[0] == "train.py and its rewrite for --target fsdp2"
    assert lines[1] == (
        "Identical. This rests on 2 steps on 1 rank. Later events, such as a periodic evaluation, were not seen."
    )
    assert [line.split()[0] for line in lines[3:7]] == ["step", "1", "2", "Limits"]
    assert "A CPU run cannot show" in output
    assert lines[-1] == "Identical. Losses, gradients and weights are the same bit for bit, over 2 steps on 1 rank."
    assert contents(project) == before


def test_json_and_a_report_of_a_difference(run, project, tmp_path):
    old, new = single()
    migrate_by_hand(project, old, new | {"train.py": edited(new["train.py"], "lr=0.1", "lr=0.2")})
    options = ["--against", "HEAD", "--output-format", "json", "--report", tmp_path / "report.html"]
    status, output, _ = run(project, *options, "--", "train.py")
    result = json.loads(output, parse_constant=pytest.fail)
    assert (status, result["verdict"], len(result["steps"])) == (1, "different", 5)
    assert result["differences"][0] == {
        "step": 1,
        "quantity": "weights",
        "name": "0.weight",
        "rank": 0,
        "error": pytest.approx(1, abs=1e-3),
        "limit": 0.01,
        "detail": "its update is 2 times the original's size",
    }
    assert "<h1>Different</h1>" in (tmp_path / "report.html").read_text()


def test_a_scripts_output_stays_text(run, project):
    migrate_by_hand(project, *single("sys.exit('\\x1b[2J\\n::error::x')"))
    status, output, _ = run(project, "--against", "HEAD", "--", "train.py")
    assert (status, output.splitlines()[-1]) == (2, "Could not tell. The original failed on rank 0.")
    assert "\x1b" not in output and "::error" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing -- train.py", "missing does not exist"),
        (".", "name the training script after --"),
        (". train.py", "the script and its arguments go after --"),
        (". -- other.py", "there is no script other.py"),
        (". -- torchrun --nproc-per-node 2 train.py", "leave out torchrun"),
        (". -- train.py", "name the revision before that with --against"),
        (". --against nowhere -- train.py", "there is no revision nowhere"),
        (". --against HEAD --target compat -- train.py", "--against rewrites nothing"),
        (". --alias --unsafe -- train.py", "--alias rewrites nothing"),
        (". --alias --against HEAD -- train.py", "give one"),
        (". --original-python nowhere -- train.py", "--original-python takes the path"),
        (". --calls 0 -- train.py", "not a whole number above 0"),
        (". --python nowhere -- train.py", "nowhere is not a program"),
        (". --report nowhere/report.html -- train.py", "cannot write the report"),
        (". --report train.py -- train.py", "would replace train.py"),
        (". --writable nowhere -- train.py", "takes a folder that exists"),
        (". --writable .. -- train.py", "would open the whole project"),
        (". --steps 0 -- train.py", "not a whole number above 0"),
        (". --timeout nan -- train.py", "not a number of seconds"),
    ],
)
def test_bad_input(project, monkeypatch, capsys, arguments, message):
    migrate_by_hand(project, *single())
    monkeypatch.chdir(project)
    with pytest.raises(SystemExit, match=r"^2$"):
        sys.exit(main(["verify", *arguments.split()]))
    assert message in capsys.readouterr().err


def test_the_help_says_that_it_runs_the_users_code():
    assert "RUNS YOUR CODE" in command.build_parser().format_help()


def test_a_training_environment_needs_only_torch_and_fairscale(project, tmp_path, monkeypatch, capsys):
    venv.create(tmp_path / "env", symlinks=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    old, _ = single("import importlib.util\nassert not any(map(importlib.util.find_spec, ['libcst', 'codemods']))")
    write(project, old)

    def attempt():
        options = ["--python", str(tmp_path / "env"), "--target", "compat", "--steps", "1"]
        return (main(["verify", str(project), *options, "--", "train.py"]), *capsys.readouterr())

    status, _, error = attempt()
    assert status == 2
    assert f"{tmp_path}/env/bin/python -m pip install torch" in error

    installed = Path(sysconfig.get_path("purelib"))
    for entry in installed.iterdir():
        if not entry.name.startswith(("__editable__", "codemods", "fairscale", "fs_compat", "libcst")):
            (packages / entry.name).symlink_to(entry)
    with Environment(str(tmp_path / "env")) as bare:  # One start of torch for both attempts.
        monkeypatch.setattr(command, "Environment", lambda *_: contextlib.nullcontext(bare))
        status, _, error = attempt()
        assert status == 2
        assert "-m pip install --no-build-isolation fairscale==0.4.13" in error

        (packages / "fairscale").symlink_to(installed / "fairscale")
        status, output, _ = attempt()
    assert status == 0
    assert "The rewrite needs fs_compat, which the training environment lacks" in output


def forbid_isolation():
    """As a container does: a seccomp filter fails mount_setattr (442) and Landlock (444 to 446)."""
    load_number, jump_if_above, answer, allow, fail = 0x20, 0x25, 0x06, 0x7FFF0000, 0x50000 | errno.ENOSYS
    steps = [(load_number, 0, 0, 0), (jump_if_above, 2, 0, 446), (jump_if_above, 0, 1, 441)]
    steps += [(answer, 0, 0, fail), (answer, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, no_new_privileges, seccomp = ctypes.CDLL(None), 38, 22
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.prctl(seccomp, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets detached processes be found")
@pytest.mark.parametrize(("stop", "may_isolate"), [(signal.SIGINT, False), (signal.SIGKILL, True)])
def test_nothing_outlives_the_command_and_a_lack_of_isolation_is_named_first(project, tmp_path, stop, may_isolate):
    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.
        if not may_isolate:
            forbid_isolation()

    before = f"""
        import subprocess, tempfile
        tempfile.mkstemp()
        detached = subprocess.Popen(["sleep", "600"], start_new_session=True)
        open({str(tmp_path / "told/pids")!r}, "w").write(f"{{os.getpid()}} {{detached.pid}}")
        time.sleep(600)
    """
    migrate_by_hand(project, *single(before))
    scratch, pids = tmp_path / "scratch", tmp_path / "told/pids"
    scratch.mkdir()
    pids.parent.mkdir()
    arguments = [sys.executable, "-m", "codemods", "verify", project, "--against", "HEAD"]
    arguments += ["--writable", pids.parent, "--", "train.py"]
    with subprocess.Popen(
        arguments,
        cwd=ROOT,
        env={**os.environ, "TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        preexec_fn=prepare,
    ) as process:
        try:
            wait_until(lambda: pids.exists() and pids.read_text())
        finally:
            process.send_signal(stop)
        errors = process.communicate(timeout=120)[1]
    assert b"Traceback" not in errors
    assert may_isolate or errors.startswith(b"warning: This system offers no isolation")
    if stop == signal.SIGKILL:
        wait_until(lambda: not any(scratch.iterdir()))
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert list(scratch.iterdir()) == []
    assert [pid for pid in pids.read_text().split() if Path("/proc", pid).exists()] == []
