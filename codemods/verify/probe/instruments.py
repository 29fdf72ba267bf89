"""Fit the stand-ins and the recorders to a process that has imported torch."""

from __future__ import annotations

import sys

import torch

from . import cuda_on_cpu, fairscale_faults, fairscale_on_cpu, local_group, pipes
from .calls import Calls
from .imports import Finders
from .journal import Journal
from .loops import Training
from .parameters import Models
from .processes import Processes
from .protocol import Job
from .recorder import Recorder
from .records import Records
from .savers import Savers
from .seeds import Seeds
from .writes import Guard

_FSDP = "nn.data_parallel.fully_sharded_data_parallel"
_OUR_PIPE = "fs_compat.nn.pipe.pipe"


def install(job: Job, journal: Journal, finders: Finders, training: Training, guard: Guard) -> None:
    on_cpu = job["device"] == "cpu"
    if on_cpu:
        torch.set_num_threads(1)
        generators = cuda_on_cpu.install(
            job["copy"], job["ranks"], through_library=job["fairscale"] in ("real", "alias")
        )
        finders.after_import(f"fs_compat.{_FSDP}", lambda: cuda_on_cpu.map_fsdp_options(f"fs_compat.{_FSDP}"))
        finders.after_import(_OUR_PIPE, lambda: pipes.map_devices(sys.modules[_OUR_PIPE], generators))
    finders.after_import("fs_compat._messages", lambda: fairscale_faults.watch_warnings(job, journal))
    seeds = Seeds(journal, job["seeds"])
    local_group.install(job["folder"], Processes(job, journal, seeds.start).join, on_cpu)
    records, models = Records(journal, job["device"]), Models()
    calls = Calls(job, journal, records, Recorder(journal, records, models, training, job["steps"]), training)
    Savers(job, records, models, guard).install(finders, training)

    def fit_fairscale() -> None:
        if sys.modules["fairscale"].__name__ != "fairscale":  # It is fs_compat, under that name.
            return
        journal.write_once("fairscale_imported")
        fairscale_faults.watch(job, journal)
        pipes.hide_workers(calls)
        if on_cpu:
            fairscale_on_cpu.install()
            cuda_on_cpu.map_fsdp_options(f"fairscale.{_FSDP}")
            cuda_on_cpu.map_rng_tracker()
            pipes.map_devices(sys.modules["fairscale.nn.pipe.pipe"], generators)

    finders.after_import("fairscale", fit_fairscale)
