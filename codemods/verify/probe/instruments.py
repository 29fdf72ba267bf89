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

    def prepare_to_write(path: Any) -> Any:
        twin = guard.path_to_write(path)
        guard.before_write(twin)
        return twin

    # These open files in compiled code, out of Python's sight.
    _change_path(torch.ScriptModule, "save", 1, "filename", prepare_to_write)
    _change_path(torch.ScriptFunction, "save", 1, "filename", prepare_to_write)
    _change_path(torch.export, "save", 1, "f", prepare_to_write)
    _change_path(torch, "load", 0, "f", guard.path_to_read)
    _change_path(torch.jit, "load", 0, "f", guard.path_to_read)

    def fit_fairscale() -> None:
        journal.write_once("fairscale_imported")
        fairscale_on_cpu.install()
        fairscale_faults.watch(job, journal)
        cuda_on_cpu.map_fsdp_options(f"fairscale.{_FSDP}")
        cuda_on_cpu.map_rng_tracker()

    def guard_safetensors() -> None:
        _change_path(sys.modules["safetensors"], "serialize_file", 1, "filename", prepare_to_write)
        _change_path(sys.modules["safetensors"], "safe_open", 0, "filename", guard.path_to_read)

    finders.after_import("fairscale", fit_fairscale)
    finders.after_import(f"fs_compat.{_FSDP}", lambda: cuda_on_cpu.map_fsdp_options(f"fs_compat.{_FSDP}"))
    finders.after_import("safetensors", guard_safetensors)


def _change_path(owner: object, name: str, position: int, keyword: str, change: Function) -> None:
    """Like `change_arguments`, which needs the signature that compiled functions lack."""

    @around(owner, name)
    def with_change(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        if keyword in kwargs:
            kwargs[keyword] = change(kwargs[keyword])
        elif position < len(arguments):
            arguments[position] = change(arguments[position])
        return original(*arguments, **kwargs)
