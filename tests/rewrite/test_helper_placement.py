"""Wherever the helpers are put, each way of starting the project still finds them."""

import os
import runpy
import subprocess
import sys

import pytest

from codemods import cli
from tests.files.helpers import read_tree, write_tree
from tests.rewrite.support import clean, rewritten
from tests.support.ranks import on_ranks

LAYERS = "from fairscale.nn.model_parallel.layers import ColumnParallelLinear\n"
START = "from fairscale.nn.model_parallel.initialize import initialize_model_parallel\n"
MODEL = f"{LAYERS}\n\ndef build():\n    return ColumnParallelLinear(2, 2)\n"
RUN = "initialize_model_parallel(1)\nbuild()\n"
MAIN = "\n\nif __name__ == '__main__':\n    print(build)\n"

# The files, the commands that start the project, and the modules of helpers that it should get.
PROJECTS = {
    "a package and a script": (
        {"llama/__init__.py": "", "llama/model.py": MODEL, "run.py": f"{START}from llama.model import build\n{RUN}"},
        ["run.py"],
        ["llama"],
    ),
    "no __init__.py": (
        {"nets/deep/model.py": MODEL, "run.py": f"{START}from nets.deep.model import build\n{RUN}"},
        ["run.py"],
        ["nets/deep"],
    ),
    "two subpackages": (
        {
            "a/__init__.py": "",
            "a/nets/__init__.py": "",
            "a/nets/model.py": MODEL,
            "a/tools/__init__.py": "",
            "a/tools/run.py": f"{START}from ..nets.model import build\n{RUN}",
        },
        ["-m a.tools.run"],
        ["a"],
    ),
    "flat files": ({"model.py": MODEL, "run.py": f"{START}from model import build\n{RUN}"}, ["run.py"], ["."]),
    "flat files beside a stray __init__.py": (
        {"x/__init__.py": "", "x/model.py": MODEL, "x/run.py": f"{START}from model import build\n{RUN}"},
        ["x/run.py"],
        ["x"],
    ),
    "a module that is a script too": (
        {"a/__init__.py": "", "a/model.py": MODEL + MAIN, "run.py": f"{START}from a.model import build\n{RUN}"},
        ["run.py", "a/model.py", "-m a.model"],
        ["a"],
    ),
    "sys.path is changed below the import": (
        {
            "src/a/__init__.py": "",
            "src/a/model.py": MODEL,
            "run.py": f"import sys\n{START}sys.path.insert(0, 'src')\nfrom a.model import build\n{RUN}",
        },
        ["run.py"],
        ["src/a"],
    ),
    "a model that is loaded by name": (
        {
            "a/__init__.py": "",
            "a/model.py": MODEL,
            "run.py": f"import importlib\n{START}build = importlib.import_module('a.model').build\n{RUN}",
        },
        ["run.py"],
        ["a"],
    ),
    "a flag that is asked for in a file loaded by name": (
        {
            "a/__init__.py": "",
            "a/block.py": "from fairscale.nn.checkpoint import is_recomputing\nfrom torch import nn\nseen = []\n"
            "class Block(nn.Linear):\n    def forward(self, x):\n        seen.append(is_recomputing())\n"
            "        return super().forward(x)\n",
            "run.py": "import importlib, torch\nfrom fairscale.nn import checkpoint_wrapper\n"
            "block = importlib.import_module('a.block')\nlayer = checkpoint_wrapper(block.Block(1, 1))\n"
            "layer(torch.ones(1)).backward()\nassert block.seen == [False, True]\n",
        },
        ["run.py"],
        ["a"],
    ),
    "a module alias, and a group assigned from outside": (
        {
            "model.py": MODEL,
            "run.py": "import fairscale.nn.model_parallel.initialize as init\nimport torch\nfrom model import build\n"
            "init._MODEL_PARALLEL_GROUP = torch.distributed.group.WORLD\nbuild()\n",
        },
        ["run.py"],
        ["."],
    ),
    "attribute chains": (
        {
            "model.py": MODEL,
            "run.py": "import fairscale\nimport torch\nfrom model import build\n"
            "fairscale.nn.model_parallel.initialize._MODEL_PARALLEL_GROUP = torch.distributed.group.WORLD\n"
            "assert fairscale.nn.model_parallel.get_model_parallel_rank() == 0\nbuild()\n",
        },
        ["run.py"],
        ["."],
    ),
    "a lone script that loads torch late": (
        {"run.py": f"import sys\n\n\ndef main():\n    {START}    initialize_model_parallel(1)\n\n\nmain()\n"},
        ["run.py"],
        ["."],
    ),
    "a lone script that hides a builtin": ({"run.py": f"{START}{MODEL}\n\nany = min = 1\n{RUN}"}, ["run.py"], ["."]),
    "a package's file that is imported by its bare name": (
        {
            "a/__init__.py": "",
            "a/nets/__init__.py": "",
            "a/nets/block.py": "from fairscale.nn import checkpoint_wrapper\nwrap = checkpoint_wrapper\n",
            "run.py": "import sys\nsys.path.append('a/nets')\nimport block\n",
        },
        ["run.py"],
        ["a/nets"],
    ),
    "a script in a package that imports nothing of it": (
        {
            "a/__init__.py": "",
            "a/model.py": MODEL,
            "a/tools/__init__.py": "",
            "a/tools/run.py": f"{START}from a.model import build\n{RUN}",
            "a/tools/convert.py": f"{START}initialize_model_parallel(1)\n",
        },
        ["-m a.tools.run", "-m a.tools.convert"],
        ["a"],
    ),
    "a lone script": ({"run.py": f"{START}{MODEL}\n\n{RUN}"}, ["run.py"], []),
}


