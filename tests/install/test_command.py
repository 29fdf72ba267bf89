"""`python -m fs_compat` runs a program as Python would, with fs_compat as fairscale."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROBE = """
import importlib.metadata, importlib.util, sys

def probe():
    found = importlib.util.find_spec("fairscale") is not None
    summary = importlib.metadata.metadata("fairscale")["Summary"]
    import fairscale.version
    return found and "stand-in" in summary and fairscale.version.__name__ == "fs_compat.version"
"""
PROGRAM = """
import json, multiprocessing, subprocess, sys
import neighbour

def work():
    return neighbour.probe()

if __name__ == "__main__":
    results = [work()]
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            results.append(pool.apply(work))
    results.append(subprocess.call([sys.executable, "-c", neighbour.SOURCE + "sys.exit(not probe())"]) == 0)
    print(json.dumps([results, sys.argv[1:], sys.path[0]]))
    sys.exit(7)
"""


def run(*arguments, cwd=None):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "fs_compat", *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("as_module", [False, True])
def test_the_program_and_its_children_get_fs_compat(as_module, tmp_path):
    folder = tmp_path.resolve() / "my project"
    folder.mkdir()
    (folder / "neighbour.py").write_text(f"{PROBE}\nSOURCE = {PROBE!r}\n")
    (folder / "program.py").write_text(f"# é{PROGRAM}", encoding="utf-8-sig", newline="\r\n")
    start, cwd = (["-m", "program"], folder) if as_module else (["my project/program.py"], tmp_path)
    done = run("--local-rank=1", *start, "--help", "-m", cwd=cwd)
    assert (done.returncode, done.stderr) == (7, "")
    assert json.loads(done.stdout) == [[True] * 4, ["--local-rank=1", "--help", "-m"], str(folder)]


@pytest.mark.parametrize(
    "arguments, code, text",
    [
        (["--help"], 0, "usage:"),
        ([], 2, "usage:"),
        (["-m"], 2, "usage:"),
        (["missing.py"], 2, "missing.py does not exist"),
        (["-m", "missing.module"], 2, "no module named missing.module"),
    ],
)
def test_help_and_mistakes(arguments, code, text):
    done = run(*arguments)
    assert done.returncode == code
    assert text in (done.stderr if code else done.stdout) and "Traceback" not in done.stderr
