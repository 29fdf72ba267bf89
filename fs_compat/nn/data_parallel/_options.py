"""Check a unit's options, fill in their defaults, and turn them into an engine's settings."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from fs_compat._engines.protocol import Settings
from fs_compat._messages import warn_once
from fs_compat._tables.options import BY_NAME, FSDP_OPTIONS
from fs_compat.nn.data_parallel._process_groups import Group, live_group

CPU = torch.device("cpu")
# Setting one of these attributes rebuilds the engine.
ENGINE_ATTRIBUTES = {option.name for option in FSDP_OPTIONS if option.reaches_engine} | {"gradient_postdivide_factor"}


class Options:
    """As in fairscale, every option is an attribute of the unit, and may be set later. These are read back."""

    process_group: Any
    rank: int
    world_size: int
    reshard_after_forward: bool
    disable_reshard_on_root: bool
    mixed_precision: bool
    fp32_reduce_scatter: bool
    flatten_parameters: bool
    move_params_to_cpu: bool
    compute_dtype: torch.dtype
    buffer_dtype: torch.dtype | None
    compute_device: torch.device
    no_broadcast_optim_state: bool
    clear_autocast_cache: bool
    force_input_to_fp32: bool
    verbose: bool
    state_dict_on_rank_0_only: bool
    gradient_predivide_factor: float
    gradient_postdivide_factor: float
    allow_reset_parameters: bool


def check_options(given: Mapping[str, Any], world_size: int) -> None:
    if given["fp32_reduce_scatter"] and not given["mixed_precision"]:
        raise ValueError("fp32_reduce_scatter=True needs mixed_precision=True. Set both, or neither.")
    for name in ("compute_dtype", "buffer_dtype"):
        is_floating_point = isinstance(given[name], torch.dtype) and given[name].is_floating_point
        if given[name] is not None and not is_floating_point:
            raise TypeError(f"{name} must be a floating-point torch.dtype, not {given[name]!r}")
    reducer = given["process_group_reduce_scatter"]
    if not hasattr(reducer, "rank") and reducer not in ("default", "reduce_scatter"):
        raise TypeError(f"process_group_reduce_scatter must be a process group or a ProcessGroupName, not {reducer!r}")
    _warn_of_ignored_options(given, world_size)


def _warn_of_ignored_options(given: Mapping[str, Any], world_size: int) -> None:
    """Only a value that would have changed something in fairscale is worth a warning."""
    reducer = given["process_group_reduce_scatter"]
    has_second_group = hasattr(reducer, "rank") and reducer is not given["process_group"]
    offloads = bool(given["move_params_to_cpu"] or given["cpu_offload"])
    would_have_mattered = {
        "process_group_reduce_scatter": world_size > 1 and has_second_group,
        "move_grads_to_cpu": given["move_grads_to_cpu"] not in (None, offloads),
        "bucket_cap_mb": world_size > 1 and _is_tuned_bucket_size(given["bucket_cap_mb"]),
        "offload_config": getattr(given["offload_config"], "offload_type", None) is not None,
    }
    for option in FSDP_OPTIONS:
        if not option.has_effect and would_have_mattered[option.name]:
            warn_once(f"FullyShardedDataParallel's {option.name} has no effect: {option.remark}.")


def _is_tuned_bucket_size(megabytes: float) -> bool:
    return megabytes > 0 and megabytes != BY_NAME["bucket_cap_mb"].default  # Zero asks for no buckets, as here.


def check_dtypes(named: Mapping[str, torch.Tensor], mixed: bool, compute_dtype: torch.dtype | None) -> torch.dtype:
    """Return the one dtype of a new unit's parameters."""
    if not named:
        return torch.float32 if mixed or compute_dtype is None else compute_dtype
    examples = {parameter.dtype: name for name, parameter in named.items()}
    found = " and ".join(f"{name!r} is {dtype}" for dtype, name in examples.items())
    dtype, *others = examples
    if others or not dtype.is_floating_point:
        raise ValueError(
            f"A unit's parameters must share one floating-point dtype, but {found}. Cast them, or wrap them separately."
        )
    if mixed and dtype != torch.float32:
        raise ValueError(f"mixed_precision=True keeps float32 weights, but {found}. Drop the option, or the cast.")
    # A float32 module may still be cast to bfloat16 after it is wrapped.
    may_be_cast_later = dtype == torch.float32 and compute_dtype != torch.float16
    if not mixed and compute_dtype not in (None, dtype) and not may_be_cast_later:
        raise ValueError(f"compute_dtype={compute_dtype}, but {found}. Cast the module, or set mixed_precision=True.")
    return dtype


