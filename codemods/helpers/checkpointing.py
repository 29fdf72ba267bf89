"""fairscale's `checkpoint_wrapper`, on torch's reentrant checkpoint.

A project gets the options and the flags of the passes only if it uses them: see OPTIONAL in editing/helpers.py.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from fs_compat.nn.checkpoint._passes import enable_checkpointing, enable_recomputing, is_checkpointing_disabled

_Module = TypeVar("_Module", bound=nn.Module)
_NO_GRADIENT = "Tensors nested in the result of a checkpoint get no gradient."


def checkpoint_wrapper(
    module: _Module,
    offload_to_cpu: bool = False,
    maintain_forward_counter: bool = False,
) -> _Module:
    """Change `module` in place, to recompute its activations in backward."""
    method = type(module).forward, _ModuleReference(module)
    module.forward = partial(_checkpointed_forward, *method, offload_to_cpu)
    return module


class _ModuleReference(weakref.ref):  # type: ignore[type-arg]
    """Weak, so that the module is freed at once. A copy leads to the copy."""

    def __reduce__(self) -> Any:
        return type(self), (self(),)


def _checkpointed_forward(
    function: Any,
    reference: Any,
    offload_to_cpu: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    module, inputs = reference(), [*args, *kwargs.values()]
    forward = partial(function, module)
    if is_checkpointing_disabled():
        return forward(*args, **kwargs)
    if not torch.is_grad_enabled() or not _needs_gradient(module, inputs):
        return forward(*args, **kwargs)

    # torch keeps `run` until backward, so it must hold no input or output.
    count, keywords = len(args), list(kwargs)
    others = {i: v for i, v in enumerate(inputs) if not torch.is_tensor(v)}
    tensors = [None if i in others else v for i, v in enumerate(inputs)]
    results, passes = [], 0

    def run(_: Any, *given: Any) -> Any:
        nonlocal passes
        passes += 1  # This side effect also keeps torch.compile out.
        values = [others.get(i, tensor) for i, tensor in enumerate(given)]
        named = {key: values[i] for i, key in enumerate(keywords, count)}
        with _marking_the_pass(passes):
            result = forward(*values[:count], **named)
        if passes == 1:
            results.append(result)
        if isinstance(result, (tuple, list)):
            nested = [item for item in result if not torch.is_tensor(item)]
            if passes > 1 and _any_trains(_tensors_in(nested)):
                warnings.warn(_NO_GRADIENT, stacklevel=1)
            return tuple(result)
        if torch.is_tensor(result):
            return result
        # Any other result goes through torch as its tensors, and is rebuilt.
        found = _tensors_in(result)
        return tuple(found if passes > 1 else map(torch.detach, found))

    # With this input, torch gives the weights their gradients whatever the
    # other inputs are, and replays the random numbers of the current GPU.
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    anchor = torch.empty(0, device=device, requires_grad=True)
    with _statistics_paused(module), _offloading(offload_to_cpu, tensors):
        outputs = torch_checkpoint(run, anchor, *tensors, use_reentrant=True)
    result = results.pop()
    if torch.is_tensor(result) or isinstance(result, list):
        return outputs
    if isinstance(result, tuple):
        return getattr(result, "_make", type(result))(outputs)
    old = _tensors_in(result)
    return deepcopy(result, {id(old[i]): new for i, new in enumerate(outputs)})


def _any_trains(values: Iterable[Any]) -> bool:
    return any(torch.is_tensor(v) and v.requires_grad for v in values)


def _needs_gradient(module: nn.Module, inputs: list[Any]) -> bool:
    if _any_trains(inputs) or _any_trains(module.parameters()):
        return True
    # Inside a flattened FSDP unit, the weights are plain attributes.
    return any(_any_trains(vars(part).values()) for part in module.modules())


def _tensors_in(value: Any) -> list[torch.Tensor]:
    queue, seen = [value], {}
    for item in queue:
        if id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, (tuple, list)):
                queue += item
            elif isinstance(item, dict):
                queue += item.values()
            elif not torch.is_tensor(item):
                queue += getattr(item, "__dict__", {}).values()
    return [item for item in seen.values() if torch.is_tensor(item)]


@contextmanager
def _statistics_paused(module: nn.Module) -> Iterator[None]:
    """BatchNorm runs twice, and moves its statistics only the second time."""
    paused = []
    for part in module.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            opts_out = hasattr(part, "disable_patch_batchnorm")
            if part.track_running_stats and not opts_out:
                part.track_running_stats = False
                paused.append(part)
    try:
        yield
    finally:
        for part in paused:
            part.track_running_stats = True


def _offloading(is_on: bool, inputs: list[Any]) -> AbstractContextManager[Any]:
    if not is_on:
        return nullcontext()
    # Pinning lets the copies overlap with other work, but loses strides, on
    # which the recomputed dropout masks depend.
    tensors = [value for value in inputs if value is not None]
    is_dense = all(not t.is_sparse and t.is_contiguous() for t in tensors)
    return save_on_cpu(pin_memory=is_dense)


def _marking_the_pass(number: int) -> AbstractContextManager[None]:
    return enable_checkpointing() if number == 1 else enable_recomputing()
