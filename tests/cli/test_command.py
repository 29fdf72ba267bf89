import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from codemods.cli import main
from tests.cli.samples import HALVES, IMPORT, MOVED, REQUIREMENT
from tests.files.helpers import code_cells, killed, notebook, read_tree

COMPAT = ("--target", "compat")
REPOSITORY = Path(__file__).parents[2]


def fresh(*arguments, **environment):
    variables = {**os.environ, "PYTHONPATH": str(REPOSITORY), **environment}
    return subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, timeout=120)


def test_check_and_diff_never_write_and_a_second_run_has_nothing_to_do(project, run):
    root = project({"a.py": IMPORT, "plain.py": "import torch\n"})
    before = read_tree(root)
    assert [run(*COMPAT, flag, ".").code for flag in ("--check", "--diff")] == [1, 1]
    assert read_tree(root) == before
    assert run("a.py", *COMPAT, "plain.py").code == 0
    assert read_tree(root) == before | {"a.py": MOVED}
    assert [run(*COMPAT, *flags, ".").code for flags in ([], ["--check"], ["--diff"])] == [0, 0, 0]


def test_something_left_for_a_person_exits_1(project, run):
    project({"a.py": "from fairscale.nn import PipeRPCWrapper\n"})
    result = run(".")
    assert result.code == 1
    assert "a.py:1:" in result.out


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"{IMPORT}def f(:\n", "bad.py:2:7: FS006"),
        (f"{IMPORT}print 'x'\n", "bad.py:2:1: FS007"),
        (f"{IMPORT}\0", "bad.py: FS003"),
        (IMPORT.encode() + b"x = '\xff'\n", "bad.py:2:1: FS004"),
        (IMPORT + "x = " + "1 + " * 20_000 + "1\n", "FS009"),
        (IMPORT + "#" * (11 << 20), "bad.py: FS005"),
    ],
    ids=["syntax", "python 2", "binary", "encoding", "deep", "large"],
)
def test_a_bad_file_is_named_and_keeps_the_dependency_while_the_rest_goes_on(project, run, content, expected):
    root = project({"bad.py": content, "good.py": IMPORT, "requirements.txt": "fairscale\n"})
    before = read_tree(root)
    result = run(*COMPAT, ".", "missing.py")
    assert result.code == 2
    assert expected in result.err
    assert "missing.py: FS001" in result.err
    assert read_tree(root) == before | {"good.py": MOVED}


def test_a_bad_file_holds_its_own_group_back(project, run):
    root = project(HALVES | {"train.py": HALVES["train.py"] + "print 'done'\n"})
    before = read_tree(root)
    assert run(".").code == 2
    assert read_tree(root) == before


@pytest.mark.parametrize("target", ["compat", "fsdp2"])
@pytest.mark.parametrize("arguments", [["layers.py"], ["train.py"], [".", "--exclude", "train.py"]], ids=" ".join)
def test_part_of_a_project_is_never_half_migrated(project, run, arguments, target):
    root = project(HALVES)
    before = read_tree(root)
    assert run("--target", target, *arguments).code == 1
    assert read_tree(root) == before


@pytest.mark.parametrize("target", ["compat", "fsdp2"])
def test_a_read_only_file_keeps_its_group_and_the_dependency_until_it_is_writable(project, run, target):
    apart = f"import torch\n{IMPORT}block = checkpoint_wrapper(torch.nn.GELU())\n"
    root = project(HALVES | {"apart.py": apart, "requirements.txt": "fairscale\n"})
    before = read_tree(root)
    (root / "train.py").chmod(0o555)
    result = run(".", "--target", target)
    assert result.code == 2
    assert "train.py: FS013" in result.err
    assert [name for name, data in read_tree(root).items() if data != before[name]] == ["apart.py"]
    (root / "train.py").chmod(0o755)
    assert run(".", "--requirement", REQUIREMENT).code == 0
    assert not any(b"fairscale" in data for data in read_tree(root).values())


@pytest.mark.parametrize("target", ["compat", "fsdp2"])
def test_a_kill_after_each_rename_is_made_good_by_the_next_run(project, run, target):
    files = HALVES | {
        "requirements.txt": "torch\nfairscale\n",
        "setup.cfg": "[options]\ninstall_requires = fairscale\n",
    }
    arguments = ["--target", target, "--requirement", REQUIREMENT, "."]
    root = project(files)
    old = read_tree(root)
    assert run(*arguments).code == 0
    new = read_tree(root)
    assert all(new[name] != old[name] for name in files)
    for renames in range(1, 6):  # The journal, then four files.
        project(files)
        assert killed(lambda: main(arguments), "replace", renames)
        interrupted = read_tree(root)
        assert all(interrupted[name] in (old[name], new[name]) for name in files)
        assert run("--check", *arguments).code == (2 if renames <= 3 else 1 if renames == 4 else 0)
        assert read_tree(root) == interrupted
        assert run(*arguments).code == 0
        assert read_tree(root) == new


def test_ctrl_c_and_our_own_faults_give_no_traceback(project, run, monkeypatch):
    root = project({"a.py": IMPORT, "requirements.txt": "fairscale\n"})
    before = read_tree(root)
    for error, code, text in [(KeyboardInterrupt(), 130, "interrupted"), (KeyError("x"), 2, "a.py: FS016")]:

        def rewrite(group, error=error):
            raise error

        monkeypatch.setattr("codemods.editing.rewrite", rewrite)
        result = run(*COMPAT, ".")
        assert (result.code, read_tree(root)) == (code, before)
        assert text in result.err


