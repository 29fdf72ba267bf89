"""Every option of fairscale's `FullyShardedDataParallel`, and what becomes of it."""

import enum
from typing import NamedTuple

LAST_RELEASE = "0.4.13"
# The releases whose signatures were read. An option may have come or gone between two of them.
RELEASES = ("0.3.1", "0.3.7", "0.4.0", "0.4.6", LAST_RELEASE)
_SINCE_0_3_7, _SINCE_0_4_6, _LAST_ONLY = RELEASES[1:], RELEASES[3:], RELEASES[4:]


class Rewrite(enum.Enum):
    """What `fs-migrate` does with an option on the way to plain torch."""

    HELD = enum.auto()  # Any value but the default, or that of an option in `like`, holds the sharding back.
    TRANSLATED = enum.auto()  # With the rest of its `family`, into one option of torch's.
    KEPT = enum.auto()  # The emitted helper takes it under this name.
    DROPPED = enum.auto()  # No value of it changes a result.


class Option(NamedTuple):
    """`fsdp1`, `fsdp2` and `remark` are for people to read. No behaviour depends on them."""

    name: str
    default: bool | int | str | None
    releases: tuple[str, ...]
    rewrite: Rewrite = Rewrite.HELD
    family: str = ""
    like: tuple[str, ...] = ()
    reaches_engine: bool = False  # At run time.
    has_effect: bool = True  # At run time.
    fsdp1: str = ""  # Plain torch's spelling.
    fsdp2: str = ""
    remark: str = ""  # What fs_compat does itself, or why the option has no effect.


def _translated(
    name: str, default: bool | None, releases: tuple[str, ...], family: str, fsdp1: str, fsdp2: str, remark: str = ""
) -> Option:
    row = Option(name, default, releases, Rewrite.TRANSLATED, family, reaches_engine=True)
    return row._replace(fsdp1=fsdp1, fsdp2=fsdp2, remark=remark)


# In the order of the signature, after `module`. Options that the last release lacks come last.
FSDP_OPTIONS: tuple[Option, ...] = (
    _translated("process_group", None, RELEASES, "group", "`process_group`", "`mesh=DeviceMesh.from_group(...)`"),
    Option(
        "process_group_reduce_scatter",
        "reduce_scatter",  # Equal to ProcessGroupName.reduce_scatter, which is a str.
        _SINCE_0_4_6,
        like=("process_group",),
        has_effect=False,
        remark="torch gathers and reduces on the one `process_group`",
    ),
    _translated(
        "reshard_after_forward",
        True,
        RELEASES,
        "reshard",
        "`FULL_SHARD`, or `SHARD_GRAD_OP` if false",
        "`reshard_after_forward`",
    ),
    Option(
        "disable_reshard_on_root",
        True,
        _SINCE_0_4_6,
        reaches_engine=True,
        fsdp2="`reshard_after_forward=True` on the root if false",
        remark="frees FSDP1's root after its forward if false",
    ),
    _translated(
        "mixed_precision",
        False,
        RELEASES,
        "precision",
        "`MixedPrecision`",
        "`MixedPrecisionPolicy`",
        remark="casts the root's float32 inputs",
    ),
    _translated(
        "fp32_reduce_scatter",
        False,
        RELEASES,
        "precision",
        "`MixedPrecision(reduce_dtype=)`",
        "`MixedPrecisionPolicy(reduce_dtype=)`",
    ),
    _translated(
        "flatten_parameters",
        True,
        RELEASES,
        "flatten",
        "`use_orig_params=False`, or `True` if false",
        "always per parameter",
        remark="keeps fairscale's shards either way; a unit that is not flattened runs on FSDP2",
    ),
    _translated("move_params_to_cpu", False, _SINCE_0_3_7, "offload", "`CPUOffload`", "`CPUOffloadPolicy`"),
    _translated(
        "compute_dtype",
        None,
        RELEASES,
        "precision",
        "`MixedPrecision(param_dtype=)`",
        "`MixedPrecisionPolicy(param_dtype=)`",
    ),
    Option(
        "buffer_dtype",
        None,
        RELEASES,
        like=("compute_dtype",),
        reaches_engine=True,
        fsdp1="`MixedPrecision(buffer_dtype=)`",
        remark="casts the buffers",
    ),
    Option(
        "move_grads_to_cpu",
        None,
        RELEASES,
        like=("move_params_to_cpu", "cpu_offload"),
        has_effect=False,
        remark="a gradient always lies where its parameter does, which `move_params_to_cpu` decides",
    ),
    Option(
        "bucket_cap_mb",
        25,
        RELEASES,
        Rewrite.DROPPED,
        has_effect=False,
        remark="torch reduces each unit's gradients in one collective",
    ),
    Option(
        "compute_device",
        None,
        _SINCE_0_3_7,
        reaches_engine=True,
        fsdp1="`device_id`",
        fsdp2="the device type of `mesh`",
    ),
    Option(
        "no_broadcast_optim_state",
        False,
        _SINCE_0_3_7,
        remark="`gather_full_optim_state_dict` keeps rank 0's state for the unit",
    ),
    Option("state_dict_device", None, _SINCE_0_3_7, Rewrite.KEPT, remark="places the tensors of `state_dict()`"),
    Option("clear_autocast_cache", False, _SINCE_0_3_7, remark="clears autocast's cache after the unit's forward"),
    Option("force_input_to_fp32", False, _SINCE_0_3_7, remark="casts the unit's float16 inputs to float32"),
    Option("verbose", False, _SINCE_0_3_7, Rewrite.DROPPED, remark="shows more in `repr`"),
    _translated("cpu_offload", False, RELEASES, "offload", "`CPUOffload`", "`CPUOffloadPolicy`"),
    Option(
        "state_dict_on_rank_0_only",
        False,
        _SINCE_0_4_6,
        Rewrite.KEPT,
        remark="`state_dict()` is empty on the other ranks",
    ),
    Option(
        "gradient_predivide_factor",
        None,
        _LAST_ONLY,
        reaches_engine=True,
        fsdp2="`set_gradient_divide_factor`, which takes only the total",
        remark="sets FSDP1's divisors before and after the reduction",
    ),
    Option("allow_reset_parameters", False, _LAST_ONLY, remark="lets `reset_parameters()` through to the module"),
    Option(
        "offload_config",
        None,
        ("0.4.6",),
        has_effect=False,
        remark="torch cannot offload to disk; `move_params_to_cpu=True` offloads to host memory",
    ),
)

BY_NAME = {option.name: option for option in FSDP_OPTIONS}
