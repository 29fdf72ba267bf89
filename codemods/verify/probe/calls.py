"""Write down the output of each outermost module call that no backward pass will account for."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from typing import Any, TypedDict

import torch
import torch.utils.checkpoint
from torch import nn

from . import torch_private
from .imports import project_place
from .journal import Journal
from .loops import Training
from .parameters import Model, class_name, has_weights
from .patching import Function, around
from .protocol import Job
from .recorder import Recorder
from .records import Records
from .saves import leaves_of


class CallRecord(TypedDict):
    step: int  # How many steps came before it.
    module: str
    place: str
    with_gradients: bool  # Such a call counts only in a script that takes no step.
    dtypes: list[str]  # All that its layers put out.
    random_state: int
    weights: list[float]  # The sum of this rank's weights, and of their squares. Zeros but in a module's first call.
    leaves: dict[str, Any]


class _Nesting(threading.local):
    depth = 0


class Calls:
    def __init__(self, job: Job, journal: Journal, records: Records, recorder: Recorder, training: Training) -> None:
        self._job = job
        self._journal = journal
        self._records = records
        self._recorder = recorder
        self._training = training
        self._nesting = _Nesting()
        self._dtypes: set[torch.dtype] = set()
        self._counts: dict[int, int] = {}  # By the number of steps before them.
        self._weighed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._has_optimizer = self._has_enough = False
        around(nn.Module, "__call__")(self._call)
        around(torch.utils.checkpoint, "checkpoint")(self._checkpoint)
        torch_private.around_custom_functions(self._checkpoint)
        around(torch.optim.Optimizer, "__init__")(self._note_optimizer)
        training.watch_forward = self._watch_forward

    def _note_optimizer(self, init: Function, /, *args: Any, **kwargs: Any) -> None:
        if self._has_enough:  # What looked like inference was an evaluation before training.
            self._journal.halt("trains_later")
        self._has_optimizer = True
        self._journal.write_once("optimizer")
        init(*args, **kwargs)

    def _watch_forward(self, forward: Any, owner: object) -> Any:
        """Llama and its kin call `model.forward(...)`, which is one call and not one for each layer."""
        if not isinstance(owner, nn.Module):
            return forward
        return functools.partial(self._call, lambda _, /, *args, **kwargs: forward(*args, **kwargs), owner)

    def _checkpoint(self, checkpoint: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A reentrant checkpoint, whoever wrote it, turns gradients off for what is a part of training."""
        if torch.is_grad_enabled():
            return self.nested(checkpoint, *args, **kwargs)
        return checkpoint(*args, **kwargs)

    def nested(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._nesting.depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._nesting.depth -= 1

    def _call(self, call: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._nesting.depth or self._recorder.backward_depth:
            output = call(module, *args, **kwargs)
            self._note_dtype(output)
            return output
        # Losses and transforms are modules too, and so may have no weights. What they are given is compared anyway.
        if not has_weights(module) or torch.utils.data.get_worker_info():
            return call(module, *args, **kwargs)
        step, with_gradients = self._records.steps, torch.is_grad_enabled()
        if (with_gradients and step) or not self._count(step, with_gradients):
            return self.nested(call, module, *args, **kwargs)
        self._dtypes.clear()
        start = self._records.clock()
        output = self.nested(call, module, *args, **kwargs)
        seconds = self._records.clock() - start
        self._note_dtype(output)
        with self._records.recording():
            record = CallRecord(
                step=step,
                module=class_name(module),
                place=project_place(self._job, sys._getframe()),
                with_gradients=with_gradients,
                dtypes=sorted(map(str, self._dtypes)),
                random_state=self._records.random_state(),
                weights=self._weigh(module),
                leaves=leaves_of(output, self._job["copy"]),
            )
            self._records.write("call", record, seconds=seconds)
        return output

    def _weigh(self, module: nn.Module) -> list[float]:
        """With no step, no record holds the weights. This shows whether two runs began with the same."""
        total = squares = 0.0
        if module not in self._weighed and not self._records.steps:
            self._weighed.add(module)
            for slot in Model(module).slots.values():
                values = slot.weight["values"]
                if values is not None and values.is_floating_point():
                    values = values.cpu().double()
                    total += float(values.sum())
                    squares += float(values.square().sum())
        return [total, squares]

    def _note_dtype(self, output: object) -> None:
        if isinstance(output, torch.Tensor):
            self._dtypes.add(output.dtype)

    def _count(self, step: int, with_gradients: bool) -> bool:
        """Whether the call is within the limit. In a script with no optimizer, the limit also ends the loops."""
        count = self._counts[step] = self._counts.get(step, 0) + 1
        if count >= self._job["calls"] and self._job["ends_at_calls"] and not self._has_optimizer:
            self._has_enough = True
            self._journal.write_once("enough_calls")
            self._training.end_loops()
        if count <= self._job["calls"]:
            return True
        if not (with_gradients and self._has_optimizer):
            self._journal.write_once("more_calls")
        return False
