"""What activation checkpointing needs from torch beyond its public API."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormWithStatistics
from torch.torch_version import TorchVersion
from torch.utils.checkpoint import CheckpointError

from fs_compat._torch.autograd import NO_PASS, current_pass, next_node_number
from fs_compat._torch.release import RELEASE

__all__ = [
    "COMPILER_UPDATES_STATISTICS_ONCE",
    "BatchNorm",
    "NormWithStatistics",
    "explain_mismatch",
    "in_backward",
    "is_activation_since",
    "is_derived_weight",
    "next_node_number",
    "storage_owner",
    "times_written",
]

# torch 2.8 updates BatchNorm's statistics twice in a compiled checkpoint. The releases in between were not tried.
COMPILER_UPDATES_STATISTICS_ONCE = TorchVersion(RELEASE) >= "2.13"

_current_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def times_written(tensor: torch.Tensor) -> int:
    """A count that grows whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def in_backward() -> bool:
    return current_pass() != NO_PASS


def storage_owner(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_activation_since(tensor: torch.Tensor, first_node: int) -> bool:
    """Whether the tensor's values were computed, with a graph, by this thread's nodes from `first_node` on."""
    try:
        node = storage_owner(tensor).grad_fn  # Asking a view can raise, if its base has been changed.
    except RuntimeError:  # In torch 2.9, another thread can free a tensor that was found by the garbage collector.
        return False
    if node is None or node.name() == "_NoopSaveInputsBackward":  # An inner checkpoint's marker, in torch 2.9.
        return False
    return first_node <= node._sequence_nr() < next_node_number()


def is_derived_weight(module: nn.Module, name: str, tensor: torch.Tensor) -> bool:
    """Whether torch itself keeps this tensor on the module: FSDP, weight_norm, spectral_norm and pruning do."""
    return (
        isinstance(tensor._base, nn.Parameter)
        or name == "_flat_weights"
        or f"{name}_g" in module._parameters
        or f"{name}_orig" in module._parameters
    )


def explain_mismatch(advice: str) -> contextlib.AbstractContextManager[Any]:
    """Enter inside a non-reentrant checkpoint, to put `advice` before torch's complaint about its recomputation."""
    hooks = _current_hooks(False) if _current_hooks else None
    if hooks is None:
        return contextlib.nullcontext()
    pack, unpack = hooks

    def unpack_or_explain(packed: Any) -> torch.Tensor:
        try:
            tensor: torch.Tensor = unpack(packed)
        except CheckpointError as error:
            raise CheckpointError(advice) from error
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack_or_explain)
