"""The model-parallel and OSS examples run unedited under `install()`, as they do on fairscale."""

import contextlib
import io
import runpy
import sys
from pathlib import Path

import pytest
import torch

import fs_compat
import fs_compat.optim.oss
from tests.support.equality import assert_same
from tests.support.libraries import on_fairscale, on_fs_compat

EXAMPLES = Path(__file__).parents[2] / "legacy_examples"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the examples would need a GPU for each rank")
@pytest.mark.parametrize("script, world_size", [("llama_style.py", 2), ("oss_trainer.py", 3)])
def test_same_losses_and_files(script, world_size, tmp_path):
    def job(lib):
        if lib.name == "fs_compat":
            for name in [name for name in sys.modules if name.partition(".")[0] == "fairscale"]:
                del sys.modules[name]
            fs_compat.install()
        sys.argv = [script, "--save", str(tmp_path / lib.name)]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return [float(line.split()[-1]) for line in printed.getvalue().splitlines() if line.startswith("step")]

    def files(path):
        return [torch.load(file) for file in (sorted(path.iterdir()) if path.is_dir() else [path])]

    theirs, ours = (run(job, world_size, init_group=False)[0] for run in (on_fairscale, on_fs_compat))
    assert ours == theirs and ours[-1] < 0.7 * ours[0]
    assert_same(files(tmp_path / "fs_compat"), files(tmp_path / "fairscale"))
