"""Rewrite a copy of a project, and compare its run with the original's."""

import ast
import contextlib
import dataclasses
import io
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from tests.support.equality import TOLERANCE, assert_same

_NUMBER = re.compile(r"-?\d+\.\d+(?:e[-+]\d+)?|-?\d+e[-+]\d+")


def sources(project):
    return {str(path.relative_to(project)): path.read_text() for path in sorted(project.rglob("*.py"))}


def _imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


@dataclasses.dataclass
class Rewrite:
    project: Path
    exit_code: int
    report: str

    @property
    def libraries(self):
        """Which of fairscale and fs_compat the project still imports. Empty means plain torch."""
        modules = [module for source in sources(self.project).values() for module in _imported(source)]
        return {module.partition(".")[0] for module in modules} & {"fairscale", "fs_compat"}

    def __str__(self):
        return "\n".join([*(f"# {name}\n{source}" for name, source in sources(self.project).items()), self.report])


def rewrite(original, copy, target, *options):
    from codemods.cli import main

    shutil.copytree(original, copy, ignore=shutil.ignore_patterns("__pycache__"))
    report = io.StringIO()
    with contextlib.redirect_stdout(report), contextlib.redirect_stderr(report):
        exit_code = main([str(copy), "--target", target, *options])
    assert exit_code in (0, 1), report.getvalue()
    return Rewrite(copy, exit_code, report.getvalue())


def require_torch_for(target, report="`shard` needs torch 2.13"):
    """Skip on a torch older than the report asks for. The default is what flat units need."""
    for release in re.findall(r"`shard` needs torch ([\d.]+\d)", report):
        if target == "fsdp2" and torch.__version__ < release:
            pytest.skip(f"this rewrite needs torch {release}")


def averaging_fully_shard(module):
    """Over gloo, that of torch 2.8 sums the gradients unless it is told to divide them itself."""
    fully_shard(module)
    module.set_force_sum_reduction_for_comms(True)
    module.set_gradient_divide_factor(torch.distributed.get_world_size())
    return module


def numbers_in(text):
    return [float(number) for number in _NUMBER.findall(text)]


def assert_same_results(after, before, tolerance=TOLERANCE[torch.float32]):
    """Both printed the same and saved the same. Files named private*.pt may change their format."""
    for rank, (new, old) in enumerate(zip(after.ranks, before.ranks, strict=True)):
        assert _NUMBER.sub("#", new.printed) == _NUMBER.sub("#", old.printed), f"rank {rank} printed other words"
        assert_same(numbers_in(new.printed), numbers_in(old.printed), tolerance, f"number printed by rank {rank}")
    assert_same(after.saved, before.saved, tolerance, "saved")


def assert_same_savings(after, before):
    """Equal numbers do not show that memory is still saved: the same things must be sharded, freed and recomputed."""
    for new, old in zip(after.ranks, before.ranks, strict=True):
        assert new.linear_calls == old.linear_calls, f"ran linear layers {new.linear_calls}, not {old.linear_calls}"
        if len(before.ranks) > 1:
            assert new.units == old.units, f"has {new.units} sharded modules, not {old.units}"
            assert new.freed == old.freed, f"freed {new.freed} weights after the forward, not {old.freed}"
    new_total, old_total = (sum(rank.held or 0 for rank in run.ranks) for run in (after, before))
    assert new_total <= old_total, f"the ranks hold {new_total} elements between them, not {old_total}"
