"""Check a unit's options, and turn them into an engine's settings."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from fs_compat._engines.protocol import Settings
from fs_compat._messages import warn_once
from fs_compat._tables.options import BY_NAME, FSDP_OPTIONS
from fs_compat._torch.support import require_distributed

if TYPE_CHECKING:
    from fs_compat.nn.data_parallel._unit import Unit

CPU = torch.device("cpu")
LOST_GROUP = "MISSING"  # fairscale's mark for a process group that was pickled.
# Setting one of these attributes rebuilds the engine.
ENGINE_ATTRIBUTES = frozenset(
    {option.name for option in FSDP_OPTIONS if option.reaches_engine} | {"gradient_postdivide_factor"}
)


def checked_group(group: Any) -> Any:
    if group is None:
        require_distributed()
        if not dist.is_initialized():
            raise RuntimeError(
                "FullyShardedDataParallel needs a process group. Call torch.distributed.init_process_group first, "
                "or pass process_group=DummyProcessGroup(rank=0, size=1) to run in a single process."
            )
        return dist.group.WORLD
    if not (callable(getattr(group, "rank", None)) and callable(getattr(group, "size", None))):
        raise TypeError(f"process_group must be a process group that this rank belongs to, not {group!r}")
    return group


def live_group(unit: "Unit") -> dist.ProcessGroup:
    """The group to communicate on, for a unit of several ranks."""
    group = checked_group(None) if unit.process_group == LOST_GROUP else unit.process_group
    if not isinstance(group, dist.ProcessGroup):
        raise RuntimeError(
            f"This unit is split over {unit.world_size} ranks, but its process group is a {type(group).__name__}, "
            "which cannot communicate. Set process_group to a real group."
        )
    if (group.rank(), group.size()) != (unit.rank, unit.world_size):
        raise RuntimeError(
            f"This unit holds the shards of rank {unit.rank} of {unit.world_size}, but its process group says rank "
            f"{group.rank()} of {group.size()}. Set process_group to the right group, or move weights by state_dict()."
        )
    return group


def members(unit: "Unit") -> list[int]:
    return [] if unit.world_size == 1 else dist.get_process_group_ranks(live_group(unit))


def check_options(given: Mapping[str, Any], world_size: int) -> None:
    if given["fp32_reduce_scatter"] and not given["mixed_precision"]:
        raise ValueError("fp32_reduce_scatter=True needs mixed_precision=True. Set both, or neither.")
    for name in ("compute_dtype", "buffer_dtype"):
        if given[name] is not None and not (isinstance(given[name], torch.dtype) and given[name].is_floating_point):
            raise TypeError(f"{name} must be a floating-point torch.dtype, not {given[name]!r}")
    reducer = given["process_group_reduce_scatter"]
    is_group = hasattr(reducer, "rank")
    if not is_group and reducer not in ("default", "reduce_scatter"):
        raise TypeError(f"process_group_reduce_scatter must be a process group or a ProcessGroupName, not {reducer!r}")
    offloads = bool(given["move_params_to_cpu"] or given["cpu_offload"])
    would_have_mattered = {
        "process_group_reduce_scatter": is_group and world_size > 1 and reducer is not given["process_group"],
        "move_grads_to_cpu": given["move_grads_to_cpu"] not in (None, offloads),
        "bucket_cap_mb": world_size > 1 and 0 < given["bucket_cap_mb"] != BY_NAME["bucket_cap_mb"].default,
        "offload_config": getattr(given["offload_config"], "offload_type", None) is not None,
    }
    for option in FSDP_OPTIONS:
        if not option.has_effect and would_have_mattered[option.name]:
            warn_once(f"FullyShardedDataParallel's {option.name} has no effect: {option.remark}.")


def check_dtypes(named: Iterable[tuple[str, torch.Tensor]], mixed: bool, asked: torch.dtype | None) -> torch.dtype:
    """Return the one dtype of a new unit's parameters."""
    examples = {parameter.dtype: name for name, parameter in named}
    dtype = next(iter(examples), torch.float32 if mixed else asked or torch.float32)
    found = " and ".join(f"{name!r} is {dtype}" for dtype, name in examples.items())
    if len(examples) > 1 or not dtype.is_floating_point:
        raise ValueError(
            f"A unit's parameters must share one floating-point dtype, but {found}. Cast them, or wrap them separately."
        )
    if mixed and dtype != torch.float32:
        raise ValueError(f"mixed_precision=True keeps float32 weights, but {found}. Drop the option, or the cast.")
    # A float32 module may still be cast to bfloat16 after it is wrapped.
    if not mixed and asked not in (None, dtype) and (asked == torch.float16 or dtype != torch.float32):
        raise ValueError(f"compute_dtype={asked}, but {found}. Cast the module, or set mixed_precision=True.")
    return dtype


def default_predivide(world_size: int) -> float:
    """About the square root, so that float16 gradients neither overflow in the sum nor vanish before it."""
    return float(next(2**n for n in range(64) if world_size % 2**n or world_size <= 4**n))


def choose_device(asked: Any, parameters: Iterable[torch.Tensor], group: Any) -> torch.device:
    """The CPU is chosen only if the machine or the group has no GPU, since `.cuda()` may come after wrapping."""
    placed = next((parameter.device for parameter in parameters if parameter.device.type not in ("cpu", "meta")), None)
    if asked is not None:
        device = torch.device(asked)
    elif placed is not None:
        device = placed
    else:
        cpu_only = isinstance(group, dist.ProcessGroup) and dist.get_backend(group) in ("gloo", "cpu:gloo")
        device = torch.device("cuda") if torch.cuda.is_available() and not cpu_only else CPU
    if device.type == "cpu":
        return CPU
    if device.index is None and placed is not None and placed.type == device.type:
        return placed
    return device


def settings_of(unit: "Unit") -> Settings:
    device, dtype = unit.compute_device, unit.params[0].dtype if unit.params else None
    if device.type != "cpu" and device.index is None:
        device = torch.device(device.type, torch.get_device_module(device).current_device())
    if unit.move_params_to_cpu and device == CPU and torch.cuda.is_available():
        warn_once("This offloaded unit computes on the CPU. To use the GPU, pass compute_device or an NCCL group.")
    if unit.mixed_precision and dtype not in (None, torch.float32):
        raise AssertionError(
            f"mixed_precision=True keeps float32 weights, but they are now {dtype}. Drop the option, or the cast."
        )
    casts = dtype is not None and unit.compute_dtype != dtype
    if casts and not (unit.mixed_precision or unit.move_params_to_cpu):
        if unit.world_size > 1:
            raise ValueError(
                f"compute_dtype={unit.compute_dtype}, but the parameters are {dtype}. "
                "Cast the model, or set mixed_precision=True."
            )
        casts = False
    compute_dtype = unit.compute_dtype if casts else None
    return Settings(
        engine=unit._fsdp_engine,
        group=live_group(unit) if unit.world_size > 1 else None,
        world_size=unit.world_size,
        device=device,
        flat=unit.flatten_parameters,
        reshard=bool(unit.reshard_after_forward),
        offload=bool(unit.move_params_to_cpu) and device != CPU,
        compute_dtype=compute_dtype,
        reduce_dtype=torch.float32 if casts and unit.fp32_reduce_scatter else compute_dtype,
        predivide=unit.gradient_predivide_factor,
        postdivide=unit.gradient_postdivide_factor,
    )
