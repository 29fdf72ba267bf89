"""fairscale's module paths and names: the ones that fs_compat has. `missing.py` lists the others.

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
    PIPELINE = "pipeline"
    EXPERTS = "experts"
    ADASCALE = "adascale"


ACTIVATIONS = "nn.checkpoint.checkpoint_activations"
AUTO_WRAP = "nn.wrap.auto_wrap"
FSDP = "nn.data_parallel.fully_sharded_data_parallel"
SHARDED_DDP = "nn.data_parallel.sharded_ddp"
_FLATTEN = "nn.misc.flatten_params_wrapper"
_PARALLEL = "nn.model_parallel"
_PIPE = "nn.pipe.pipe"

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
_MAPPINGS = (
    "copy_to_model_parallel_region gather_from_model_parallel_region reduce_from_model_parallel_region"
    " scatter_to_model_parallel_region"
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
    f"{_PARALLEL}.mappings": (Feature.MODEL_PARALLEL, _MAPPINGS),
    f"{_PARALLEL}.random": (
        Feature.MODEL_PARALLEL,
        "CudaRNGStatesTracker checkpoint get_cuda_rng_tracker model_parallel_cuda_manual_seed",
    ),
    f"{_PARALLEL}.utils": (
        Feature.MODEL_PARALLEL,
        "VocabUtility divide_and_check_no_remainder ensure_divisibility split_tensor_along_last_dim",
    ),
    _PIPE: (
        Feature.PIPELINE,
        "BalanceError Device Devices MOVING_DENIED Pipe TensorOrTensors Tensors recommend_auto_balance split_module"
        " verify_module verify_splitting",
    ),
    "nn.pipe.balance": (Feature.PIPELINE, "balance_by_size balance_by_time"),
    "nn.pipe.batchnorm": (Feature.PIPELINE, "DeferredBatchNorm"),
    "nn.pipe.checkpoint": (Feature.PIPELINE, "enable_checkpointing enable_recomputing is_checkpointing is_recomputing"),
    "nn.moe.moe_layer": (Feature.EXPERTS, "Base MOELayer"),
    "nn.moe.top2gate": (Feature.EXPERTS, "Top2Gate gumbel_map gumbel_rsample one_hot top2gating"),
    "optim.adascale": (Feature.ADASCALE, "AdaScale AdaScaleWrapper"),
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
        _PIPE: "Pipe",
        "nn.moe.moe_layer": "MOELayer",
        "nn.moe.top2gate": "Top2Gate",
    },
    "nn.moe": {"nn.moe.moe_layer": "MOELayer", "nn.moe.top2gate": "Top2Gate"},
    "nn.pipe": {_PIPE: "Pipe", "nn.pipe.checkpoint": "is_checkpointing is_recomputing"},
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
    "optim": {"optim.oss": "OSS", "optim.grad_scaler": "GradScaler", "optim.adascale": "AdaScale AdaScaleWrapper"},
    "optim.utils": {"internal.params": _PARAMS},
    "internal": {"internal.version": "torch_version"},
    "utils": {"internal.version": "torch_version"},
    "utils.containers": {"internal.containers": _CONTAINERS},
    "utils.parallel": {"internal.parallel": _GROUPS},
    "utils.params": {"internal.params": f"{_PARAMS} Workhandle", "optim.utils": "broadcast_object"},
    "utils.state_dict": {"internal.state_dict": _STATE_DICT},
    "utils.testing": {"fair_dev.testing.testing": "DummyProcessGroup"},
    "utils.version": {"internal.version": "torch_version"},
    "fair_dev": {},
    "fair_dev.testing": {},
    # fairscale's modules import these for their own use, and projects take them from there.
    ACTIVATIONS: {
        "internal.containers": "pack_kwargs split_non_tensors unpack_kwargs unpack_non_tensors",
        "nn.checkpoint.checkpoint_utils": "patch_batchnorm",
    },
    FSDP: {
        AUTO_WRAP: "auto_wrap config_auto_wrap_policy enable_wrap",
        _FLATTEN: "FlattenParamsWrapper",
        "internal.containers": "apply_to_tensors",
        "internal.parallel": _GROUPS,
        "internal.params": "calc_grad_norm recursive_copy_to_device",
        "internal.state_dict": "replace_by_prefix_",
    },
    SHARDED_DDP: {"internal.params": "Workhandle get_global_rank", "optim.oss": "OSS"},
    _FLATTEN: {"internal.state_dict": "replace_by_prefix_"},
    _PIPE: {"nn.pipe.batchnorm": "DeferredBatchNorm", "internal.version": "torch_version"},
    "nn.pipe.balance": {_PIPE: "Device TensorOrTensors Tensors"},
    "nn.pipe.batchnorm": {"nn.pipe.checkpoint": "is_recomputing"},
    "nn.pipe.checkpoint": {_PIPE: "TensorOrTensors Tensors"},
    "optim.oss": {"internal.params": _PARAMS},
    "optim.grad_scaler": {"internal.version": "torch_version"},
    f"{_PARALLEL}.cross_entropy": {
        f"{_PARALLEL}.initialize": "get_model_parallel_group get_model_parallel_rank get_model_parallel_world_size",
        f"{_PARALLEL}.utils": "VocabUtility",
    },
    f"{_PARALLEL}.initialize": {f"{_PARALLEL}.utils": "ensure_divisibility"},
    f"{_PARALLEL}.layers": {
        f"{_PARALLEL}.initialize": "get_model_parallel_rank get_model_parallel_world_size",
        f"{_PARALLEL}.mappings": _MAPPINGS,
        f"{_PARALLEL}.utils": "VocabUtility divide_and_check_no_remainder",
    },
    f"{_PARALLEL}.mappings": {
        f"{_PARALLEL}.initialize": "get_model_parallel_group",
        f"{_PARALLEL}.utils": "split_tensor_along_last_dim",
    },
    f"{_PARALLEL}.random": {f"{_PARALLEL}.initialize": "get_data_parallel_rank get_model_parallel_rank"},
    "fair_dev.testing.testing": {
        "internal.version": "torch_version",
        f"{_PARALLEL}.initialize": "destroy_model_parallel initialize_model_parallel",
        f"{_PARALLEL}.random": "model_parallel_cuda_manual_seed",
    },
}

MODULES = frozenset(DEFINED) | frozenset(REEXPORTED)


def join(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def names_in(module: str) -> dict[str, str]:
    """Map each name that `module` offers, submodules aside, to the module that defines it."""
    homes: dict[str, str] = {}
    for home, listed in REEXPORTED.get(module, {}).items():
        homes.update(dict.fromkeys(listed.split(), home))
    if module in DEFINED:
        homes.update(dict.fromkeys(DEFINED[module][1].split(), module))
    return homes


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
