"""Every name that a rule may write into a user's file, and where it is imported from."""

from typing import NamedTuple

_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_FSDP = "torch.distributed.fsdp"
_STATE_DICT = "torch.distributed.checkpoint.state_dict"


class Emitted(NamedTuple):
    """With no `name`, the module itself is imported. `aliases` are tried in turn if the file uses the name already."""

    module: str
    name: str = ""
    aliases: tuple[str, ...] = ()


def _from(module: str, *names: str) -> dict[str, Emitted]:
    return {name: Emitted(module, name) for name in names}


EMITTED: dict[str, Emitted] = {
    "torch": Emitted("torch"),
    "nullcontext": Emitted("contextlib", "nullcontext"),
    "contextmanager": Emitted("contextlib", "contextmanager"),
    "deepcopy": Emitted("copy", "deepcopy"),
    "replace": Emitted("dataclasses", "replace", ("dataclass_replace",)),
    "partial": Emitted("functools", "partial"),
    "save_on_cpu": Emitted("torch.autograd.graph", "save_on_cpu"),
    "checkpoint": Emitted("torch.utils.checkpoint", "checkpoint", ("activation_checkpoint",)),
    "composable_checkpoint": Emitted("torch.distributed._composable", "checkpoint", ("checkpoint_module",)),
    **_from(_CHECKPOINTING, "checkpoint_wrapper", "offload_wrapper"),
    **_from(_FSDP, "fully_shard", "FSDPModule", "MixedPrecisionPolicy", "CPUOffloadPolicy", "OffloadPolicy"),
    **_from(_FSDP, "FullyShardedDataParallel", "MixedPrecision", "CPUOffload", "ShardingStrategy"),
    **_from(f"{_FSDP}.wrap", "enable_wrap", "wrap", "size_based_auto_wrap_policy"),
    **_from(f"{_FSDP}.sharded_grad_scaler", "ShardedGradScaler"),
    **_from("torch.distributed.device_mesh", "DeviceMesh"),
    **_from("torch.distributed.tensor", "DTensor", "Shard", "distribute_tensor"),
    **_from("torch.distributed.optim", "ZeroRedundancyOptimizer"),
    **_from(_STATE_DICT, "StateDictOptions", "get_model_state_dict"),
    **_from(_STATE_DICT, "get_optimizer_state_dict", "set_optimizer_state_dict"),
}
