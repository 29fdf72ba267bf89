"""Every option of fairscale's `FullyShardedDataParallel`, and what becomes of it."""

from typing import NamedTuple

LAST_RELEASE = "0.4.13"
# The releases whose signatures were read. An option may have come or gone between two of them.
RELEASES = ("0.3.1", "0.3.7", "0.4.0", "0.4.6", LAST_RELEASE)
_SINCE_0_3_7, _SINCE_0_4_6, _LAST_ONLY = RELEASES[1:], RELEASES[3:], RELEASES[4:]


class Option(NamedTuple):
    """`fsdp1` and `fsdp2` give plain torch's spelling, and are empty where torch has none."""

    name: str
    default: bool | int | str | None
    releases: tuple[str, ...]
    fsdp1: str = ""
    fsdp2: str = ""
    own: str = ""  # What fs_compat does itself, around the engine.
    no_effect: str = ""  # Why the option changes nothing.

    @property
    def reaches_engine(self) -> bool:
        return bool(self.fsdp1 or self.fsdp2)


# In the order of the signature, after `module`. Options that the last release lacks come last.
FSDP_OPTIONS: tuple[Option, ...] = (
    Option("process_group", None, RELEASES, "`process_group`", "`mesh=DeviceMesh.from_group(...)`"),
    Option(
        "process_group_reduce_scatter",
        "reduce_scatter",  # Equal to ProcessGroupName.reduce_scatter, which is a str.
        _SINCE_0_4_6,
        no_effect="torch gathers and reduces on the one `process_group`",
    ),
    Option(
        "reshard_after_forward",
        True,
        RELEASES,
        "`FULL_SHARD`, or `SHARD_GRAD_OP` if false",
        "`reshard_after_forward`",
    ),
    Option(
        "disable_reshard_on_root",
        True,
        _SINCE_0_4_6,
        fsdp2="`reshard_after_forward=True` on the root if false",
        own="frees FSDP1's root after its forward if false",
    ),
    Option(
        "mixed_precision",
        False,
        RELEASES,
        "`MixedPrecision`",
        "`MixedPrecisionPolicy`",
        own="casts the root's float32 inputs",
    ),
    Option(
        "fp32_reduce_scatter",
        False,
        RELEASES,
        "`MixedPrecision(reduce_dtype=)`",
        "`MixedPrecisionPolicy(reduce_dtype=)`",
    ),
    Option(
        "flatten_parameters",
        True,
        RELEASES,
        "`use_orig_params=False`, or `True` if false",
        "always per parameter",
        own="keeps fairscale's shards either way; a unit that is not flattened runs on FSDP2",
    ),
    Option("move_params_to_cpu", False, _SINCE_0_3_7, "`CPUOffload`", "`CPUOffloadPolicy`"),
    Option(
        "compute_dtype",
        None,
        RELEASES,
        "`MixedPrecision(param_dtype=)`",
        "`MixedPrecisionPolicy(param_dtype=)`",
    ),
    Option("buffer_dtype", None, RELEASES, "`MixedPrecision(buffer_dtype=)`", own="casts the buffers"),
    Option(
        "move_grads_to_cpu",
        None,
        RELEASES,
        no_effect="a gradient always lies where its parameter does, which `move_params_to_cpu` decides",
    ),
    Option("bucket_cap_mb", 25, RELEASES, no_effect="torch reduces each unit's gradients in one collective"),
    Option("compute_device", None, _SINCE_0_3_7, "`device_id`", "the device type of `mesh`"),
    Option(
        "no_broadcast_optim_state",
        False,
        _SINCE_0_3_7,
        own="`gather_full_optim_state_dict` keeps rank 0's state for the unit",
    ),
    Option("state_dict_device", None, _SINCE_0_3_7, own="places the tensors of `state_dict()`"),
    Option("clear_autocast_cache", False, _SINCE_0_3_7, own="clears autocast's cache after the unit's forward"),
    Option("force_input_to_fp32", False, _SINCE_0_3_7, own="casts the unit's float16 inputs to float32"),
    Option("verbose", False, _SINCE_0_3_7, own="shows more in `repr`"),
    Option("cpu_offload", False, RELEASES, "`CPUOffload`", "`CPUOffloadPolicy`"),
    Option("state_dict_on_rank_0_only", False, _SINCE_0_4_6, own="`state_dict()` is empty on the other ranks"),
    Option(
        "gradient_predivide_factor",
        None,
        _LAST_ONLY,
        fsdp2="`set_gradient_divide_factor`, which takes only the total",
        own="sets FSDP1's divisors before and after the reduction",
    ),
    Option("allow_reset_parameters", False, _LAST_ONLY, own="lets `reset_parameters()` through to the module"),
    Option(
        "offload_config",
        None,
        ("0.4.6",),
        no_effect="torch cannot offload to disk; `move_params_to_cpu=True` offloads to host memory",
    ),
)

BY_NAME = {option.name: option for option in FSDP_OPTIONS}
