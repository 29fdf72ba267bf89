"""Run many cases in one set of forked ranks, and keep each one's result, error and warnings."""

import dataclasses
import functools
import traceback
import warnings

import pytest
import torch

import fs_compat
import fs_compat._engines.fsdp1  # Imported before any fork, so that ranks need not.
import fs_compat._engines.fsdp2
import fs_compat.nn.data_parallel.fully_sharded_data_parallel
from fs_compat import _messages
from tests.support.libraries import on_fairscale, on_fs_compat
from tests.support.ranks import RankError

ENGINES = ["fsdp1", "fsdp2"]
SECONDS = 600  # Many cases share one run, and the machine may be busy.
every_engine = pytest.mark.parametrize("engine", ENGINES)


def run(job, library, world_size):
    """`library` is "fairscale" or an engine."""
    if library == "fairscale":
        return on_fairscale(job, world_size, seconds=SECONDS)
    return on_fs_compat(lambda lib: (fs_compat.set_engine(library), job(lib))[1], world_size, seconds=SECONDS)


@dataclasses.dataclass
class Outcome:
    value: object = None
    error: str = ""
    warnings: list = dataclasses.field(default_factory=list)


def attempt(case, lib):
    torch.manual_seed(0)
    _messages._already_said.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome = Outcome(case(lib))
        except (Exception, pytest.fail.Exception):
            outcome = Outcome(error=traceback.format_exc())
    outcome.warnings = [str(warning.message) for warning in caught]
    return outcome


class Suite:
    """A decorator that collects cases: functions of the library, which must raise on all ranks or on none."""

    def __init__(self):
        self.cases = {}
        self._run = functools.cache(self._run)

    def __call__(self, case=None, *, name=None, **marks):
        if case is None:
            return functools.partial(self, name=name, **marks)
        case.marks = marks
        self.cases[name or case.__name__] = case
        return case

    def parametrize(self, world_sizes):
        rows = [
            (name, n) for n in world_sizes for name, case in self.cases.items() if n in case.marks.get("ranks", [n])
        ]
        return pytest.mark.parametrize(("name", "world_size"), rows)

    def _run(self, library, world_size):
        cases = {name: case for name, case in self.cases.items() if world_size in case.marks.get("ranks", [world_size])}
        try:
            return run(lambda lib: {name: attempt(case, lib) for name, case in cases.items()}, library, world_size)
        except RankError as error:  # Kept, or every test of the suite would wait for the same hang.
            return [dict.fromkeys(cases, Outcome(error=str(error)))]

    def values(self, name, library, world_size):
        """What the case returned on each rank. fs_compat must give the one warning that the case expects, or none."""
        outcomes = [rank[name] for rank in self._run(library, world_size)]
        for outcome in outcomes:
            assert not outcome.error, f"on {library}:\n{outcome.error}"
            if library != "fairscale":
                expected = self.cases[name].marks.get("warns")
                # Every case with mixed precision gives this one on one rank. test_rounding_warnings.py expects it.
                warned = [text for text in outcome.warnings if world_size > 1 or "widens them" not in text]
                assert len(warned) == bool(expected), warned
                assert not expected or expected in warned[0]
        return [outcome.value for outcome in outcomes]