def start(project, command):
    os.chdir(project)
    sys.modules.update({name: None for name in sys.modules if name.partition(".")[0] in ("fairscale", "fs_compat")})
    if command.startswith("-m "):
        sys.path[0] = str(project)
        runpy.run_module(command[3:], run_name="__main__")
    else:
        sys.path[0] = str((project / command).parent)
        runpy.run_path(command, run_name="__main__")


def migrate(project, files=None):
    write_tree(project, {"setup.cfg": b"", **{name: text.encode() for name, text in (files or {}).items()}})
    return cli.main([str(project)])


def homes(project):
    return sorted(str(path.parent.relative_to(project)) for path in project.rglob("_torch_helpers*.py"))


@pytest.mark.parametrize("name", PROJECTS)
def test_the_project_starts_with_neither_library(tmp_path, name):
    files, commands, folders = PROJECTS[name]
    assert migrate(tmp_path, files) == 0
    assert homes(tmp_path) == folders
    for command in commands:
        # With a process group, the layers raise unless they share their state with the script.
        on_ranks(lambda command=command: start(tmp_path, command), 1)
    assert cli.main(["--check", str(tmp_path)]) == 0


def test_only_what_is_used_is_written_and_a_later_run_adds_to_it(tmp_path):
    migrate(tmp_path, PROJECTS["a package and a script"][0])
    module = tmp_path / "llama" / "_torch_helpers.py"
    assert "RowParallelLinear" not in module.read_text() and "checkpoint" not in module.read_text()
    migrate(tmp_path, {"llama/row.py": MODEL.replace("Column", "Row")})
    assert "class RowParallelLinear" in module.read_text() and "class ColumnParallelLinear" in module.read_text()
    assert homes(tmp_path) == ["llama"]


@pytest.mark.parametrize("edit", ["# mine\n", "LIMIT = 3\n", "(\n"])
def test_an_edited_module_is_never_overwritten(tmp_path, edit):
    migrate(tmp_path, PROJECTS["a package and a script"][0])
    module = tmp_path / "llama" / "_torch_helpers.py"
    module.write_text(edited := module.read_text() + edit)
    migrate(tmp_path, {"llama/row.py": MODEL.replace("Column", "Row")})
    assert module.read_text() == edited
    assert "_torch_helpers2 import RowParallelLinear" in (tmp_path / "llama" / "row.py").read_text()


def test_files_of_one_package_share_a_module_although_no_import_joins_them(tmp_path):
    block = "from fairscale.nn import checkpoint_wrapper\n\nLAYER = checkpoint_wrapper(layer{})\n"
    migrate(tmp_path, {"a/__init__.py": "", "a/one.py": block.format(""), "a/two.py": block.format(", True")})
    assert homes(tmp_path) == ["a"]
    assert "offload_to_cpu" in (tmp_path / "a" / "_torch_helpers.py").read_text()


def test_state_that_cannot_be_shared_stays_on_fs_compat(tmp_path):
    source = (
        f"{START}try:\n    from model import build\nexcept ImportError:\n    pass\n{RUN}# file: b/model.py\n{MODEL}"
    )
    result = rewritten(tmp_path, source)
    assert (result.text, result.codes) == (clean(source).replace("fairscale", "fs_compat"), ["FS209"])


def test_a_package_that_is_loaded_after_the_groups_exist_is_not_loaded_earlier(tmp_path):
    source = f"{START}initialize_model_parallel(1)\nimport a\n# file: a/__init__.py\n{MODEL}\nbuild()\n"
    assert rewritten(tmp_path, source).codes == ["FS209"]


@pytest.mark.parametrize("target", ["compat", "fsdp2"])
def test_groups_that_an_installed_library_shares_stay_on_fairscale(tmp_path, target):
    source = f"{START}{MODEL}from llama_models.llama3.model import Transformer\n{RUN}"
    result = rewritten(tmp_path, source, target)
    assert (result.text, result.codes, result.analysis.needs_fairscale) == (source, ["FS106"], True)


def test_torch_hubs_list_is_reported(tmp_path, capsys):
    files = {**PROJECTS["flat files"][0], "hubconf.py": "dependencies = ['torch', 'fairscale']\n"}
    assert migrate(tmp_path, files) == 1
    assert "hubconf.py:1:26: FS033" in capsys.readouterr().out


def test_a_list_of_top_level_modules_must_gain_the_new_one(tmp_path, capsys):
    files = {**PROJECTS["flat files"][0], "setup.py": "from setuptools import setup\nsetup(py_modules=['model'])\n"}
    assert migrate(tmp_path, files) == 1
    assert "setup.py:2:7: FS408" in capsys.readouterr().out


def test_the_patch_creates_the_module(tmp_path):
    files = {name: text.encode() for name, text in PROJECTS["a package and a script"][0].items()}
    patched, direct = write_tree(tmp_path / "patched", files), write_tree(tmp_path / "direct", files)
    patch = subprocess.run([sys.executable, "-m", "codemods", "--diff", "."], cwd=patched, capture_output=True).stdout
    subprocess.run(["git", "apply"], input=patch, cwd=patched, check=True)
    cli.main([str(direct)])
    assert read_tree(patched) == read_tree(direct)
