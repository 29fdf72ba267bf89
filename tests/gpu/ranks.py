"""Run jobs on ranks that each have a GPU, real or simulated.

Neither kind can be had in a fork of pytest, which has imported torch. So ranks are forked from a server that has
imported preload.py, and jobs reach them by pickle.
"""

import dataclasses
import datetime
import faulthandler
import functools
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fs_compat import _messages
from tests.gpu import simulator
from tests.support.ranks import free_port, run_until_one_fails, torchrun_environment

SIMULATED = not simulator.build.torch_has_cuda()
SECONDS_FOR_A_JOB = 180


class Placed(NamedTuple):
    """What an outcome holds in place of a tensor, so that comparing two compares their devices too."""

    device: str
    values: torch.Tensor  # On the CPU.


@dataclasses.dataclass
class Outcome:
    """What one job did on one rank."""

    value: object = None
    error: str = ""  # A traceback.
    peak: int = 0  # Bytes on this rank's GPU, above what was in use before.
    races: list = dataclasses.field(default_factory=list)
    warnings: list = dataclasses.field(default_factory=list)


def attempt_each(jobs, world_size, *, init_group=True):
    """For each job, each rank's outcome. The jobs share their ranks, which are replaced after a job has failed."""
    done = []
    while remaining := jobs[len(done) :]:
        with tempfile.TemporaryDirectory() as name:
            folder, port = Path(name), None if init_group else free_port()
            arguments = [(remaining, rank, world_size, folder, port) for rank in range(world_size)]
            processes = [_server().Process(target=_run_rank, args=args) for args in arguments]
            run_until_one_fails(processes, SECONDS_FOR_A_JOB * len(remaining))
            for number in range(len(remaining)):
                done.append([_read(folder / f"{number}-{rank}") for rank in range(world_size)])
                if any(outcome.error for outcome in done[-1]):
                    break
    return done


@functools.cache
def _server():
    if SIMULATED:
        simulator.build.library()  # Here a failure to compile is an ordinary error.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.gpu.preload"])
    # The server does not get this process's sys.path.
    with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[2]), OMP_NUM_THREADS="1"):
        multiprocessing.forkserver.ensure_running()
    return context


def _read(path):
    if not path.exists():
        return Outcome(error="the rank died or hung, or was stopped because another had failed")
    return pickle.loads(path.read_bytes())


def _run_rank(jobs, rank, world_size, folder, port):
    faulthandler.enable()
    torchrun_environment(rank, world_size, port)
    if not port:
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{folder}/store", datetime.timedelta(minutes=2), world_size, rank)
    for number, job in enumerate(jobs):
        faulthandler.dump_traceback_later(SECONDS_FOR_A_JOB, exit=True)
        outcome = _attempt(job, rank)
        (folder / f"writing-{rank}").write_bytes(pickle.dumps(outcome))
        (folder / f"writing-{rank}").rename(folder / f"{number}-{rank}")
        if outcome.error:
            os._exit(1)
        if dist.is_initialized():
            dist.barrier(device_ids=[rank])
    os._exit(0)


def _attempt(job, rank):
    gc.collect()
    torch.manual_seed(0)
    torch.cuda.synchronize(rank)
    torch.cuda.reset_peak_memory_stats(rank)
    in_use = torch.cuda.memory_allocated(rank)
    simulator.races.clear()
    _messages._already_said.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            value = job()
            torch.cuda.synchronize(rank)
            peak = torch.cuda.max_memory_allocated(rank) - in_use
            outcome = Outcome(_portable(value), peak=peak, races=list(simulator.races))
        except BaseException:  # pytest's failures and SystemExit too.
            outcome = Outcome(error=traceback.format_exc())
    outcome.warnings = [str(warning.message) for warning in caught]
    return outcome


def _portable(value):
    if isinstance(value, DTensor):
        return Placed(f"a DTensor on {value.device}", value.to_local().detach().cpu().clone())
    if isinstance(value, torch.Tensor):
        return Placed(str(value.device), value.detach().cpu().clone())
    if isinstance(value, dict):
        return {key: _portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(item) for item in value]
    return value
