"""Activation checkpointing that changes a module in place, on `torch.utils.checkpoint.checkpoint`."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import nn

from fs_compat._messages import warn_once
from fs_compat._torch.recomputation import COMPILER_UPDATES_STATISTICS_ONCE, in_backward
from fs_compat.nn._exports import lazy_exports
from fs_compat.nn.checkpoint import _differences
from fs_compat.nn.checkpoint._call import CheckpointCall
from fs_compat.nn.checkpoint._environment import autocast, get_rng_state, is_autocast_enabled, set_rng_state
from fs_compat.nn.checkpoint._outputs import join_outputs
from fs_compat.nn.checkpoint._passes import (
    current,
    disable_checkpointing,
    enable_checkpointing,
    enable_recomputing,
    is_checkpointing,
    is_checkpointing_disabled,
    is_recomputing,
)
from fs_compat.nn.checkpoint._side_effects import norms_with_statistics, statistics_kept

__all__ = [
    "autocast",
    "checkpoint_wrapper",
    "disable_checkpointing",
    "enable_checkpointing",
    "enable_recomputing",
    "get_rng_state",
    "is_autocast_enabled",
    "is_checkpointing",
    "is_checkpointing_disabled",
    "is_recomputing",
    "set_rng_state",
]

_Module = TypeVar("_Module", bound=nn.Module)

# Autograd keeps only the input of these, which is what a checkpoint would keep: recomputing them frees nothing.
_KEEP_ONLY_THEIR_INPUT = frozenset(
    {nn.CELU, nn.ELU, nn.GELU, nn.Hardshrink, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh}
    | {nn.LeakyReLU, nn.Mish, nn.ReLU6, nn.SELU, nn.SiLU, nn.Softplus, nn.Softshrink}
)


def checkpoint_wrapper(
    module: _Module,
    offload_to_cpu: bool = False,
    maintain_forward_counter: bool = False,
    *,
    use_reentrant: bool | None = None,
) -> _Module:
    """Make `module` keep only its inputs, and recompute the rest during backward. Return the same module.

    Args:
        offload_to_cpu: Keep the inputs in the CPU's memory.
        maintain_forward_counter: An option of fairscale 0.3.7 to 0.4.0, which is no longer needed.
        use_reentrant: True for fairscale's form of checkpointing, and False for the one that torch recommends.
            By default a call is non-reentrant, unless it shows that its recomputation may take another branch.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"checkpoint_wrapper takes an nn.Module, not {type(module).__name__!r}."
            " For a function, use torch.utils.checkpoint.checkpoint."
        )
    if maintain_forward_counter:
        warn_once("maintain_forward_counter has no effect: a checkpointed module may run many times without it.")
    assigned = vars(module).get("forward")
    if isinstance(assigned, _CheckpointedForward):
        assigned = assigned.assigned
    elif assigned is not None:
        _differences.own_forward(module)
    module.forward = _CheckpointedForward(module, assigned, offload_to_cpu, use_reentrant)
    return module


class _CheckpointedForward:
    """Stands in the module's `forward` attribute. Pickles name this class and its arguments."""

    def __init__(
        self, module: nn.Module, assigned: Callable[..., Any] | None, offload: bool, use_reentrant: bool | None
    ) -> None:
        self._module = weakref.ref(module)  # A cycle would keep the weights alive until the next garbage collection.
        self.assigned = assigned
        self._offload = offload
        self._use_reentrant = use_reentrant
        self._nothing_to_free = type(module) in _KEEP_ONLY_THEIR_INPUT and assigned is None and not offload
        self._is_relu = type(module) is nn.ReLU and assigned is None and not offload
        self._awaits_backward = False
        self._calls = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, forward = self._unwrapped()
        if self._nothing_to_free and not getattr(module, "inplace", False):
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            if not torch.is_grad_enabled() or current.disabled:
                return forward(*args, **kwargs)
            if self._offload or self._use_reentrant or not _can_be_traced(module):
                return torch.compiler.disable(self._run)(module, forward, args, kwargs)
            return _run_traced(module, forward, args, kwargs)
        if self._is_relu and not module.inplace and torch.is_grad_enabled():
            return _relu_that_keeps_its_input(*args, **kwargs)
        return self._run(module, forward, args, kwargs)

    def _run(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not torch.is_grad_enabled():
            if module.training and not current.first and norms_with_statistics(list(module.modules())):
                _differences.statistics_without_backward()
            return forward(*args, **kwargs)
        if current.disabled:
            return forward(*args, **kwargs)
        _differences.check_autocast()
        if current.calls is not None:
            current.calls.append(module)
        call = CheckpointCall(module, forward, self._offload, self._is_due_for_audit())
        if call.norms and not current.second:
            _differences.check_norms(call.norms)
            if self._awaits_backward:
                _differences.statistics_without_backward()
            self._awaits_backward = not current.first  # An outer checkpoint watches for both.
            call.on_recompute = self._note_backward
        return call.run((args, kwargs), self._use_reentrant)

    def _is_due_for_audit(self) -> bool:
        """The search for tensors that a forward leaves behind is slow, so only calls 1, 2, 4, 8 and so on make it."""
        if in_backward():
            return False
        self._calls += 1
        return self._calls.bit_count() == 1

    def _note_backward(self) -> None:
        self._awaits_backward = False

    def _unwrapped(self) -> tuple[nn.Module, Callable[..., Any]]:
        module = self._module()
        if module is None:
            raise RuntimeError("This checkpointed module has been freed. Keep the module, not only its `forward`.")
        return module, self.assigned or functools.partial(type(module).forward, module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._unwrapped()[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._unwrapped()[0], self.assigned, self._offload, self._use_reentrant)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = self._unwrapped()[0]
        if next(module.parameters(), None) is not None or next(module.buffers(), None) is not None:
            _differences.deep_copy()
        return type(self)(*copy.deepcopy(self.__reduce__()[1], memo))


def _relu_that_keeps_its_input(input: torch.Tensor) -> torch.Tensor:
    return nn.functional.threshold(input, 0, 0)  # Of relu itself, autograd keeps the output.


def _can_be_traced(module: nn.Module) -> bool:
    return COMPILER_UPDATES_STATISTICS_ONCE or not norms_with_statistics(list(module.modules()))


def _run_traced(module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    passes: list[None] = []

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        # After a graph break inside the module, torch runs the whole checkpoint eagerly.
        passes.append(None)
        if len(passes) == 1:
            with enable_checkpointing():
                return forward(*args, **kwargs)
        with enable_recomputing(), statistics_kept(norms_with_statistics(list(module.modules()))):
            return forward(*args, **kwargs)

    return join_outputs(torch.utils.checkpoint.checkpoint(run, args, kwargs, use_reentrant=False), ())


__getattr__, __dir__ = lazy_exports(__name__, __all__)
