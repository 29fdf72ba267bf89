"""Run a job or a program on GPUs, on unpatched fairscale and on fs_compat, and compare the two.

The GPUs are real where torch has CUDA, and simulated otherwise. Where there can be neither, the test is skipped.

    def training(lib, flatten):  # At the top level of its module, because it is pickled.
        model = lib.FSDP(nn.Linear(6, 2), flatten_parameters=flatten).cuda()
        model(torch.ones(6).cuda()).sum().backward()
        return model.state_dict()

    def test_training():
        job = functools.partial(training, flatten=False)
        assert_like_fairscale(run(job, "fsdp1", world_size=2), run(job, "fairscale", world_size=2))

A job starts with its rank's GPU as the current device, an "nccl" group, and the seed 0. `lib` is a `Library`. `run`
gives each rank's `Outcome`: `value`, `peak`, `races` and `warnings`. In `value`, each tensor has become a `Placed`.

Starting ranks takes a while, so give many small jobs to `run_each`, or collect them in a `Cases`. A whole program goes
to `run_script`. Inside a job, `peak_of` measures memory; `simulator.host_waits` and `simulator.modelled_time()` are
for tests marked `simulated_only`.
"""

import contextlib
import dataclasses
import functools
import io
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from fairscale.nn import FullyShardedDataParallel

import fs_compat
from tests.gpu import simulator
from tests.gpu.ranks import SIMULATED, Placed, attempt_each
from tests.support.equality import assert_same
from tests.support.libraries import Library
from tests.support.ranks import RankError

ENGINES = ["fsdp1", "fsdp2"]
every_engine = pytest.mark.parametrize("engine", ENGINES)
simulated_only = pytest.mark.skipif(not SIMULATED, reason=simulator.build.obstacle())


def require_gpus(count):
    """Skip the test if it cannot have them, or fail it if REQUIRE_GPU_TESTS is set."""
    obstacle = simulator.build.obstacle()
    if obstacle and torch.cuda.device_count() < count:  # Unlike is_available(), this does not spoil later forks.
        give_up = pytest.fail if os.environ.get("REQUIRE_GPU_TESTS") else pytest.skip
        give_up(f"needs {count} GPU(s), real or simulated: {obstacle}")


def run(job, library, world_size=2):
    """Each rank's outcome of `job(lib)`. `library` is "fairscale", or an engine of fs_compat. Raises RankError."""
    return checked(run_each([job], library, world_size)[0])


def run_each(jobs, library, world_size=2):
    """The outcomes of each job, from one set of ranks. A job that failed has an `error`: see `checked`."""
    require_gpus(world_size)
    return attempt_each([functools.partial(_with_library, job, library) for job in jobs], world_size)


def checked(outcomes):
    if errors := [f"rank {rank}: {outcome.error}" for rank, outcome in enumerate(outcomes) if outcome.error]:
        raise RankError("\n".join(errors))
    return outcomes


def _with_library(job, library):
    if library == "fairscale":
        return job(Library("fairscale"))
    fs_compat.set_engine(library)
    return job(Library("fs_compat"))


class Cases:
    """A decorator that collects jobs by name. All of them run at the first question about a library and world size."""

    def __init__(self):
        self.jobs = {}
        self._run = functools.cache(self._run)

    def __call__(self, job, name=None):
        self.jobs[name or job.__name__] = job
        return job

    def _run(self, library, world_size):
        return dict(zip(self.jobs, run_each(list(self.jobs.values()), library, world_size), strict=True))

    def outcomes(self, name, library, world_size=2):
        return checked(self._run(library, world_size)[name])


def run_script(project, command, workdir, *, world_size=2, with_fairscale=False, init_group=False):
    """Run a program as torchrun would: `command` is ["train.py", ...] or ["-m", "package.train", ...].

    It starts its own process group, unless `init_group` is set. Each rank's `value` is a dict: "printed" is its
    output, and "saved" has the contents of each *.pt and *.pth under `workdir`, except those named private*.
    """
    require_gpus(world_size)
    Path(workdir).mkdir(parents=True, exist_ok=True)
    job = functools.partial(_script, Path(project), [str(word) for word in command], workdir, with_fairscale)
    outcomes = checked(attempt_each([job], world_size, init_group=init_group)[0])
    (saved,) = checked(attempt_each([functools.partial(_saved_files, Path(workdir))], 1, init_group=False)[0])
    return [dataclasses.replace(one, value={"printed": one.value, "saved": saved.value}) for one in outcomes]


def _script(project, command, workdir, with_fairscale):
    sys.dont_write_bytecode = True
    if with_fairscale:
        _turn_off_buckets()
    else:
        sys.modules.update({name: None for name in sys.modules if name.partition(".")[0] == "fairscale"})
    os.chdir(workdir)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if command[0] == "-m":
            sys.argv = command[1:]
            sys.path.insert(0, str(project))
            runpy.run_module(command[1], run_name="__main__")
        else:
            sys.argv = command
            sys.path.insert(0, str((project / command[0]).parent))
            runpy.run_path(str(project / command[0]), run_name="__main__")
    return printed.getvalue()


def _turn_off_buckets():
    """fairscale's buckets take 50 MiB, which would hide any difference in the memory of a small program."""
    build = FullyShardedDataParallel.__init__

    def without_buckets(self, *args, **options):
        build(self, *args, **options)
        self.bucket_cap_mb = 0

    FullyShardedDataParallel.__init__ = without_buckets


def _saved_files(workdir):
    files = [file for file in sorted(workdir.rglob("*.pt*")) if file.is_file() and not file.name.startswith("private")]
    return {file.name: torch.load(file) for file in files}


def values_of(value):
    """An outcome's `value` without the devices."""
    if isinstance(value, Placed):
        return value.values
    if isinstance(value, dict):
        return {key: values_of(item) for key, item in value.items()}
    return [values_of(item) for item in value] if isinstance(value, list) else value


def peak_of(action):
    """The most bytes on this GPU while `action()` runs. The job's own `peak` then counts from here."""
    torch.cuda.reset_peak_memory_stats()
    action()
    return torch.cuda.max_memory_allocated()


def assert_like_fairscale(outcomes, on_fairscale, tolerance=0.0):
    """Each rank has fairscale's numbers, types and devices, and no race. Its `peak` is the caller's to judge."""
    for rank, (new, old) in enumerate(zip(outcomes, on_fairscale, strict=True)):
        assert not new.races, f"rank {rank}: {new.races}"
        assert_same(new.value, old.value, tolerance, f"rank {rank}'s result")


def assert_peak_near_fairscale(outcomes, on_fairscale):
    """torch gathers one unit ahead, which in a small model is a large part. test_costs.py has the exact limits."""
    new, old = (max(outcome.peak for outcome in side) for side in (outcomes, on_fairscale))
    assert new <= 1.25 * old, f"the peak is {new} bytes, against fairscale's {old}"
