"""The parts of fairscale that fs_compat does not provide, and what to use in place of each."""

from typing import NamedTuple

from fs_compat._tables import names


class Missing(NamedTuple):
    title: str
    advice: str  # It follows "use".
    paths: list[str]  # Each stands for everything below it too.


def _inside(module: str, members: str) -> list[str]:
    return [names.join(module, member) for member in members.split()]


FUSED_ADAM = Missing(
    "the fused Adam",
    "torch.optim.AdamW(fused=True) with weight_decay given, as fairscale's default is 0. Tune it again: fairscale"
    " scales the decay by Adam's bias correction, which weakens it in the first few thousand steps. torch also adds"
    " eps after that correction, and keeps no float32 copy of float16 weights",
    _inside("optim", "adam Adam Precision"),
)

PARTS = [
    FUSED_ADAM,
    Missing(
        "Pipe's skip connections",
        "a tuple that carries the tensor through the layers in between. Pipe then copies it to each stage on its way",
        ["nn.pipe.skip", *_inside("nn.pipe.pipe", "inspect_skip_layout verify_skippables")],
    ),
    Missing(
        "Pipe's inner workings",
        "Pipe itself, with balance_by_time or balance_by_size. A schedule of your own is best built on"
        " torch.distributed.pipelining, whose microbatch module splits and joins batches",
        [
            *_inside("nn.pipe", "copy dependency microbatch phony pipeline stream worker"),
            *_inside("nn.pipe.pipe", "AbstractStream Pipeline microbatch new_stream"),
            *_inside("nn.pipe.balance", "blockpartition profile profile_sizes profile_times"),
            *_inside("nn.pipe.checkpoint", "Batch Checkpoint Checkpointing Context Function Recompute ThreadLocal"),
            *_inside("nn.pipe.checkpoint", "fork get_phony join restore_rng_states save_rng_states thread_local"),
        ],
    ),
    Missing(
        "AsyncPipe",
        "torch.distributed.pipelining's PipelineStage with ScheduleGPipe, which also has a process for each stage."
        " It runs the backward pass itself, needs batches of one shape, and each rank builds its own layers",
        _inside("nn.pipe", "AsyncPipe LazyModule async_pipe async_pipeline async_schedule messages types"),
    ),
    Missing(
        "the RPC pipelines",
        "Pipe on one machine, and torch.distributed.pipelining on several. There no process drives the others: each"
        " runs the training loop, with an optimizer for its own stage",
        [
            "nn.PipeRPCWrapper",
            *_inside("nn.pipe", "PipeRPCWrapper rpc"),
            "experimental.nn.distributed_pipeline",
        ],
    ),
    Missing(
        "AMPnet",
        "torch.distributed.pipelining's Schedule1F1B. It updates the weights once a batch, not after each"
        " micro-batch, so tune the learning rate again",
        ["experimental.nn.ampnet_pipe"],
    ),
    Missing(
        "SlowMo",
        "torch.distributed.optim.PostLocalSGDOptimizer with PeriodicModelAverager(period, warmup_steps=period - 1)."
        " That equals SlowMo's local SGD with slowmo_momentum=0. torch has no slow momentum (0.5 by default in"
        " fairscale) and no gossip",
        ["experimental.nn.data_parallel"],
    ),
    Missing(
        "OffloadModel",
        "fully_shard(offload_policy=CPUOffloadPolicy()) on each slice. It needs a process group, and neither"
        " checkpoints activations nor splits the batch",
        _inside("experimental.nn", "OffloadModel offload"),
    ),
    Missing(
        "SyncBatchNorm",
        "torch.nn.SyncBatchNorm, which trains only on a GPU, and updates its statistics twice inside torch's"
        " checkpoint",
        _inside("experimental.nn", "SyncBatchNorm sync_batchnorm"),
    ),
    Missing(
        "MEVO",
        "a linear layer and cross_entropy(reduction='sum') on a few rows at a time, each under"
        " torch.utils.checkpoint. Apply MEVO's scale and margin yourself, if you set them",
        _inside("experimental.nn", "MEVO BaselineSoftmaxNllLoss mevo"),
    ),
    Missing(
        "auto_shard",
        "torch.fx.passes.split_module.split_module, with a callback of yours that picks each node's part",
        ["experimental.nn.auto_shard"],
    ),
    Missing(
        "DynamicLossScaler",
        "torch.amp.GradScaler(init_scale=2**15), which has no tolerance for overflows and no least scale",
        ["experimental.optim"],
    ),
    Missing(
        "the layer memory tracker",
        "torch.profiler.profile(profile_memory=True), which reports by operator and suggests no checkpoints",
        ["experimental.tooling"],
    ),
    Missing(
        "wgit",
        "Git LFS or DVC, after checking each version out with wgit: nothing else reads its store",
        ["experimental.wgit"],
    ),
    Missing(
        "fairscale.experimental",
        "an import of the one part that you need. Each has advice of its own",
        ["experimental"],
    ),
    Missing(
        "LayerwiseGradientScaler",
        "torch.amp.GradScaler, which has one scale for all layers",
        ["optim.layerwise_gradient_scaler"],
    ),
    Missing(
        "the buckets",
        "torch.nn.utils.vector_to_parameters for parameters, and"
        " DistributedDataParallel(gradient_as_bucket_view=True) for gradients",
        [
            *_inside("nn.misc", "param_bucket GradBucket ParamBucket"),
            f"{names.SHARDED_DDP}.GradBucket",
            "optim.oss.ParamBucket",
        ],
    ),
    Missing(
        "ReduceScatterBucketer",
        "torch.distributed.reduce_scatter_tensor, on tensors that you have joined yourself",
        ["internal.reduce_scatter_bucketer", f"{names.FSDP}.ReduceScatterBucketer"],
    ),
    Missing(
        "FSDP's optimizer helpers",
        "FSDP's methods gather_full_optim_state_dict and get_shard_from_optim_state_dict",
        ["nn.data_parallel.fsdp_optim_utils", f"{names.FSDP}.ou"],
    ),
    Missing(
        "objects as tensors",
        "torch.distributed.broadcast_object_list or all_gather_object, which pickle the objects themselves",
        ["internal.object"],
    ),
    Missing(
        "CheckpointFunction",
        "torch.utils.checkpoint.checkpoint(use_reentrant=True), which takes no keyword arguments for the function"
        " and does not set is_recomputing()",
        [f"{names.ACTIVATIONS}.CheckpointFunction"],
    ),
    Missing(
        "the model-parallel CheckpointFunction",
        "that module's checkpoint()",
        ["nn.model_parallel.random.CheckpointFunction"],
    ),
    Missing(
        "checkpointing's state",
        "is_checkpointing(), is_recomputing() and is_checkpointing_disabled()",
        _inside(names.ACTIVATIONS, "ThreadLocalCheckpointingState thread_local"),
    ),
    Missing(
        "type aliases",
        "the type itself in your annotation",
        [
            *_inside("nn.pipe.pipe", "Module NamedModules"),
            *_inside("nn.pipe.checkpoint", "Protocol RNGStates Recomputed"),
            "nn.pipe.batchnorm.TModule",
            "nn.misc.flatten_params_wrapper.ParamGroups",
        ],
    ),
    Missing(
        "the switch for NCCL's collectives",
        "nothing in its place: torch's FSDP always uses the collectives that it turned on",
        [f"{names.FSDP}.enable_nccl_base_collectives"],
    ),
    Missing(
        "fairscale's test kit",
        "torch.testing.assert_close, torch.multiprocessing.spawn and pytest's own skip marks",
        ["fair_dev"],
    ),
]

BY_PATH = {path: part for part in PARTS for path in part.paths}


def find(path: str) -> Missing | None:
    """The part that a path belongs to. None for what fs_compat has, and for what fairscale lacks too."""
    module, _, name = path.rpartition(".")
    if path in names.MODULES or name in names.names_in(module):
        return None
    while path and path not in BY_PATH:
        path = path.rpartition(".")[0]
    return BY_PATH.get(path)
