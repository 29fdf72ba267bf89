"""The path of `nn.checkpoint.checkpoint_activations` up to fairscale 0.3.6."""

from fs_compat.nn.checkpoint.checkpoint_activations import (
    checkpoint_wrapper,
    disable_checkpointing,
    enable_checkpointing,
    enable_recomputing,
    is_checkpointing,
    is_checkpointing_disabled,
    is_recomputing,
)

__all__ = [
    "checkpoint_wrapper",
    "disable_checkpointing",
    "enable_checkpointing",
    "enable_recomputing",
    "is_checkpointing",
    "is_checkpointing_disabled",
    "is_recomputing",
]
