"""Write down what one rank computes in each optimizer step, and what it saves."""

import itertools
import os
import weakref
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import local_group, torch_private
from .journal import Journal
from .loops import Training
from .parameters import Models, Slot, whole_slot
from .patching import Function, around
from .pieces import Piece, copied, ranks_of

REDUCTION = "the reduction of gradients"


class StepRecord(TypedDict):
    losses: list[float]
    dtypes: dict[str, list[str]]  # What each module that has parameters puts out, and what gradients are reduced in.
    start: dict[str, Piece]  # The weights that no earlier step has recorded, before this one.
    gradients: dict[str, Piece]
    applied: dict[str, Piece]  # The gradients once they are unscaled and clipped.
    weights: dict[str, Piece]
    buffers: dict[str, Piece]


class Recorder:
    def __init__(self, journal: Journal, training: Training, steps: int) -> None:
        self.steps_taken = 0
        self._journal = journal
        self._training = training
        self._steps = steps
        self._save = torch.save  # Before it is watched.
        self._models = Models()
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._files = itertools.count()
        self._started: set[str] = set()
        self._outputs: weakref.WeakKeyDictionary[torch.nn.Module, set[torch.dtype]] = weakref.WeakKeyDictionary()
        self._reductions: set[torch.dtype] = set()
        self._scale = 1.0
        self._backward_depth = self._step_depth = 0
        self._record = _empty_record()

        torch_private.around_backward_engine(self._backward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        torch.nn.modules.module.register_module_forward_hook(self._note_output)
        around(Optimizer, "__init__")(self._note_optimizer)
        around(torch.amp.GradScaler, "__init__")(self._note_scaler)
        for name in local_group.REDUCTIONS:
            around(dist, name)(self._note_reduction)

    def write(self, kind: str, record: object) -> None:
        file = f"{os.getpid()}-{next(self._files)}.record"
        self._save(record, self._journal.folder / file)
        self._journal.write(kind, file=file)

    def slots(self) -> dict[str, Slot]:
        optimizers = [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]
        optimized = {id(tensor): tensor for optimizer in optimizers for tensor in _tensors(optimizer)}
        self._in_training = self._models.in_training(set(optimized))
        slots = {label + name: slot for label, model in self._in_training.items() for name, slot in model.slots.items()}
        held = {id(slot.holder) for slot in slots.values()}
        loose = [tensor for key, tensor in optimized.items() if key not in held]
        slots |= {f"optimizer's tensor {index}": whole_slot(tensor) for index, tensor in enumerate(loose)}
        for optimizer in optimizers:
            _leave_gradients_to_owners(optimizer, slots)
        return slots

    def _note_optimizer(self, init: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        self._optimizers.append(weakref.ref(optimizer))

    def _note_scaler(self, init: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        init(scaler, *args, **kwargs)

        @around(type(scaler), "scale")  # Subclasses do not all call torch's.
        def note_scale(scale: Function, used: Any, outputs: Any) -> Any:
            self._scale = used.get_scale()
            return scale(used, outputs)

    def _note_output(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, tuple | list) and output:
            output = output[0]
        if isinstance(output, torch.Tensor) and output.is_floating_point() and not torch_private.in_backward():
            self._outputs.setdefault(module, set()).add(output.dtype)

    def _note_reduction(self, reduce: Function, *args: Any, **kwargs: Any) -> Any:
        tensor = next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        if self._backward_depth and tensor.is_floating_point():
            self._reductions.add(tensor.dtype)
        return reduce(*args, **kwargs)

    def _backward(self, run: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_loss = kwargs.get("accumulate_grad") and not self._backward_depth
        if is_loss:
            self._stop_if_done()
        self._backward_depth += 1
        try:
            result = run(outputs, *args, **kwargs)
        finally:
            self._backward_depth -= 1
        if is_loss:
            losses = [output.detach().double().sum() for output in outputs if isinstance(output, torch.Tensor)]
            self._record["losses"].append(float(sum(losses)) / self._scale)
            self._record["gradients"] = {name: copied(s.gradient, self._scale) for name, s in self.slots().items()}
            self._scale = 1.0
            if self._step_depth:  # The optimizer's closure.
                self._record["applied"] = self._record["gradients"]
        return result

    def _stop_if_done(self) -> None:
        if self.steps_taken >= self._steps:
            self._journal.halt("stopped")

    def _before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._step_depth += 1
        if self._step_depth > 1:  # Sharded optimizers hold another.
            return
        self._stop_if_done()
        for name, slot in self.slots().items():
            earlier = self._record["gradients"].get(name)
            self._record["applied"][name] = (
                earlier if earlier and _same(earlier, slot.gradient) else copied(slot.gradient)
            )
            if name not in self._started:
                self._started.add(name)
                self._record["start"][name] = copied(slot.weight)

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._step_depth -= 1
        if self._step_depth:
            return
        record, self._record = self._record, _empty_record()
        record["weights"] = {name: copied(slot.weight) for name, slot in self.slots().items()}
        for label, model in self._in_training.items():
            record["buffers"] |= {label + name: copied(buffer) for name, buffer in model.buffers().items()}
            for module, path in model.paths.items():
                if module in model.owners and module in self._outputs:
                    record["dtypes"][label + (path[:-1] or "the model")] = sorted(map(str, self._outputs[module]))
        if self._reductions:
            record["dtypes"][REDUCTION] = [str(max(self._reductions, key=lambda dtype: torch.finfo(dtype).eps))]
        self._outputs.clear()
        self._reductions.clear()
        self.write("step", record)
        self.steps_taken += 1
        if self.steps_taken == self._steps:
            self._training.last_step_taken()


def _empty_record() -> StepRecord:
    return StepRecord(losses=[], dtypes={}, start={}, gradients={}, applied={}, weights={}, buffers={})


def _same(first: Piece, second: Piece) -> bool:
    """Without clipping the gradient need be stored only once."""
    values, others = first["values"], second["values"]
    return values is not None and others is not None and first["group"] == second["group"] and values.equal(others)


def _tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _leave_gradients_to_owners(optimizer: Optimizer, slots: dict[str, Slot]) -> None:
    """Under OSS or ZeroRedundancyOptimizer only the rank that updates a parameter need have its gradient."""
    local = vars(optimizer).get("optim")
    group = ranks_of(vars(optimizer).get("process_group") or vars(optimizer).get("group"))
    if isinstance(local, Optimizer) and group:
        shared, owned = set(map(id, _tensors(optimizer))), set(map(id, _tensors(local)))
        for slot in slots.values():
            if id(slot.holder) in shared and not slot.weight["group"]:
                slot.gradient["group"] = group
                if id(slot.holder) not in owned:
                    slot.gradient["values"] = None
