"""Write down what one rank computes in each optimizer step."""

from __future__ import annotations

import functools
import weakref
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from . import local_group, torch_private
from .journal import Journal
from .loops import Training
from .parameters import LocalParameter, Model, Models, whole_slot
from .patching import Function, around, around_once
from .pieces import Piece, copied, has_data, ranks_of
from .records import Records

REDUCTION = "the reduction of gradients"
_MOST_SKIPPED_STEPS = 32  # By then a scaler has halved any scale to 1, so further ones count as steps.


class StepRecord(TypedDict):
    skipped: bool  # By a scaler, for an overflow. Then there are no tensors.
    random_state: int
    losses: list[float]
    dtypes: dict[str, list[str]]  # What each module that has parameters puts out, and what gradients are reduced in.
    start: dict[str, Piece]  # The weights that no earlier step has recorded, before this one.
    gradients: dict[str, Piece]
    applied: dict[str, Piece]  # The gradients once they are unscaled and clipped.
    weights: dict[str, Piece]
    buffers: dict[str, Piece]


class Recorder:
    """A step's record has the models that its optimizer holds, and those with gradients that no optimizer holds.

    Each model has a key of at least 0. An optimizer's tensor that is in no model has one below 0.
    """

    def __init__(self, journal: Journal, records: Records, models: Models, training: Training, steps: int) -> None:
        self.backward_depth = 0
        self._journal = journal
        self._records = records
        self._models = models
        self._training = training
        self._steps_left = steps
        self._skips_left = _MOST_SKIPPED_STEPS
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._labels: dict[int, str] = {}
        self._started: set[str] = set()
        self._outputs: weakref.WeakKeyDictionary[torch.nn.Module, set[torch.dtype]] = weakref.WeakKeyDictionary()
        self._reductions: set[torch.dtype] = set()
        self._gradients: dict[int, dict[str, Piece]] = {}  # By key, after the last backward pass.
        self._scale = 1.0
        self._in_step = False
        self._step_start = records.clock()
        self._record = _empty_record()

        torch_private.around_backward_engine(self._backward)
        torch.nn.modules.module.register_module_forward_hook(self._note_output)
        around(Optimizer, "__init__")(self._note_optimizer)
        around(torch_private.GradScaler, "__init__")(self._note_scaler)
        for name in local_group.REDUCTIONS:
            around(dist, name)(self._note_reduction)

    def _note_optimizer(self, init: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        self._optimizers.append(weakref.ref(optimizer))
        around_once(type(optimizer), "step", self._step)

    def _note_scaler(self, init: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        init(scaler, *args, **kwargs)
        # Subclasses do not all call torch's.
        around_once(type(scaler), "scale", self._note_scale)
        around_once(type(scaler), "step", self._step_or_skip)

    def _note_scale(self, scale: Function, scaler: Any, outputs: Any) -> Any:
        self._scale = scaler.get_scale()
        return scale(scaler, outputs)

    def _note_output(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, (tuple, list)) and output:
            output = output[0]
        if isinstance(output, torch.Tensor) and output.is_floating_point() and not self.backward_depth:
            self._outputs.setdefault(module, set()).add(output.dtype)

    def _note_reduction(self, reduce: Function, *args: Any, **kwargs: Any) -> Any:
        tensor = next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        if self.backward_depth and tensor.is_floating_point():
            self._reductions.add(tensor.dtype)
        return reduce(*args, **kwargs)

    def _backward(self, run: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_loss = kwargs.get("accumulate_grad") and not self.backward_depth
        if is_loss:
            self._stop_if_done()
        self.backward_depth += 1
        try:
            result = run(outputs, *args, **kwargs)
        finally:
            self.backward_depth -= 1
        if is_loss:
            with self._records.recording():
                self._note_backward(outputs)
        return result

    def _note_backward(self, outputs: Any) -> None:
        self._journal.write_once("backward")
        losses = [output.detach().cpu().double().sum() for output in outputs if isinstance(output, torch.Tensor)]
        self._record["losses"].append(float(sum(losses)) / self._scale)
        models, slots = self._in_training()
        optimized = self._optimized()
        self._gradients = {}
        for key, own in slots.items():
            # A model that the script has dropped keeps its gradients until it happens to be collected.
            if _holds(optimized, own) or any(module in self._outputs for module in models[key].paths):
                self._gradients[key] = {name: copied(slot.gradient, self._scale) for name, slot in own.items()}
        self._scale = 1.0

    def _stop_if_done(self) -> None:
        if self._steps_left <= 0:
            self._journal.halt("stopped")

    def _step_or_skip(self, step: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = self._records.steps
        result = step(scaler, *args, **kwargs)
        if self._records.steps == before and scaler.is_enabled():
            self._stop_if_done()
            self._write_step(skipped=True)
        return result

    def _step(self, step: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_step:  # Sharded optimizers hold another.
            return step(optimizer, *args, **kwargs)
        if callable(kwargs.get("closure")):
            kwargs["closure"] = functools.partial(self._run_closure, optimizer, kwargs["closure"])
        elif args and callable(args[0]):
            args = (functools.partial(self._run_closure, optimizer, args[0]), *args[1:])
        # A scaler leaves it to a fused optimizer to skip the step.
        is_training = not getattr(optimizer, "found_inf", None) and not self._is_dummy(optimizer, args, kwargs)
        if is_training:
            self._stop_if_done()
            self._note_applied(optimizer)
        self._in_step = True
        try:
            result = step(optimizer, *args, **kwargs)
        finally:
            self._in_step = False
        if is_training:
            self._note_weights(optimizer)
            self._write_step(skipped=False)
        return result

    def _is_dummy(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """To create an optimizer's state, `set_optimizer_state_dict` and its kin step with zeros at a rate of 0."""
        has_closure = any(map(callable, [*args, *kwargs.values()]))
        if has_closure or self._record["losses"] or any(group.get("lr") for group in optimizer.param_groups):
            return False
        for tensor in _tensors(optimizer):
            gradient = whole_slot(tensor).gradient["values"]
            if gradient is not None and has_data(gradient) and gradient.any():
                return False
        return True

    def _run_closure(self, optimizer: Optimizer, closure: Function, /, *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._note_applied(optimizer)
        return loss

    def _note_applied(self, optimizer: Optimizer) -> None:
        with self._records.recording():
            _, slots = self._in_training()
            for key, label in self._labels_in_step(optimizer, slots).items():
                gradients = self._gradients.get(key, {})
                for name, gradient in gradients.items():
                    self._record["gradients"][label + name] = gradient
                for name, slot in slots.get(key, {}).items():
                    applied = copied(slot.gradient)
                    if name in gradients and _same(gradients[name], applied):
                        applied = gradients[name]
                    self._record["applied"][label + name] = applied
                    if label + name not in self._started:
                        self._started.add(label + name)
                        self._record["start"][label + name] = copied(slot.weight)

    def _note_weights(self, optimizer: Optimizer) -> None:
        record = self._record
        with self._records.recording():
            models, slots = self._in_training()
            for key, label in self._labels_in_step(optimizer, slots).items():
                for name, slot in slots.get(key, {}).items():
                    record["weights"][label + name] = copied(slot.weight)
                if key in models:
                    self._note_buffers_and_dtypes(models[key], label)
        if self._reductions:
            record["dtypes"][REDUCTION] = [str(max(self._reductions, key=lambda dtype: torch.finfo(dtype).eps))]

    def _note_buffers_and_dtypes(self, model: Model, label: str) -> None:
        for name, buffer in model.buffers().items():
            self._record["buffers"][label + name] = copied(buffer)
        for module, path in model.paths.items():
            if module in model.owners and module in self._outputs:
                self._record["dtypes"][label + (path[:-1] or "the model")] = sorted(map(str, self._outputs[module]))

    def _write_step(self, skipped: bool) -> None:
        record, self._record = self._record, _empty_record()
        self._gradients = {}
        self._outputs.clear()
        self._reductions.clear()
        start, self._step_start = self._step_start, self._records.clock()
        with self._records.recording():
            record["skipped"], record["random_state"] = skipped, self._records.random_state()
            self._records.write("step", record, seconds=self._step_start - start, skipped=skipped)
        self._records.steps += 1
        if skipped and self._skips_left:
            self._skips_left -= 1
            return
        self._steps_left -= 1
        if self._steps_left == 0:
            self._training.end_loops()

    def _live_optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def _optimized(self) -> dict[int, torch.Tensor]:
        return {id(tensor): tensor for optimizer in self._live_optimizers() for tensor in _tensors(optimizer)}

    def _in_training(self) -> tuple[dict[int, Model], dict[int, dict[str, LocalParameter]]]:
        optimized = self._optimized()
        models = self._models.in_training(set(optimized))
        slots = {key: model.slots for key, model in models.items()}
        held = {id(slot.holder) for own in slots.values() for slot in own.values()}
        for identity, tensor in optimized.items():
            if identity not in held:
                slots[-identity] = {"": whole_slot(tensor)}
        for optimizer in self._live_optimizers():
            _leave_gradients_to_owners(optimizer, [slot for own in slots.values() for slot in own.values()])
        return models, slots

    def _labels_in_step(self, optimizer: Optimizer, slots: dict[int, dict[str, LocalParameter]]) -> dict[int, str]:
        """The prefix of each one's names. They are numbered as they first take a step, which no library changes."""
        stepped = {id(tensor): tensor for tensor in _tensors(optimizer)}
        optimized = self._optimized()
        keys = [key for key, own in slots.items() if _holds(stepped, own)]
        keys += [key for key in self._gradients if not _holds(optimized, slots.get(key, {}))]
        for key in keys:
            models = sum(known >= 0 for known in self._labels)
            if key < 0:
                self._labels.setdefault(key, f"optimizer's tensor {len(self._labels) - models}")
            else:
                self._labels.setdefault(key, f"model {models + 1}: " if models else "")
        return {key: self._labels[key] for key in keys}


def _empty_record() -> StepRecord:
    return StepRecord(
        skipped=False, random_state=0, losses=[], dtypes={}, start={}, gradients={}, applied={}, weights={}, buffers={}
    )


def _holds(tensors: dict[int, torch.Tensor], slots: dict[str, LocalParameter]) -> bool:
    return any(id(slot.holder) in tensors for slot in slots.values())


def _same(first: Piece, second: Piece) -> bool:
    """Without clipping the gradient need be stored only once."""
    values, others = first["values"], second["values"]
    if values is None or others is None:
        return False
    return first["group"] == second["group"] and values.dtype == others.dtype and values.equal(others)


def _tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _leave_gradients_to_owners(optimizer: Optimizer, slots: list[LocalParameter]) -> None:
    """Under OSS or ZeroRedundancyOptimizer only the rank that updates a parameter need have its gradient."""
    local = vars(optimizer).get("optim")
    group = ranks_of(vars(optimizer).get("process_group") or vars(optimizer).get("group"))
    if isinstance(local, Optimizer) and group:
        shared, owned = set(map(id, _tensors(optimizer))), set(map(id, _tensors(local)))
        for slot in slots:
            if id(slot.holder) in shared and not slot.weight["group"]:
                slot.gradient["group"] = group
                if id(slot.holder) not in owned:
                    slot.gradient["values"] = None
