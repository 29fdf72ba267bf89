"""What each rank of training.py measures."""

import collections
import contextlib
import functools
import random
import sys
import time
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.fsdp
import torch.utils.checkpoint
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_contenders import COMPAT, FAIRSCALE, TORCH

import fs_compat
from codemods.verify.probe import fairscale_on_cpu

PROFILED_STEPS = 5
FEW_UNITS, MANY_UNITS = 10, 100
LOSS_TOLERANCE = 1e-4

# Who a profile charges for the code under each path.
OWNERS = {
    "fs_compat": str(Path(fs_compat.__file__).parent),
    "torch's FSDP": str(Path(torch.distributed.fsdp.__file__).parent),
    "torch's checkpoint": torch.utils.checkpoint.__file__,
}
REST = "Layers, autograd and optimizer"

Watched = collections.namedtuple("Watched", ["peak", "collectives"])
Measured = collections.namedtuple("Measured", ["seconds", "watched", "profiles"])


class Turns:
    """Times the contenders one after another, in an order that changes every round and is the same on every rank."""

    def __init__(self, device):
        self._wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
        self._order = random.Random(0)
        self.seconds = collections.defaultdict(list)  # By contender, activity and clock.

    def round(self, activity, functions, *arguments):
        results = {}
        for name in self._order.sample(list(functions), len(functions)):
            dist.barrier()
            self._wait()
            wall, cpu = time.perf_counter(), time.process_time()
            results[name] = functions[name](*arguments)
            self._wait()
            self.seconds[name, activity, "cpu"].append(time.process_time() - cpu)
            self.seconds[name, activity, "wall"].append(time.perf_counter() - wall)
        return results


class Watcher(TorchDispatchMode):
    """Counts collectives, and after every operation adds up the live tensors that it has seen on the device."""

    def __init__(self, device):
        super().__init__()
        self._device = device
        self._storages = weakref.WeakValueDictionary()
        self.peak = self.collectives = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back as operations on plain tensors.
        result = func(*args, **kwargs or {})
        if func.namespace in ("c10d", "_c10d_functional"):
            self.collectives += any(kind in func.name() for kind in ("gather", "reduce", "broadcast", "all_to_all"))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.device == self._device:
                storage = tensor.untyped_storage()
                self._storages[id(storage)] = storage
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages.values()))
        return result


def watch(contender, model, device, batch):
    """The peak bytes of building a model and taking two steps, and the collectives of the second."""
    with Watcher(device) as watcher:
        step, _ = contender.build(model, device, batch)
        watcher.collectives = 0
        step(*batch)
    return Watched(watcher.peak, watcher.collectives)


@contextlib.contextmanager
def _tracing(on_event):
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


@functools.cache
def _owner_of(code):
    """None for a helper, which is charged to its caller."""
    owners = [owner for owner, path in OWNERS.items() if code.co_filename.startswith(path)]
    return owners[0] if owners else REST if code.co_name == "forward" else None


def profile(step, batch):
    """The calling thread's CPU seconds, by owner. Tracing slows Python calls, so it overstates every wrapper."""
    seconds, stack, since = collections.Counter(), [(None, REST)], time.thread_time()

    def charge():
        nonlocal since
        now = time.thread_time()
        seconds[stack[-1][1]] += now - since
        since = now

    def on_event(frame, event, argument):
        if event == "call" and (owner := _owner_of(frame.f_code)) not in (None, stack[-1][1]):
            charge()
            stack.append((frame, owner))
        elif event == "return" and frame is stack[-1][0]:
            charge()
            stack.pop()

    with _tracing(on_event):
        for _ in range(PROFILED_STEPS):
            step(*batch)
    charge()
    return seconds


def stand_ins_called(function):
    """The names of fairscale's CPU stand-ins that `function` reaches."""
    folder, called = str(Path(fairscale_on_cpu.__file__).parent), set()

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(folder):
            called.add(frame.f_code.co_name)

    with _tracing(note):
        function()
    return called


def check_stand_ins(steps, batch, device):
    """They patch torch for the whole process, so make sure that only fairscale's time includes them."""
    for name, step in steps.items():
        called = stand_ins_called(functools.partial(step, *batch))
        if bool(called) != (name.startswith(FAIRSCALE) and device.type == "cpu"):
            raise RuntimeError(f"{name} called these of fairscale's stand-ins: {sorted(called)}")


def check_losses(losses):
    if any(not torch.allclose(loss, losses[FAIRSCALE], rtol=LOSS_TOLERANCE) for loss in losses.values()):
        raise RuntimeError(f"The contenders do not train the same model. Their losses: {losses}")


def measure_model(contenders, model, make_batch, device, rounds, steps_per_build):
    turns, data = Turns(device), torch.Generator().manual_seed(1 + dist.get_rank())
    batch = make_batch(data, device)
    # New models now and then, since fairscale leaves hooks behind and so gets slower with every step.
    for start in range(0, rounds, steps_per_build):
        built = turns.round("build", {name: each.build for name, each in contenders.items()}, model, device, batch)
        steps = {name: built[name][0] for name in contenders}
        check_losses(turns.round("warm-up", steps, *batch))
        for _ in range(min(steps_per_build, rounds - start)):
            turns.round("step", steps, *make_batch(data, device))
        turns.round("save", {name: built[name][1] for name in contenders})
    check_stand_ins(steps, batch, device)
    profiles = {name: profile(steps[name], batch) for name in (COMPAT["fsdp1"], TORCH["fsdp1"])}
    watched = {name: watch(contender, model, device, batch) for name, contender in contenders.items()}
    return Measured(dict(turns.seconds), watched, profiles)


def measure_growth(contenders, device, rounds):
    turns, batch = Turns(device), torch.ones(2, 4, 8, device=device)
    builds = {
        (name, units): functools.partial(contenders[name].build, "chain", device, batch, units)
        for name in (FAIRSCALE, *COMPAT.values())
        for units in (FEW_UNITS, MANY_UNITS)
    }
    for _ in range(rounds):
        built = turns.round("build", builds)
        for _ in range(2):
            turns.round("save", {key: built[key][1] for key in builds})
    return dict(turns.seconds)
