"""Every private name of torch that the probe relies on."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .patching import Function, around, change_arguments

# Attributes under which torch's wrappers hold the user's module.
WRAPPED_ATTRIBUTES = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}
SLOW_IMPORT = "torch._dynamo"  # The first optimizer imports it.


class FlatSlice(NamedTuple):
    """The part of one original parameter that a rank holds in a flat shard."""

    owners: list[tuple[torch.nn.Module, str]]
    shape: torch.Size
    start: int
    holder: torch.Tensor  # The parameter that an optimizer would be given.
    within_holder: slice
    holder_size: int


def fsdp1_slices(unit: Any) -> Iterator[FlatSlice]:
    if (handle := unit._handle) is None:
        return
    flat = handle.flat_param
    for index, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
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
        yield FlatSlice(owners, flat._shapes[index], shard.intra_param_start_idx or 0, *place)


def resting_shard(holder: torch.Tensor) -> torch.Tensor:
    """FSDP1's own shard, even while the flat parameter is gathered."""
    return getattr(holder, "_local_shard", holder)


def dtensor_corner(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor starts, in each dimension."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]


def around_backward_engine(function: Function) -> None:
    """`backward()` and `autograd.grad()` both end here, after any TorchFunctionMode has been left."""
    around(torch.autograd, "_engine_run_backward")(function)


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def map_default_devices(to_cpu: Callable[[Any], Any]) -> None:
    from torch.utils._device import DeviceContext

    change_arguments(DeviceContext, "__init__", device=to_cpu)
    torch._C._get_accelerator = lambda check=False: torch.device("cpu")  # A CUDA build names CUDA even with no GPU.


def replace_reduce_scatter_base(function: Function) -> None:
    dist._reduce_scatter_base = function  # type: ignore[attr-defined]