def with_defaults(given: Mapping[str, Any], group: Group, dtype: torch.dtype) -> dict[str, Any]:
    """The attributes of a new unit, whose parameters are of this dtype."""
    options = {**given, "process_group": group, "rank": group.rank(), "world_size": group.size()}
    if isinstance(given["process_group_reduce_scatter"], str):
        options["process_group_reduce_scatter"] = group

    cpu_offload = options.pop("cpu_offload")  # The older name.
    options["move_params_to_cpu"] = given["move_params_to_cpu"] or cpu_offload
    if given["move_grads_to_cpu"] is None:
        options["move_grads_to_cpu"] = options["move_params_to_cpu"]

    if given["compute_dtype"] is None:
        options["compute_dtype"] = torch.float16 if given["mixed_precision"] else dtype
    # A module that was cast before wrapping keeps its buffers as they are.
    if given["buffer_dtype"] is None and (given["compute_dtype"] is not None or dtype == torch.float32):
        options["buffer_dtype"] = options["compute_dtype"]

    predivide = given["gradient_predivide_factor"] or _default_predivide(group.size())
    options["gradient_predivide_factor"] = predivide
    options["gradient_postdivide_factor"] = group.size() / predivide
    return options


def _default_predivide(world_size: int) -> float:
    """About the square root, so that float16 gradients neither overflow in the sum nor vanish before it."""
    factor = 1
    while factor**2 < world_size and world_size % factor == 0:
        factor *= 2
    return float(factor)


def choose_device(asked: torch.device | str | None, parameters: Iterable[torch.Tensor], group: object) -> torch.device:
    """Where a unit computes."""
    placed = _first_gpu(parameters)
    if asked is None:
        return placed or _default_device(group)
    device = torch.device(asked)
    if device.type == "cpu":
        return CPU
    if device.index is None and placed is not None and placed.type == device.type:
        return placed
    return device


def _first_gpu(parameters: Iterable[torch.Tensor]) -> torch.device | None:
    for parameter in parameters:
        if parameter.device.type not in ("cpu", "meta"):
            return parameter.device
    return None


def _default_device(group: object) -> torch.device:
    """The CPU is chosen only if the machine or the group has no GPU, since `.cuda()` may come after wrapping."""
    is_gloo = isinstance(group, dist.ProcessGroup) and dist.get_backend(group) in ("gloo", "cpu:gloo")
    if torch.cuda.is_available() and not is_gloo:
        return torch.device("cuda")
    return CPU


def settings_of(unit: Options, engine: str, shard_dtype: torch.dtype | None) -> Settings:
    """`shard_dtype` is None for a unit without parameters."""
    device = unit.compute_device
    if device.type != "cpu" and device.index is None:
        device = torch.device(device.type, torch.get_device_module(device).current_device())
    if unit.move_params_to_cpu and device == CPU and torch.cuda.is_available():
        warn_once("This offloaded unit computes on the CPU. To use the GPU, pass compute_device or an NCCL group.")
    compute_dtype = reduce_dtype = _dtype_to_cast_to(unit, shard_dtype)
    if compute_dtype is not None and unit.fp32_reduce_scatter:
        reduce_dtype = torch.float32
    return Settings(
        engine=engine,
        group=live_group(unit) if unit.world_size > 1 else None,
        world_size=unit.world_size,
        device=device,
        flat=unit.flatten_parameters,
        reshard_after_forward=bool(unit.reshard_after_forward),
        offload=bool(unit.move_params_to_cpu) and device != CPU,
        compute_dtype=compute_dtype,
        reduce_dtype=reduce_dtype,
        predivide=unit.gradient_predivide_factor,
        postdivide=unit.gradient_postdivide_factor,
    )


def _dtype_to_cast_to(unit: Options, dtype: torch.dtype | None) -> torch.dtype | None:
    """None if the unit computes in the shards' own dtype."""
    if unit.mixed_precision and dtype not in (None, torch.float32):
        raise AssertionError(
            f"mixed_precision=True keeps float32 weights, but they are now {dtype}. Drop the option, or the cast."
        )
    if dtype is None or dtype == unit.compute_dtype:
        return None
    if unit.mixed_precision or unit.move_params_to_cpu:  # Only then did fairscale compute on a copy.
        return unit.compute_dtype
    if unit.world_size > 1:
        raise ValueError(
            f"compute_dtype={unit.compute_dtype}, but the parameters are {dtype}. "
            "Cast the model, or set mixed_precision=True."
        )
    return None
