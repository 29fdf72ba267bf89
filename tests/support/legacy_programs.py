"""Small legacy programs, written without their boilerplate, and the check that a rewrite keeps their meaning."""

import contextlib
import dataclasses
import re
import textwrap

import pytest
import torch

from tests.support.before_and_after import assert_same_results, assert_same_savings, require_torch_for, rewrite, sources
from tests.support.equality import TOLERANCE
from tests.support.runs import WarmRanks

TARGETS = ("fsdp2", "fsdp1")

# A file gets each of these that it uses and does not define. Later ones may use earlier ones.
_HELPERS = {
    "mlp": """
        def mlp(outputs=8):
            return nn.Sequential(nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, outputs))
        """,
    "batch": """
        def batch(step):
            return torch.randn(6, 8, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))
        """,
    "sgd": """
        def sgd(parameters):
            return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)
        """,
    "train": """
        def train(model, optimizer):
            for step in range(3):
                optimizer.zero_grad()
                loss = model(batch(step)).float().sub(1).pow(2).mean()
                loss.backward()
                optimizer.step()
                print(loss.item())
        """,
    "save": """
        def save(model):
            weights = model.state_dict()
            if dist.get_rank() == 0:
                torch.save(weights, "weights.pt")
        """,
    "fit": """
        def fit(model):
            train(model, sgd(model.parameters()))
            save(model)
        """,
}
_IMPORTS = {
    **{name: f"import {name}" for name in ["argparse", "contextlib", "copy", "os", "re"]},
    "dataclass": "from dataclasses import dataclass",
    "asdict": "from dataclasses import asdict",
    "partial": "from functools import partial",
    "torch": "import torch",
    "dist": "import torch.distributed as dist",
    "FSDP": "from fairscale.nn import FullyShardedDataParallel as FSDP",
    **{
        name: f"from fairscale.nn import {name}"
        for name in ["auto_wrap", "checkpoint_wrapper", "default_auto_wrap_policy", "enable_wrap", "wrap"]
    },
    "nn": "from torch import nn",
}


def _lacks(source, name):
    defined = re.search(rf"import (.*[ ,])?{name}(,|$)|(def|class) {name}\b|^{name} =", source, re.MULTILINE)
    return re.search(rf"(?<![\w.\"'-]){name}\b(?!=)", source) and not defined


def with_boilerplate(source):
    source = textwrap.dedent(source).strip("\n") + "\n"
    if source.startswith("# complete\n"):
        return source.removeprefix("# complete\n")
    imports, body = re.fullmatch(r"((?:(?:import|from) .*\n|\n)*)((?s:.*))", source).groups()
    for name, helper in reversed(_HELPERS.items()):
        if _lacks(imports + body, name):
            body = f"{textwrap.dedent(helper).strip()}\n\n\n{body}"
    needed = "".join(f"{line}\n" for name, line in _IMPORTS.items() if _lacks(imports + body, name))
    return f"{needed}{imports.strip()}\n".strip() + f"\n\n\n{body}"


@dataclasses.dataclass
class Program:
    """`main` is main.py. A line `# file: a/b.py` starts another file, and `# complete` asks for no boilerplate."""

    name: str
    main: str
    ends: str | None = "torch"  # Or "fs_compat", and then the codes of its findings. None for a random program.
    on_fsdp1: str = ""  # If it differs.
    dtype: torch.dtype = torch.float32
    reports: str = ""  # Source text at whose line there must be a finding.
    same_savings: bool = True

    def assert_ends(self, target, is_held_back, reported):
        if self.ends is None:
            return
        destination, *codes = (self.on_fsdp1 if target == "fsdp1" and self.on_fsdp1 else self.ends).split()
        assert ("fs_compat" if is_held_back else "torch") == destination
        assert set(codes) <= reported
        assert {code for code in reported if "FS200" < code < "FS400"} <= set(codes), "another reason holds it back"

    def write(self, folder):
        first, *rest = re.split(r"^# file: (.*)\n", textwrap.dedent(self.main), flags=re.MULTILINE)
        for name, source in [("main.py", first), *zip(rest[::2], rest[1::2], strict=True)]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(with_boilerplate(source).lstrip("\n"))
        return folder


def hazard(name, main, ends, on_fsdp1="", **options):
    """The obvious rewrite is wrong. Where it ends, it must give the same results."""
    return Program(name, main, ends, on_fsdp1, **options)


def safe(name, main, **options):
    """Must give the same results on plain torch."""
    return Program(name, main, **options)


def each(programs):
    """Parametrize a test by program and target."""
    pairs = [pytest.param(one, target, id=f"{one.name}-{target}") for one in programs for target in TARGETS]
    return pytest.mark.parametrize(("program", "target"), pairs)


def assert_reported(result, original, text):
    places = [
        f"{name}:{number}:"
        for name, source in sources(original).items()
        for number, line in enumerate(source.splitlines(), 1)
        if text in line
    ]
    assert any(place in result.report for place in places), f"nothing is reported at {places}:\n{result.report}"


class Bench:
    """Runs programs before and after the rewrite. A source that it has run before is not run again."""

    def __init__(self, new_folder, world_size=2):
        self.new_folder, self.runs = new_folder, {}
        self.ranks = {flag: WarmRanks(world_size=world_size, with_fairscale=flag) for flag in (True, False)}

    def run(self, project, *, with_fairscale=False):
        key = (with_fairscale, *sources(project).items())
        if key not in self.runs:
            self.runs[key] = self.ranks[with_fairscale].run(project, ["main.py"], self.new_folder("run"))
        return self.runs[key]

    def check(self, program, target):
        folder = self.new_folder("program")
        original = program.write(folder / "original")
        before = self.run(original, with_fairscale=True)
        assert before.ranks[0].printed or before.saved, "the program shows nothing"
        result = rewrite(original, folder / "rewritten", target, "--verbose")
        with _showing(result):
            assert "fairscale" not in result.libraries
            require_torch_for(target, result.report)
            after = self.run(result.project)
            assert_same_results(after, before, TOLERANCE[program.dtype])
            if program.same_savings:
                assert_same_savings(after, before)
            if program.reports:
                assert_reported(result, original, program.reports)
            program.assert_ends(target, bool(result.libraries), set(re.findall(r"\bFS\d{3}\b", result.report)))
            again = rewrite(result.project, folder / "again", target)
            assert sources(again.project) == sources(result.project), "a second run changed more"
        return result

    def close(self):
        for ranks in self.ranks.values():
            ranks.close()


@contextlib.contextmanager
def _showing(result):
    try:
        yield
    except Exception:
        print(result)  # pytest shows it beside the failure.
        raise
