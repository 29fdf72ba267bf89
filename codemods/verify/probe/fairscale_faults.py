"""Notice when the original run meets one of fairscale's own faults. Then a right migration must differ from it."""

from __future__ import annotations

import dataclasses
import importlib
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from . import torch_private
from .imports import project_place
from .journal import Journal
from .patching import Function, around
from .protocol import Job


def watch_warnings(job: Job, journal: Journal) -> None:
    """fs_compat knows where it is right and fairscale was not. `watch` serves a rewrite that does not use it."""

    @around(sys.modules["fs_compat._messages"], "warn_once")
    def warn(warn_once: Function, message: str) -> None:
        if "will differ" in message:
            journal.write_once("runtime_warning", text=message, place=project_place(job, sys._getframe()))
        warn_once(message)


def watch(job: Job, journal: Journal) -> None:
    def report(text: str, of_precision: bool = False) -> None:
        place = project_place(job, sys._getframe())
        journal.write_once("fairscale_fault", text=text, place=place, of_precision=of_precision)

    checkpointing = importlib.import_module("fairscale.nn.checkpoint.checkpoint_activations")
    parallel = importlib.import_module("fairscale.nn.data_parallel")
    flattened: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()

    @around(checkpointing, "_checkpointed_forward")
    def checkpointed(
        run: Function, forward: Function, reference: Any, offload: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        def watched_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            before = _plain_tensors(module)
            output = forward(module, *args, **kwargs)
            if torch.is_grad_enabled() and checkpointing.is_recomputing():
                for fault in _faults_of_forward(module, before, output):
                    report(fault)
            elif isinstance(output, Mapping) and checkpointing.thread_local.is_checkpointing:
                report(f"{_checkpointed(module)} returns a dict, and fairscale hands back only its keys.")
            return output

        for fault in _faults_of_call(reference(), [*args, *kwargs.values()]):
            report(fault)
        if torch.is_grad_enabled() and torch.bfloat16 in torch_private.autocast_dtypes():
            fault = "runs under bfloat16 autocast, and fairscale recomputes it in float16."
            report(f"{_checkpointed(reference())} {fault}", of_precision=True)
        output = run(watched_forward, reference, offload, *args, **kwargs)
        is_cut_off = torch.is_grad_enabled() and not any(tensor.requires_grad for tensor in _tensors(output))
        if is_cut_off and any(view.requires_grad for view in _plain_tensors(reference(), views=True).values()):
            report(
                f"{_checkpointed(reference())} is part of a flattened unit and its inputs need no gradient, "
                "so fairscale never trains it."
            )
        return output

    @around(nn.Module, "__setstate__")
    def copied(set_state: Function, module: nn.Module, state: dict[str, Any]) -> None:
        set_state(module, state)
        if getattr(state.get("forward"), "func", None) is checkpointing._checkpointed_forward:
            report(f"{_checkpointed(module)} is copied, and on fairscale the copy runs the first one's weights.")

    @around(parallel.FullyShardedDataParallel, "__init__")
    def sharded(init: Function, unit: Any, /, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        own = {name: value for name, value in module.named_parameters() if not hasattr(value, "_is_sharded")}
        for name, parameter in own.items():
            if flattened.get(id(parameter)) is parameter:
                report(f"{name} is tied to a weight in another FSDP unit, and fairscale silently unties them.")
            flattened[id(parameter)] = parameter
        init(unit, module, *args, **kwargs)

    @around(parallel.FullyShardedDataParallel, "forward")
    def root_forward(forward: Function, unit: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(unit, *args, **kwargs)
        cast = [tensor for tensor in _tensors([args, kwargs]) if tensor.dtype == torch.float32]
        if not (unit._is_root and unit.mixed_precision):
            return output
        if any(tensor.requires_grad for tensor in cast):
            report("Under mixed precision fairscale passes no gradient back through the inputs of the root FSDP unit.")
        dtype = unit.compute_dtype
        if dtype != torch.float16 and any(_is_changed_by_float16(tensor, dtype) for tensor in cast):
            report(f"fairscale rounds the model's inputs to float16, though it computes in {dtype}.", of_precision=True)
        return output

    @around(parallel.ShardedDataParallel, "forward")
    def bucketed(forward: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        small = zip(wrapper._trainable_params, wrapper._should_bucket_grad)
        if wrapper._use_buckets and any(is_bucketed and parameter.grad is None for parameter, is_bucketed in small):
            report(
                "zero_grad() detaches gradients from the buckets of fairscale's ShardedDataParallel, which then never "
                "averages them. With reduce_buffer_size=0 it does."
            )
        return forward(wrapper, *args, **kwargs)

    @around(parallel.ShardedDataParallel, "_flush_reduce_calls")
    def finished(flush: Function, wrapper: Any) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        if any(wrapper._grad_to_be_reduced) and any(frame.f_globals is vars(checkpointing) for frame in frames):
            report(
                "The last trainable layer is checkpointed, so fairscale's ShardedDataParallel finishes its reduction "
                "too early, with results that vary."
            )
        flush(wrapper)


def _is_changed_by_float16(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    values = tensor.detach().cpu()
    return not values.half().to(dtype).equal(values.to(dtype))


def _checkpointed(module: nn.Module) -> str:
    return f"A checkpointed {type(module).__name__}"


def _faults_of_call(module: Any, arguments: list[Any]) -> Iterator[str]:
    if module is None:
        return
    if not torch.is_grad_enabled():
        in_checkpoint = sys.modules["fairscale.nn.checkpoint.checkpoint_activations"].thread_local.is_checkpointing
        if not in_checkpoint and any(
            m.training and "running_mean" in dict(m.named_buffers()) for m in module.modules()
        ):
            yield f"{_checkpointed(module)} runs with no backward pass, so fairscale never updates its BatchNorm."
        return
    if any(tensor.requires_grad for tensor in _nested_tensors(arguments)):
        yield f"{_checkpointed(module)} is given tensors inside a container, whose gradients fairscale can lose."


def _faults_of_forward(module: nn.Module, before: dict[str, torch.Tensor], output: Any) -> Iterator[str]:
    if any(tensor.requires_grad for tensor in _nested_tensors(output if isinstance(output, tuple) else [output])):
        yield f"{_checkpointed(module)} returns tensors inside a container, and fairscale loses their gradients."
    for name, tensor in _plain_tensors(module).items():
        if tensor.requires_grad and before.get(name) is not tensor:
            yield f"{_checkpointed(module)} stores a tensor in .{name}, to which fairscale gives no gradient."


def _plain_tensors(module: nn.Module, views: bool = False) -> dict[str, torch.Tensor]:
    """The tensors in ordinary attributes: either the views that FSDP sets in place of parameters, or the others."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, inner in module.named_modules()
        for name, value in vars(inner).items()
        if isinstance(value, torch.Tensor) and isinstance(torch_private.viewed_tensor(value), nn.Parameter) == views
    }


def _nested_tensors(values: Any) -> Iterator[torch.Tensor]:
    return _tensors([value for value in values if not isinstance(value, torch.Tensor)])


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        value = vars(value)
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
