"""Every private name of torch that the probe relies on, and every name that its older releases lack."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from .patching import Function, around, change_arguments

RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])
# Attributes under which torch's wrappers hold the user's module.
WRAPPED_ATTRIBUTES = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}
# Ranks would import these as they go: the first optimizer imports the first.
SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.optim"]

if TYPE_CHECKING or RELEASE >= (2, 5):
    from torch.distributed.tensor import DTensor as DTensor
else:
    DTensor = type("DTensor", (), {})
GradScaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)


class FlatSlice(NamedTuple):
    """The part of one original parameter that a rank holds in a flat shard."""

    owners: list[tuple[torch.nn.Module, str]]
    shape: torch.Size
    start: int
    holder: torch.Tensor  # The parameter that an optimizer would be given.
    within_holder: slice
    holder_size: int
    strides: tuple[int, ...] = ()  # FSDP1 flattens a channels_last weight in the order of its memory.


def fsdp1_slices(unit: Any) -> Iterator[FlatSlice]:
    if (handle := unit._handle) is None:
        return
    flat = handle.flat_param
    for index, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos)):
        owners = [(info.module, info.param_name)]
        owners += [
            (tie.module, tie.param_name)
            for tie in flat._shared_param_infos
            if (tie.prim_module, tie.prim_param_name) == owners[0]
        ]
        size, offset = shard.numel_in_shard or 0, shard.offset_in_shard or 0
        if flat._params is None:
            place = (flat, slice(offset, offset + size), flat._sharded_size.numel())
        else:
            place = (flat._params[index], slice(0, size), size)
        is_permuted = hasattr(flat, "_contiguities") and not flat._contiguities[index]
        strides = flat._strides[index] if is_permuted else ()
        yield FlatSlice(owners, flat._shapes[index], shard.intra_param_start_idx or 0, *place, strides)


def resting_shard(holder: torch.Tensor) -> torch.Tensor:
    """FSDP1's own shard, even while the flat parameter is gathered."""
    return getattr(holder, "_local_shard", holder)


def dtensor_corner(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor starts, in each dimension."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]


def fsdp2_gathered(module: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """After a forward with no backward, a root keeps gathered parameters. Each comes with the shard that trains."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = vars(module._get_fsdp_state())
    for group in filter(None, state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]):
        for parameter in group.fsdp_params:
            if hasattr(parameter, "_unsharded_param"):
                yield parameter._unsharded_param, parameter.sharded_param


def own_parameters(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(name, value) for name, value in module._parameters.items() if value is not None]


def own_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(name, value) for name, value in module._buffers.items() if value is not None]


def storage_size(tensor: torch.Tensor) -> int:
    return int((tensor.untyped_storage() if RELEASE >= (2, 0) else tensor.storage()).size())


def group_ranks(group: Any) -> list[int]:
    if RELEASE >= (2, 0):
        return dist.get_process_group_ranks(group)
    return list(dist.distributed_c10d._pg_group_ranks[group])


def group_of_sharded_tensor(tensor: Any) -> Any:
    return tensor._process_group


def load_record(file: Path) -> Any:
    return torch.load(file, mmap=True, weights_only=True) if RELEASE >= (2, 1) else torch.load(file)


def autocast_dtypes() -> list[torch.dtype]:
    """Of the devices on which it is on."""
    if RELEASE >= (2, 4):
        return [torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    dtypes = [torch.get_autocast_cpu_dtype()] if torch.is_autocast_cpu_enabled() else []
    return [*dtypes, torch.get_autocast_gpu_dtype()] if torch.is_autocast_enabled() else dtypes


def around_backward_engine(function: Function) -> None:
    """`backward()` and `autograd.grad()` both end here, after any TorchFunctionMode has been left."""
    if hasattr(torch.autograd, "_engine_run_backward"):
        around(torch.autograd, "_engine_run_backward")(function)
        return
    variable: Any = torch.autograd.Variable
    engine = variable._execution_engine
    variable._execution_engine = types.SimpleNamespace(
        run_backward=functools.partial(function, engine.run_backward),
        queue_callback=engine.queue_callback,
        is_checkpoint_valid=engine.is_checkpoint_valid,
    )


def around_custom_functions(function: Function) -> None:
    """Like `around`, for the `apply` of every autograd.Function. In old releases only its compiled base has one."""
    base: Any = torch.autograd.Function
    original = inspect.getattr_static(base, "apply")

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return function(original.__get__(None, cls), *args, **kwargs)

    base.apply = classmethod(apply)


def function_mode(mode: Any) -> Any:
    """A context in which that class of TorchFunctionMode holds."""
    return mode() if RELEASE >= (1, 13) else mode.push()


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def checkpoint_arguments(frame: types.FrameType) -> Any:
    """The positional arguments of the checkpointed function, if this is a frame of torch's checkpoint."""
    return frame.f_locals.get("args") if frame.f_globals.get("__name__") == "torch.utils.checkpoint" else None


def before_distributed_save(note: Callable[[Any, Any, bool], None]) -> None:
    """`note` gets the state, the folder, and whether all ranks take part."""
    saver = sys.modules["torch.distributed.checkpoint.state_dict_saver"]
    name = "_save_state_dict" if hasattr(saver, "_save_state_dict") else "save_state_dict"
    signature = inspect.signature(getattr(saver, name))

    @around(saver, name)
    def save(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        note(given["state_dict"], getattr(given["storage_writer"], "path", None), not given.get("no_dist"))
        return original(*args, **kwargs)

    def save_at_once(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Or its thread would record it at whichever step the script has reached by then."""
        response: Any = original(*args, **kwargs)
        future: Any = getattr(response, "upload_completion", response)
        future.result()
        return response

    if hasattr(saver, "async_save"):
        around(saver, "async_save")(save_at_once)


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def map_default_devices(to_cpu: Callable[[Any], Any]) -> None:
    with contextlib.suppress(ImportError):
        change_arguments(importlib.import_module("torch.utils._device").DeviceContext, "__init__", device=to_cpu)
    torch._C._get_accelerator = lambda check=False: torch.device("cpu")  # A CUDA build names CUDA even with no GPU.
    vars(torch._C)["_cuda_clearCublasWorkspaces"] = lambda: None  # Lightning calls it.


def replace_reduce_scatter_base(function: Function) -> None:
    dist._reduce_scatter_base = function  # type: ignore[attr-defined]
