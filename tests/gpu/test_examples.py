"""Every example trains alike on GPUs before and after each rewrite."""

import functools
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.gpu.harness import assert_peak_near_fairscale, run_script
from tests.support.before_and_after import numbers_in, rewrite, sources
from tests.support.equality import TOLERANCE, assert_same

EXAMPLES = Path(__file__).parents[2] / "legacy_examples"
# An example that starts 8 ranks of its own at a fixed address is made to join the two that it is run on.
ON_TWO_RANKS = {
    "GPUS = 8": "GPUS = 2",
    "tcp://127.0.0.1:29612": "env://",
    "mp.spawn(train, nprocs=GPUS)": 'train(int(__import__("os").environ["RANK"]))',
}
# fairscale's OSS returns before the state that it has gathered has reached the CPU.
WAITING = {"consolidate_state_dict(recipient_rank=0)": "consolidate_state_dict(0); torch.cuda.synchronize()"}


def listed_commands():
    """By the file or folder of each example, its command in the table of the README."""
    table = re.findall(r"^\| `(.+?)` \|", (EXAMPLES / "README.md").read_text(), re.MULTILINE)
    return {re.sub(r"^-m (\w+)\..*|/.*| .*", r"\1", command): command.split() for command in table}


COMMANDS = listed_commands()


def test_every_example_is_listed():
    found = {path.relative_to(EXAMPLES).parts[0] for path in EXAMPLES.rglob("*.py")}
    assert found == set(COMMANDS)


class Runs:
    """Each example's copy and runs, made once. Two targets often give the same source."""

    def __init__(self, new_folder):
        self.new_folder, self.done = new_folder, {}
        self.original = functools.cache(self._original)

    def _original(self, name):
        folder = self.new_folder("original")
        (shutil.copy if name.endswith(".py") else shutil.copytree)(EXAMPLES / name, folder / name)
        return folder

    def run(self, project, name):
        files = sources(project)
        key = tuple(files.items())
        if key not in self.done:
            copy = shutil.copytree(project, self.new_folder("copy") / "project")
            with_fairscale = project == self.original(name)
            for file, source in files.items():
                for old, new in (ON_TWO_RANKS | WAITING if with_fairscale else ON_TWO_RANKS).items():
                    source = source.replace(old, new)
                (copy / file).write_text(source)
            command = list(COMMANDS[name])
            for option, value in [("--steps", 3), ("--save", "weights.pt")]:
                if any(f'"{option}"' in source for source in files.values()):
                    command += [option, value]
            self.done[key] = run_script(copy, command, self.new_folder("run"), with_fairscale=with_fairscale)
        return self.done[key]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp)


@pytest.mark.parametrize("target", ["compat", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("name", COMMANDS)
def test_same_after_the_rewrite(runs, tmp_path, name, target):
    before = runs.run(runs.original(name), name)
    after = runs.run(rewrite(runs.original(name), tmp_path / "project", target).project, name)
    dtype = {"flava_style.py": torch.bfloat16, "nested_wrap_cuda.py": torch.float16}.get(name, torch.float32)
    assert numbers_in(before[0].value["printed"])
    for new, old in zip(after, before, strict=True):
        assert not new.races
        assert_same(numbers_in(new.value["printed"]), numbers_in(old.value["printed"]), TOLERANCE[dtype])
        assert_same(new.value["saved"], old.value["saved"], TOLERANCE[dtype])
    assert_peak_near_fairscale(after, before)
