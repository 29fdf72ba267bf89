"""Every name that a rule may write into a user's file, and where it is imported from."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_FSDP = "torch.distributed.fsdp"
_STATE_DICT = "torch.distributed.checkpoint.state_dict"


class Emitted(NamedTuple):
    """With no `name`, the module itself is imported. `aliases` are tried in turn if its own name is taken."""

    module: str
    name: str = ""
    aliases: tuple[str, ...] = ()


def _from(module: str, *names: str) -> dict[str, Emitted]:
    return {name: Emitted(module, name) for name in names}


EMITTED: dict[str, Emitted] = {
    "torch": Emitted("torch"),
    "dist": Emitted("torch.distributed", "", ("dist",)),
    **{name: Emitted(name) for name in ("contextlib", "logging", "threading", "warnings", "weakref")},
    **_from("collections.abc", "Callable", "Iterable", "Iterator"),
    **_from("contextlib", "AbstractContextManager", "contextmanager", "nullcontext"),
    **_from("typing", "Any", "TypeVar"),
    **_from("datetime", "timedelta"),
    "copy": Emitted("copy"),
    "deepcopy": Emitted("copy", "deepcopy"),
    "partial": Emitted("functools", "partial"),
    "nn": Emitted("torch", "nn"),
    "save_on_cpu": Emitted("torch.autograd.graph", "save_on_cpu"),
    "torch_checkpoint": Emitted("torch.utils.checkpoint", "checkpoint"),
    **_from(_CHECKPOINTING, "offload_wrapper"),
    **_from(_FSDP, "fully_shard", "FSDPModule", "MixedPrecisionPolicy", "CPUOffloadPolicy", "OffloadPolicy"),
    "FSDP": Emitted(_FSDP, "FullyShardedDataParallel"),
    **_from(_FSDP, "MixedPrecision", "CPUOffload", "ShardingStrategy"),
    **_from(_FSDP, "FullStateDictConfig", "StateDictType"),
    **_from(f"{_FSDP}._runtime_utils", "_reshard"),
    **_from("torch.nn.parallel", "DistributedDataParallel"),
    **_from(f"{_FSDP}.wrap", "enable_wrap", "wrap", "size_based_auto_wrap_policy"),
    **_from(f"{_FSDP}.sharded_grad_scaler", "ShardedGradScaler"),
    **_from("torch.distributed.device_mesh", "DeviceMesh"),
    **_from("torch.distributed.tensor", "DTensor", "Shard", "distribute_tensor"),
    **_from("torch.distributed.optim", "ZeroRedundancyOptimizer"),
    **_from(_STATE_DICT, "StateDictOptions"),
    **_from(_STATE_DICT, "get_optimizer_state_dict", "set_optimizer_state_dict"),
}


class NewImport(NamedTuple):
    """`from module import name as local`, or with no `name`, `import module as local`."""

    module: str
    name: str
    local: str


SortKey = tuple[bool, str]  # Whether it is a `from` import, and its module.


def import_statements(imports: Iterable[NewImport]) -> list[tuple[SortKey, list[str]]]:
    """As isort would merge and order them."""
    plain, lines = collections.defaultdict(list), collections.defaultdict(list)
    for module, name, local in sorted(set(imports)):
        if not name:
            lines[False, module].append(f"import {module}" if local == module else f"import {module} as {local}")
        elif local == name:
            plain[module].append(name)
        else:
            lines[True, module].append(f"from {module} import {name} as {local}")
    for module, names in plain.items():
        lines[True, module].insert(0, f"from {module} import {', '.join(sorted(names, key=name_order))}")
    return sorted(lines.items())


def name_order(name: str) -> tuple[bool, bool, str]:
    return not name.isupper(), not name[0].isupper(), name.lower()