def test_scripts_stubs_notebooks_and_links(project, run):
    cells = ["%load_ext autoreload\nimport fairscale", "%time fairscale.nn.checkpoint_wrapper(block)"]
    root = project(
        {"tool": f"#!/usr/bin/python3\n{IMPORT}", "a.pyi": IMPORT, "b.py": IMPORT, "c.ipynb": notebook(*cells)}
    )
    (root / "link.py").symlink_to("b.py")
    assert run(*COMPAT, ".").code == 0
    new = read_tree(root)
    assert [new["tool"], new["a.pyi"], new["b.py"]] == [b"#!/usr/bin/python3\n" + MOVED, MOVED, MOVED]
    assert code_cells(new["c.ipynb"]) == [cell.replace("fairscale", "fs_compat") for cell in cells]
    assert (root / "link.py").is_symlink()


def test_a_folder_without_code_keeps_its_dependency(project, run):
    root = project({"requirements.txt": "fairscale\n"})
    assert (run(".").code, read_tree(root)) == (0, {"requirements.txt": b"fairscale\n"})


def test_a_setup_script_gets_both_its_import_and_its_requirement_changed(project, run):
    root = project({"setup.py": f"{IMPORT}setup(install_requires=['fairscale'])\n"})
    assert run(*COMPAT, "--requirement", REQUIREMENT, ".").code == 0
    assert read_tree(root) == {"setup.py": MOVED + f"setup(install_requires=['torch', '{REQUIREMENT}'])\n".encode()}


@pytest.mark.parametrize("arguments", [["./verify"], ["verify/"], ["--", "verify"]], ids=" ".join)
def test_a_folder_named_like_a_command(project, run, arguments):
    root = project({"verify/a.py": IMPORT, "pyproject.toml": "[tool.fs-migrate]\ntarget = 'compat'\n"})
    assert run(*arguments).code == 0
    assert (root / "verify/a.py").read_bytes() == MOVED


def test_flags_override_settings_and_excludes_add_up(project, run):
    table = "[tool.fs-migrate]\ntarget = 'fsdp1'\nexclude = ['inner/src/a.py']\n"
    project({"pyproject.toml": table, "inner/setup.cfg": ""} | {f"inner/src/{name}.py": IMPORT for name in "abc"})
    report = json.loads(run("inner", "--check", "--output-format=json").out)
    assert report["target"] == "fsdp1"
    assert [finding["path"] for finding in report["findings"] if finding["name"] == "skipped"] == ["inner/src/a.py"]
    report = json.loads(run(".", *COMPAT, "--exclude=b.py", "--output-format=json").out)
    assert (report["target"], report["changed"]) == ("compat", ["inner/src/c.py"])


def test_settings_of_an_inner_project_are_not_passed_over_in_silence(project, run):
    project({"inner/pyproject.toml": "[tool.fs-migrate]\nunsafe = true\n", "other/setup.cfg": ""})
    assert "inner/pyproject.toml: FS021" in run(".").out
    result = run("inner", "other")
    assert result.code == 2
    assert "run each project by itself" in result.err


@pytest.mark.parametrize(
    ("table", "arguments", "cause"),
    [
        ("[tool.fs-migrate]\ntaget = 'compat'", ["."], "no key 'taget'"),
        ("[tool.fs-migrate]\ntarget = 'fsdp3'", ["."], "not 'fsdp3'"),
        ("[tool.fs-migrate]\nexclude = 'a'", ["."], "list of strings"),
        ("[tool.fs-migrate]\nunsafe = 'no'", ["."], "true or false"),
        ("[tool.fs-migrate]\ntarget = ", ["."], "pyproject.toml"),
        ("[tool.fs_migrate]\nunsafe = true", ["."], "spelled"),
        ("", [".", "--requirement", "fs-compat"], "bare fs-compat"),
        ("", [""], "empty"),
        ("", [], "PATH"),
    ],
)
def test_bad_settings_stop_the_run(project, run, table, arguments, cause):
    root = project({"pyproject.toml": table, "a.py": IMPORT})
    result = run(*arguments)
    assert (result.code, (root / "a.py").read_text()) == (2, IMPORT)
    assert cause in result.err


def test_version(run):
    assert run("--version") == (0, f"fs-migrate {metadata.version('fs-compat')}\n", "")


def test_a_tree_without_fairscale_imports_no_libcst(project):
    project({"a.py": "import torch\n", "requirements.txt": "torch\n"})
    done = fresh("-X", "importtime", "-m", "codemods", ".")
    assert done.returncode == 0
    assert b"codemods.analysis" in done.stderr
    assert b"libcst" not in done.stderr


def test_an_ascii_locale(project):
    root = project({"größe/é.py": f"{IMPORT}größe = 1\n", "größe/bad.py": f"{IMPORT}é é\n"})
    done = fresh("-m", "codemods", *COMPAT, ".", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.returncode == 2
    assert b"Traceback" not in done.stderr
    assert (root / "größe/é.py").read_bytes() == MOVED + "größe = 1\n".encode()
