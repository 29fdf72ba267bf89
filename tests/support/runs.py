"""Run a whole program on real ranks, and record what it prints, saves, shards and recomputes."""

import collections
import contextlib
import dataclasses
import faulthandler
import gc
import importlib
import io
import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
from fairscale.nn import FullyShardedDataParallel as LegacyFSDP
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from codemods.verify.probe import fairscale_on_cpu
from fs_compat._engines.protocol import StandIn
from fs_compat.nn import FullyShardedDataParallel as CompatFSDP
from tests.support.ranks import RankError, on_ranks


@dataclasses.dataclass
class Record:
    """What one rank did."""

    printed: str = ""
    warnings: list = dataclasses.field(default_factory=list)
    linear_calls: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # By dtype.
    gelu_calls: int = 0  # Recomputations count as calls.
    offloads: int = 0  # Forwards made under torch's save_on_cpu.
    freed: int | None = None  # Linear layers whose gathered weight was gone when the first backward began.
    units: int | None = None  # Sharded modules, at the first optimizer step.
    held: int | None = None  # Parameter elements that the first optimizer step updates.


@dataclasses.dataclass
class Run:
    ranks: list
    saved: dict  # By file name, each *.pt in the working directory. Those named private*.pt are not opened.


def _is_unit(thing):
    """A unit of fs_compat's counts once, and not again for the stand-ins that torch wraps for it."""
    if issubclass(type(thing), FullyShardedDataParallel | FSDPModule):
        return not isinstance(thing.module if isinstance(thing, FullyShardedDataParallel) else thing, StandIn)
    return issubclass(type(thing), LegacyFSDP | CompatFSDP)


@contextlib.contextmanager
def _watching(record):
    functional, offload = torch.nn.functional, torch.autograd.graph.save_on_cpu
    linear, gelu, backward, enter_offload = functional.linear, functional.gelu, torch.Tensor.backward, offload.__enter__
    weights = []

    def counted_linear(inputs, weight, *args, **kwargs):
        record.linear_calls[weight.dtype] += 1
        if record.freed is None:
            weights.append(weight.untyped_storage())
        return linear(inputs, weight, *args, **kwargs)

    def counted_gelu(*args, **kwargs):
        record.gelu_calls += 1
        return gelu(*args, **kwargs)

    def counted_offload(self):
        record.offloads += 1
        return enter_offload(self)

    def count_freed(*args, **kwargs):
        if record.freed is None:
            record.freed = sum(storage.size() == 0 for storage in weights)
        return backward(*args, **kwargs)

    def count_shards(optimizer, args, kwargs):
        if record.held is None:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            record.held = sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in parameters)
            record.units = sum(map(_is_unit, gc.get_objects()))

    gc.freeze()  # From here on, the collector lists only this program's objects.
    with (
        mock.patch.multiple(functional, linear=counted_linear, gelu=counted_gelu),
        mock.patch.object(offload, "__enter__", counted_offload),
        mock.patch.object(torch.Tensor, "backward", count_freed),
        register_optimizer_step_pre_hook(count_shards),
    ):
        yield


def _run_here(project, command, workdir):
    record, printed = Record(), io.StringIO()
    as_module = command[0] == "-m"
    script = project / command[0]
    os.chdir(workdir)
    torch.manual_seed(0)
    importlib.invalidate_caches()
    earlier_modules = set(sys.modules)
    with (
        mock.patch.multiple(
            sys, argv=command[as_module:], path=[str(project if as_module else script.parent), *sys.path]
        ),
        contextlib.redirect_stdout(printed),
        warnings.catch_warnings(record=True) as caught,
        _watching(record),
    ):
        warnings.simplefilter("always")
        if as_module:
            runpy.run_module(command[1], run_name="__main__")
        else:
            runpy.run_path(str(script), run_name="__main__")
    for name in set(sys.modules) - earlier_modules:
        if str(project) in str(vars(sys.modules[name]).get("__file__") or vars(sys.modules[name]).get("__path__")):
            del sys.modules[name]
    record.printed, record.warnings = printed.getvalue(), [str(warning.message) for warning in caught]
    return record


def _prepare(with_fairscale):
    sys.dont_write_bytecode = True
    if with_fairscale:
        fairscale_on_cpu.install()
    else:
        sys.modules.update({name: None for name in sys.modules if name.partition(".")[0] == "fairscale"})


def _collect(records, workdir):
    files = sorted(workdir.glob("*.pt"))
    return Run(records, {file.name: None if file.name.startswith("private") else torch.load(file) for file in files})


def run_script(project, command, workdir, *, world_size=2, with_fairscale=False):
    """Run a program that starts its own process group, as torchrun would."""

    def job():
        _prepare(with_fairscale)
        return _run_here(project, [str(word) for word in command], workdir)

    Path(workdir).mkdir(parents=True, exist_ok=True)
    return _collect(on_ranks(job, world_size, init_group=False), workdir)


class WarmRanks:
    """Ranks that keep their process group and run one program after another, at a fraction of the cost of new ones."""

    def __init__(self, *, world_size=2, with_fairscale=False, seconds=90):
        self.world_size, self.with_fairscale, self.seconds = world_size, with_fairscale, seconds
        self.supervisor = None

    def _serve(self, pipes):
        pipe = pipes[torch.distributed.get_rank()]
        _prepare(self.with_fairscale)
        while request := pipe.recv():
            faulthandler.dump_traceback_later(self.seconds, exit=True, file=sys.__stderr__)
            try:
                pipe.send(_run_here(*request))
            except BaseException:
                pipe.send(traceback.format_exc())
                raise
            faulthandler.cancel_dump_traceback_later()

    def _supervise(self, pipes):
        for ours in self.pipes:
            ours.close()  # So that the ranks end if the tests are killed.
        with contextlib.suppress(RankError):  # The failed rank has sent its traceback.
            on_ranks(lambda: self._serve(pipes), self.world_size, seconds=24 * 3600)

    def run(self, project, command, workdir):
        if self.supervisor is None:
            self.pipes, theirs = zip(*[multiprocessing.Pipe() for _ in range(self.world_size)], strict=True)
            self.supervisor = multiprocessing.get_context("fork").Process(target=self._supervise, args=[theirs])
            self.supervisor.start()
        workdir.mkdir(parents=True, exist_ok=True)
        for pipe in self.pipes:
            pipe.send((project, command, workdir))
        records = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in records]:
            ready = multiprocessing.connection.wait([*waiting, self.supervisor.sentinel])[0]
            answer = ready.recv() if ready in waiting else "a rank died or hung"
            if isinstance(answer, str):
                self.close()
                raise RankError(answer)
            records[ready] = answer
        return _collect([records[pipe] for pipe in self.pipes], workdir)

    def close(self):
        if self.supervisor is not None:
            for pipe in self.pipes:
                with contextlib.suppress(OSError):
                    pipe.send(None)
            self.supervisor.join()
            self.supervisor = None
