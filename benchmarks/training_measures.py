"""What each rank of training.py measures."""

import collections
import functools
import random
import sys
import time
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_contenders import COMPAT, FAIRSCALE

from codemods.verify.probe import fairscale_on_cpu

BUILDS, SAVES, WATCHED_STEPS = 3, 5, 2
FEW_UNITS, MANY_UNITS = 10, 100
LOSS_TOLERANCE = 1e-4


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
    """The peak bytes of building a model and taking a few steps, and the collectives of the last."""
    with Watcher(device) as watcher:
        step, _ = contender.build(model, device, batch)
        for _ in range(WATCHED_STEPS):
            watcher.collectives = 0
            step(*batch)
    return watcher.peak, watcher.collectives


def stand_ins_called(function):
    """The names of fairscale's CPU stand-ins that `function` reaches."""
    folder, called = str(Path(fairscale_on_cpu.__file__).parent), set()

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(folder):
            called.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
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


def measure_model(contenders, model, make_batch, device, rounds):
    turns, data = Turns(device), torch.Generator().manual_seed(1 + dist.get_rank())
    batch = make_batch(data, device)
    for _ in range(BUILDS):
        built = turns.round("build", {name: each.build for name, each in contenders.items()}, model, device, batch)
    steps = {name: built[name][0] for name in contenders}
    check_stand_ins(steps, batch, device)
    check_losses(turns.round("warm-up", steps, *batch))
    for _ in range(rounds):
        turns.round("step", steps, *make_batch(data, device))
    for _ in range(SAVES):
        turns.round("save", {name: built[name][1] for name in contenders})
    watched = {name: watch(contender, model, device, batch) for name, contender in contenders.items()}
    return dict(turns.seconds), watched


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
