"""One call of a checkpointed module: its first pass, and the second during backward."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from fs_compat._containers import has_changed, put_tensors, take_tensors
from fs_compat._torch.recomputation import explain_mismatch, times_written
from fs_compat.nn.checkpoint import _differences, _survivors
from fs_compat.nn.checkpoint._offload import offloading
from fs_compat.nn.checkpoint._outputs import join_outputs
from fs_compat.nn.checkpoint._passes import current
from fs_compat.nn.checkpoint._side_effects import Attributes, RandomState, norms_with_statistics, statistics_kept

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_NOTHING = contextlib.nullcontext()


class CheckpointCall:
    """torch keeps this object until backward, so it must not refer to inputs or outputs once `run` has returned."""

    recomputations = 0  # In this process. Each was a backward pass of its own on fairscale, which AdaScale counted.

    def __init__(self, module: nn.Module, forward: Callable[..., Any], offload: bool, audit: bool) -> None:
        self._modules = list(module.modules())
        self._forward = forward
        self._offload = offload
        self._audit = audit
        self._first: Callable[[], Any] | None = None
        self._made_reentrant = False
        self.norms = norms_with_statistics(self._modules)
        self.on_recompute: Callable[[], None] | None = None

    def run(self, arguments: Arguments, use_reentrant: bool | None) -> Any:
        inputs, self._outline = take_tensors(arguments, open_objects=False)
        self._random = RandomState.around(inputs)
        if not use_reentrant:
            result = self._run_non_reentrant(arguments, inputs, may_switch=use_reentrant is None)
        elif any(tensor.requires_grad for tensor in inputs) or self._has_trainable_weights():
            result = self._run_reentrant(lambda: self._first_pass(arguments), inputs)
        else:
            return self._first_pass(arguments)  # A reentrant result would require a gradient that nothing can take.
        if has_changed(arguments, inputs, self._outline):
            _differences.changed_arguments()
        _differences.check_detached(self._modules[0], _values(arguments), result, self._offload)
        return result

    def _run_non_reentrant(self, arguments: Arguments, inputs: list[torch.Tensor], may_switch: bool) -> Any:
        name, kept_elsewhere = type(self._modules[0]).__name__, False

        def first() -> Any:
            nonlocal kept_elsewhere
            with explain_mismatch(_differences.ANOTHER_BRANCH.format(name)):
                if not self._audit:
                    return self._first_pass(arguments)
                result, kept_elsewhere = _survivors.run_and_look(lambda: self._first_pass(arguments), self._attributes)
                return result

        before, questions, writes = Attributes(self._modules), current.questions, _writes_to_constants(inputs)
        carried = _carried_by(arguments)
        # Stopping early would skip the end of the forward, and hide a second pass that saves more than the first.
        with torch.utils.checkpoint.set_checkpoint_early_stop(False):
            result = self._checkpoint(first, self._recompute_in_graph, inputs, use_reentrant=False)
        after = Attributes(self._modules)
        if after.tensors and (stored := after.stored_since(before)):
            _differences.stored_tensors(stored)
        elif _carried_by(arguments).keys() - carried.keys():
            _differences.stored_tensors(["A tensor in one of the arguments"])
        elif kept_elsewhere:
            _differences.stored_tensors([f"A tensor that {name} leaves with a hook or in a global"])

        # torch's non-reentrant form needs both passes to do the same. These are signs that they will not.
        asked_for_the_pass = current.questions != questions
        changed_an_input = _writes_to_constants(inputs) != writes
        if may_switch and (asked_for_the_pass or changed_an_input or after.flipped_since(before)):
            outputs, outline = take_tensors(result)
            if any(output.requires_grad for output in outputs):
                self._made_reentrant = True
                return self._run_reentrant(lambda: put_tensors([out.detach() for out in outputs], outline), inputs)
        if isinstance(result, tuple | list):
            _differences.check_nested(result, take_tensors(result)[0])
        return join_outputs(result, inputs)

    def _run_reentrant(self, compute: Callable[[], Any], inputs: list[torch.Tensor]) -> Any:
        outline = None

        def first() -> tuple[torch.Tensor, ...]:
            nonlocal outline
            outputs, outline = take_tensors(compute())
            return tuple(outputs)

        def second(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            return tuple(take_tensors(self._second_pass(tensors, recomputing=True))[0])

        # Without an input that requires a gradient, torch would give the weights none.
        if not any(tensor.requires_grad for tensor in inputs):
            inputs = [*inputs, torch.empty(0, requires_grad=True)]
        outputs = self._checkpoint(first, second, inputs, use_reentrant=True)
        result = put_tensors(outputs, outline)
        _differences.check_nested(result, outputs)
        return result

    def _checkpoint(
        self,
        first: Callable[[], Any],
        second: Callable[[Sequence[torch.Tensor]], Any],
        inputs: list[torch.Tensor],
        use_reentrant: bool,
    ) -> Any:
        # The first pass gets the caller's own containers, so that what it adds to them is seen outside.
        self._first = first
        passes = functools.partial(self._next_pass, second)
        with offloading() if self._offload else _NOTHING:
            return torch.utils.checkpoint.checkpoint(
                passes, *inputs, use_reentrant=use_reentrant, preserve_rng_state=False
            )

    def _next_pass(self, second: Callable[[Sequence[torch.Tensor]], Any], *tensors: torch.Tensor) -> Any:
        first, self._first = self._first, None
        return first() if first else second(tensors)

    def _first_pass(self, arguments: Arguments) -> Any:
        outside, current.first = current.first, True
        try:
            return self._forward(*arguments[0], **arguments[1])
        finally:
            current.first = outside

    def _recompute_in_graph(self, tensors: Sequence[torch.Tensor]) -> None:
        # After a switch, only a tensor stored on the module still leads here, and it needs the first pass's branch.
        self._second_pass(tensors, recomputing=not self._made_reentrant)

    def _second_pass(self, tensors: Sequence[torch.Tensor], recomputing: bool) -> Any:
        CheckpointCall.recomputations += 1
        if self.on_recompute:
            self.on_recompute()
        args, kwargs = put_tensors(tensors, self._outline)
        outside, random_outside = (current.first, current.second, current.disabled), RandomState(self._random.devices)
        current.first, current.second, current.disabled = not recomputing, recomputing, False
        self._random.restore()
        try:
            with statistics_kept(self.norms) if self.norms else _NOTHING:
                return self._forward(*args, **kwargs)
        finally:
            random_outside.restore()
            current.first, current.second, current.disabled = outside

    def _attributes(self) -> list[torch.Tensor]:
        return [tensor for _, _, tensor in Attributes(self._modules).tensors.values()]

    def _has_trainable_weights(self) -> bool:
        # Inside a flattened unit the weights are plain attributes.
        parameters = self._modules[0].parameters()
        return any(parameter.requires_grad for parameter in parameters) or bool(Attributes(self._modules).tensors)


def _values(arguments: Arguments) -> tuple[Any, ...]:
    return (*arguments[0], *arguments[1].values())


def _carried_by(arguments: Arguments) -> dict[int, torch.Tensor]:
    """The tensors with a graph inside those arguments to which a forward could add more."""
    holders = [value for value in _values(arguments) if not isinstance(value, torch.Tensor)]
    tensors = take_tensors(holders)[0] if holders else []
    return {id(tensor): tensor for tensor in tensors if tensor.grad_fn is not None}


def _writes_to_constants(inputs: list[torch.Tensor]) -> list[int]:
    return [times_written(tensor) for tensor in inputs if not tensor.requires_grad]
