"""Say so, once, where being right gives other numbers than fairscale gave."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fs_compat._messages import warn_once
from fs_compat._torch.recomputation import BatchNorm

ANOTHER_BRANCH = (
    "A checkpointed {} took another branch when it was recomputed, so its gradients would not belong to its output."
    " Make its forward depend only on its inputs, its weights and torch's random numbers, or pass use_reentrant=True to"
    " checkpoint_wrapper, which like fairscale takes the gradients of whichever branch the recomputation takes."
)


def _warn(now: str, then: str) -> None:
    warn_once(f"checkpoint_wrapper: {now} On fairscale {then}, so results will differ from a run there.")


def deep_copy() -> None:
    _warn("A deep copy of a checkpointed module runs its own weights.", "it ran the original's")


def own_forward(module: nn.Module) -> None:
    _warn(f"The `forward` that was assigned to this {type(module).__name__} is kept.", "the class's ran instead")


def statistics_without_backward() -> None:
    _warn(
        "BatchNorm in training mode updates its running statistics in every forward, like an unwrapped one.",
        "it did so only during backward, and for a reused layer in reverse order",
    )


def stored_tensors(names: Sequence[str]) -> None:
    _warn(
        f"{names[0]} is stored during a checkpointed forward, and gets a gradient if your loss uses it;"
        " detach it, or pass use_reentrant=True, to train as before.",
        "it got none",
    )


def check_norms(norms: Sequence[nn.Module]) -> None:
    if not all(isinstance(norm, BatchNorm) for norm in norms):
        _warn("InstanceNorm updates its running statistics once per step.", "it did so twice")


def check_autocast() -> None:
    cuda_in_bfloat16 = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != torch.float16
    if cuda_in_bfloat16 or torch.is_autocast_enabled("cpu"):
        _warn("The recomputation uses the forward's autocast dtype.", "it used float16 on a GPU and none on the CPU")


def check_nested(value: Any, tensors: Sequence[torch.Tensor]) -> None:
    """`tensors` are all those in `value`, which is a forward's result."""
    if isinstance(value, tuple | list):  # fairscale could not return other containers at all.
        outermost = set(map(id, value))
        if any(tensor.requires_grad and id(tensor) not in outermost for tensor in tensors):
            _warn("Tensors nested in a module's result get a gradient if your loss uses them.", "they got none")


def nested_inputs() -> None:
    _warn("Gradients reach the tensors nested in the arguments of a module with no trainable weights.", "they did not")
