import functools
import shutil
from pathlib import Path

import pytest

from tests.support.before_and_after import require_torch_for, rewrite
from tests.support.runs import run_script

LEGACY_EXAMPLES = Path(__file__).parents[2] / "legacy_examples"
COMMANDS = {
    "nested_wrap.py": ["nested_wrap.py"],
    "fastformer": ["-m", "fastformer.train"],
    "fastformer_helpers": ["fastformer_helpers/pretrain.py"],
    "fastformer_research": ["fastformer_research/run.py"],
    "tango_style": ["tango_style/finetune.py"],
    "flava_style.py": ["flava_style.py"],
    "blip_style": ["blip_style/distill.py"],
}


class Examples:
    """Rewrites and runs of the examples, each made once. A side is "fairscale" or a target."""

    def __init__(self, new_folder):
        self.new_folder = new_folder
        self.original = functools.cache(self._original)
        self.rewritten = functools.cache(self._rewritten)
        self.run = functools.cache(self._run)

    def _original(self, name):
        folder = self.new_folder("original")
        (shutil.copy if name.endswith(".py") else shutil.copytree)(LEGACY_EXAMPLES / name, folder / name)
        return folder

    def _rewritten(self, name, target):
        return rewrite(self.original(name), self.new_folder(target) / "project", target)

    def _run(self, name, side, world_size, *options):
        if side != "fairscale":
            require_torch_for(side, self.rewritten(name, side).report)
        project = self.original(name) if side == "fairscale" else self.rewritten(name, side).project
        return self.run_project(project, name, world_size, *options, with_fairscale=side == "fairscale")

    def run_project(self, project, name, world_size, *options, with_fairscale=False):
        command = [*COMMANDS[name], "--steps", 4, "--save", "weights.pt", *options]
        return run_script(
            project, command, self.new_folder("run"), world_size=world_size, with_fairscale=with_fairscale
        )


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    return Examples(tmp_path_factory.mktemp)
