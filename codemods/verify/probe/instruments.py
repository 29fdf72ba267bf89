"""Fit the stand-ins and the recorder to a process that has imported torch."""

import math
import os
import sys
from typing import Any

import torch

from . import cuda_on_cpu, fairscale_faults, fairscale_on_cpu, local_group, saves
from .imports import Finders
from .journal import Journal
from .loops import Training
from .patching import Function, around, caller
from .processes import Processes
from .protocol import Job
from .recorder import Recorder
from .seeds import Seeds
from .writes import Guard

_LIBRARIES = {"torch", "fairscale", "fs_compat"}  # They save objects in order to send them.
_FSDP = "nn.data_parallel.fully_sharded_data_parallel"


def install(job: Job, journal: Journal, finders: Finders, training: Training, guard: Guard) -> None:
    torch.set_num_threads(1)
    seeds = Seeds(journal, job["seeds"])
    cuda_on_cpu.install(job["copy"] + os.sep, job["ranks"])
    local_group.install(job["folder"], Processes(job, journal, seeds.start).join)
    recorder = Recorder(journal, training, job["steps"])

    @around(torch.optim.Optimizer, "__init__")
    def note_optimizer(init: Function, /, *args: Any, **kwargs: Any) -> None:
        init(*args, **kwargs)
        seeds.optimizer_built()

    @around(torch, "save")
    def record_save(save: Function, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        is_path = isinstance(f, str | os.PathLike)
        if caller().f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            name = os.path.basename(str(f if is_path else getattr(f, "name", "a buffer")))
            sizes = {name: math.prod(slot.weight["shape"]) for name, slot in recorder.slots().items()}
            recorder.write("save", saves.take_apart(obj, name, recorder.steps_taken, sizes, job["copy"]))
        f = guard.path_to_write(f)
        if not is_path or guard.may_write(f):
            save(obj, f, *args, **kwargs)

    def guard_writer(owner: object, name: str, keyword: str) -> None:
        """For compiled code, which opens files out of Python's sight. The path is its second argument."""

        @around(owner, name)
        def guarded(write: Function, /, *args: Any, **kwargs: Any) -> Any:
            path = guard.path_to_write(args[1] if args[1:] else kwargs.get(keyword))
            guard.before_write(path)
            if args[1:]:
                return write(args[0], path, *args[2:], **kwargs)
            return write(*args, **{**kwargs, keyword: path})

    def load_twin(load: Function, /, f: Any, *args: Any, **kwargs: Any) -> Any:
        return load(guard.path_to_read(f), *args, **kwargs)

    for scripted in (torch.ScriptModule, torch.ScriptFunction):
        guard_writer(scripted, "save", "filename")
    guard_writer(torch.export, "save", "f")
    around(torch, "load")(load_twin)
    around(torch.jit, "load")(load_twin)

    def fit_fairscale() -> None:
        journal.write_once("fairscale_imported")
        fairscale_on_cpu.install()
        fairscale_faults.watch(job, journal)
        cuda_on_cpu.map_fsdp_options(f"fairscale.{_FSDP}")
        cuda_on_cpu.map_rng_tracker()

    def guard_safetensors() -> None:
        guard_writer(sys.modules["safetensors"], "serialize_file", "filename")

    finders.after_import("fairscale", fit_fairscale)
    finders.after_import(f"fs_compat.{_FSDP}", lambda: cuda_on_cpu.map_fsdp_options(f"fs_compat.{_FSDP}"))
    finders.after_import("safetensors", guard_safetensors)
