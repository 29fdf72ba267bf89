"""fairscale's module paths and names: which ones fs_compat has, and what to use for the others.

Paths are written without the top package: "nn.wrap" is both `fairscale.nn.wrap` and `fs_compat.nn.wrap`.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Feature(enum.Enum):
    """Names that share state, and so must come from one library."""

    CHECKPOINTING = "checkpointing"
    SHARDING = "sharding"
    SHARDED_OPTIMIZER = "sharded-optimizer"
    MODEL_PARALLEL = "model-parallel"
    HELPERS = "helpers"


ACTIVATIONS = "nn.checkpoint.checkpoint_activations"
AUTO_WRAP = "nn.wrap.auto_wrap"
FSDP = "nn.data_parallel.fully_sharded_data_parallel"
SHARDED_DDP = "nn.data_parallel.sharded_ddp"
_FLATTEN = "nn.misc.flatten_params_wrapper"
_PARALLEL = "nn.model_parallel"

_CONTAINERS = "apply_to_type apply_to_tensors pack_kwargs unpack_kwargs split_non_tensors unpack_non_tensors"
_PARAMS = "get_global_rank recursive_copy_to_device calc_grad_norm"
_GROUPS = "chunk_and_pad validate_process_group enable_pytorch_sync_bn ProcessGroupName get_process_group_cached"
_STATE_DICT = "find_module_instances replace_by_prefix_"
_WRAP = "auto_wrap config_auto_wrap_policy default_auto_wrap_policy enable_wrap wrap"
_FSDP = "FullyShardedDataParallel TrainingState auto_wrap_bn get_fsdp_instances no_pre_load_state_dict_hook"
_INITIALIZE = (
    "destroy_model_parallel get_data_parallel_group get_data_parallel_rank get_data_parallel_world_size"
    " get_model_parallel_group get_model_parallel_rank get_model_parallel_src_rank get_model_parallel_world_size"
    " get_pipeline_parallel_group get_pipeline_parallel_ranks initialize_model_parallel"
)
_CHECKPOINTING = (
    "checkpoint_wrapper disable_checkpointing enable_checkpointing enable_recomputing is_checkpointing"
    " is_checkpointing_disabled is_recomputing"
)

# Module -> its feature and the names that it defines.
DEFINED: dict[str, tuple[Feature, str]] = {
    "": (Feature.HELPERS, "__version__"),
    "version": (Feature.HELPERS, "__version_tuple__"),
    ACTIVATIONS: (Feature.CHECKPOINTING, f"{_CHECKPOINTING} autocast get_rng_state is_autocast_enabled set_rng_state"),
    "nn.checkpoint.checkpoint_utils": (Feature.HELPERS, "patch_batchnorm"),
    AUTO_WRAP: (Feature.SHARDING, f"{_WRAP} ConfigAutoWrap"),
    FSDP: (Feature.SHARDING, f"{_FSDP} alloc_storage_ cast_floats_to_right_precision free_storage_ p_assert"),
    _FLATTEN: (Feature.SHARDING, "FlattenParamsWrapper FlatParameter"),
    SHARDED_DDP: (Feature.SHARDED_OPTIMIZER, "ShardedDataParallel"),
    "optim.oss": (Feature.SHARDED_OPTIMIZER, "OSS"),
    "optim.grad_scaler": (Feature.SHARDED_OPTIMIZER, "GradScaler OptState ShardedGradScaler"),
    f"{_PARALLEL}.cross_entropy": (Feature.MODEL_PARALLEL, "vocab_parallel_cross_entropy"),
    f"{_PARALLEL}.initialize": (
        Feature.MODEL_PARALLEL,
        f"{_INITIALIZE} model_parallel_is_initialized _MODEL_PARALLEL_GROUP _DATA_PARALLEL_GROUP"
        " _PIPELINE_PARALLEL_GROUP _PIPELINE_PARALLEL_RANKS",
    ),
    f"{_PARALLEL}.layers": (
        Feature.MODEL_PARALLEL,
        "ColumnParallelLinear ParallelEmbedding RowParallelLinear VocabParallelEmbedding _initialize_affine_weight",
    ),
    f"{_PARALLEL}.mappings": (
        Feature.MODEL_PARALLEL,
        "copy_to_model_parallel_region gather_from_model_parallel_region reduce_from_model_parallel_region"
        " scatter_to_model_parallel_region",
    ),
    f"{_PARALLEL}.random": (
        Feature.MODEL_PARALLEL,
        "CudaRNGStatesTracker checkpoint get_cuda_rng_tracker model_parallel_cuda_manual_seed",
    ),
    f"{_PARALLEL}.utils": (
        Feature.MODEL_PARALLEL,
        "VocabUtility divide_and_check_no_remainder ensure_divisibility split_tensor_along_last_dim",
    ),
    "internal.containers": (Feature.HELPERS, f"{_CONTAINERS} from_np to_np"),
    "internal.parallel": (Feature.HELPERS, _GROUPS),
    "internal.params": (Feature.HELPERS, f"{_PARAMS} Workhandle"),
    "internal.state_dict": (Feature.HELPERS, _STATE_DICT),
    "internal.version": (Feature.HELPERS, "torch_version"),
    "fair_dev.testing.testing": (Feature.HELPERS, "DummyProcessGroup"),
    "optim.utils": (Feature.HELPERS, "broadcast_object"),
}

# Module -> the defining module -> the names that it offers from there. `utils`, `optim.utils` and
# `nn.misc.checkpoint_activations` are paths of releases before 0.4.13.
REEXPORTED: dict[str, dict[str, str]] = {
    "": {"version": "__version_tuple__"},
    "nn": {
        ACTIVATIONS: "checkpoint_wrapper",
        AUTO_WRAP: _WRAP,
        FSDP: "FullyShardedDataParallel",
        SHARDED_DDP: "ShardedDataParallel",
        _FLATTEN: "FlattenParamsWrapper",
    },
    "nn.checkpoint": {ACTIVATIONS: "checkpoint_wrapper is_checkpointing is_recomputing"},
    "nn.data_parallel": {FSDP: _FSDP, SHARDED_DDP: "ShardedDataParallel"},
    "nn.misc": {ACTIVATIONS: "checkpoint_wrapper", _FLATTEN: "FlattenParamsWrapper"},
    "nn.misc.checkpoint_activations": {ACTIVATIONS: _CHECKPOINTING},
    "nn.wrap": {AUTO_WRAP: _WRAP},
    _PARALLEL: {
        f"{_PARALLEL}.cross_entropy": "vocab_parallel_cross_entropy",
        f"{_PARALLEL}.initialize": _INITIALIZE,
        f"{_PARALLEL}.layers": "ColumnParallelLinear RowParallelLinear VocabParallelEmbedding",
        f"{_PARALLEL}.mappings": "copy_to_model_parallel_region gather_from_model_parallel_region",
        f"{_PARALLEL}.random": "get_cuda_rng_tracker model_parallel_cuda_manual_seed",
    },
    "optim": {"optim.oss": "OSS", "optim.grad_scaler": "GradScaler"},
    "optim.utils": {"internal.params": _PARAMS},
    "internal": {"internal.version": "torch_version"},
    "utils": {"internal.version": "torch_version"},
    "utils.containers": {"internal.containers": _CONTAINERS},
    "utils.parallel": {"internal.parallel": _GROUPS},
    "utils.params": {"internal.params": _PARAMS},
    "utils.state_dict": {"internal.state_dict": _STATE_DICT},
    "utils.testing": {"fair_dev.testing.testing": "DummyProcessGroup"},
    "utils.version": {"internal.version": "torch_version"},
    "fair_dev": {},
    "fair_dev.testing": {},
}

_PIPELINE = "torch.distributed.pipelining, which needs a process for each stage and runs the backward pass itself"
_EXPERTS = (
    "a layer of your own over torch.distributed.nn.functional.all_to_all_single, which passes gradients back;"
    " torch has no top-2 gate"
)
_ADASCALE = (
    "a learning rate schedule, tuned again; torch has nothing that follows the gradients' variance as AdaScale does"
)
_ADAM = (
    "torch.optim.AdamW(fused=True) with weight_decay given, as fairscale's default is 0. Tune it again: fairscale"
    " scales the decay by Adam's bias correction, which weakens it in the first few thousand steps. torch also adds"
    " eps after that correction, and keeps no float32 copy of float16 weights"
)
_BUCKETS = (
    "torch.nn.utils.vector_to_parameters for parameters, and DistributedDataParallel(gradient_as_bucket_view=True)"
    " for gradients"
)
_OFFLOAD = (
    "fully_shard(offload_policy=CPUOffloadPolicy()) on each slice, which needs a process group, and neither"
    " checkpoints activations nor splits the batch"
)
_SYNC_BATCHNORM = (
    "torch.nn.SyncBatchNorm, which trains only on a GPU, and updates its statistics twice inside torch's checkpoint"
)

# What fs_compat lacks (a path and everything below it) -> torch's nearest equivalent, and how that differs.
NOT_PROVIDED: dict[str, str] = {
    **dict.fromkeys(["nn.pipe", "nn.Pipe", "nn.PipeRPCWrapper"], _PIPELINE),
    **dict.fromkeys(["nn.moe", "nn.MOELayer", "nn.Top2Gate"], _EXPERTS),
    **dict.fromkeys(["optim.adascale", "optim.AdaScale", "optim.AdaScaleWrapper"], _ADASCALE),
    **dict.fromkeys(["optim.adam", "optim.Adam", "optim.Precision"], _ADAM),
    **dict.fromkeys(["nn.misc.param_bucket", "nn.misc.GradBucket", "nn.misc.ParamBucket"], _BUCKETS),
    **dict.fromkeys(["experimental.nn.OffloadModel", "experimental.nn.offload"], _OFFLOAD),
    **dict.fromkeys(["experimental.nn.SyncBatchNorm", "experimental.nn.sync_batchnorm"], _SYNC_BATCHNORM),
    f"{ACTIVATIONS}.CheckpointFunction": (
        "torch.utils.checkpoint.checkpoint(use_reentrant=True), which takes no keyword arguments for the function"
        " and does not set is_recomputing()"
    ),
    f"{ACTIVATIONS}.ThreadLocalCheckpointingState": (
        "is_checkpointing(), is_recomputing() and is_checkpointing_disabled()"
    ),
    f"{_PARALLEL}.random.CheckpointFunction": "that module's checkpoint()",
    "optim.layerwise_gradient_scaler": "torch.amp.GradScaler, which has one scale for all layers",
    "experimental.nn.data_parallel": (
        "torch.distributed.optim.PostLocalSGDOptimizer, which averages the weights but has no slow momentum"
        " (0.5 by default in fairscale) and no gossip"
    ),
    "experimental": "a copy of the part that you use; torch has no direct equivalent",
}

MODULES = frozenset(DEFINED) | frozenset(REEXPORTED)


def join(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def names_in(module: str) -> dict[str, str]:
    """Map each name that `module` offers, submodules aside, to the module that defines it."""
    homes = {name: home for home, names in REEXPORTED.get(module, {}).items() for name in names.split()}
    if module in DEFINED:
        homes.update(dict.fromkeys(DEFINED[module][1].split(), module))
    return homes


def replacement_for(path: str) -> str | None:
    """torch's nearest equivalent of a path that fs_compat lacks, if the table has one."""
    while path and path not in NOT_PROVIDED:
        path = path.rpartition(".")[0]
    return NOT_PROVIDED.get(path)


class Symbol(NamedTuple):
    """A module (with an empty `name`) or a name of fs_compat."""

    module: str
    name: str = ""

    @property
    def feature(self) -> Feature | None:
        return DEFINED[self.module][0] if self.name else None


def follow(module: str, attributes: Sequence[str]) -> Symbol | None:
    """Follow attributes from a module to the first name; None if fs_compat lacks a step.

    A name hides the submodule that shares it, as at run time: `nn.wrap` is the function.
    """
    if module not in MODULES:
        return None
    for attribute in attributes:
        if (home := names_in(module).get(attribute)) is not None:
            return Symbol(home, attribute)
        module = join(module, attribute)
        if module not in MODULES:
            return None
    return Symbol(module)
