"""Say so, once, where being right gives other numbers than fairscale gave."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fs_compat._containers import take_tensors
from fs_compat._messages import warn_once
from fs_compat._tables.wrappers import FLATTEN_CHILD
from fs_compat._torch.recomputation import BatchNorm, storage_owner
from fs_compat.nn.misc.flatten_params_wrapper import FlatParameter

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


def changed_arguments() -> None:
    _warn(
        "A forward changed a container that was passed in. The recomputation gets a copy of it as it was before.",
        "it got the changed one, and changed it again",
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


def check_detached(module: nn.Module, arguments: Sequence[Any], result: Any, offload: bool) -> None:
    """fairscale detached the result unless it saw an argument or a weight that requires a gradient."""
    needing = [value for value in arguments if isinstance(value, torch.Tensor) and value.requires_grad]
    if any(tensor.is_cpu or not offload for tensor in needing):  # It looked at the copies of offloaded arguments.
        return
    if any(parameter.requires_grad for parameter in module.parameters()) or _is_a_flat_unit(module):
        return
    if not any(output.requires_grad for output in take_tensors(result)[0]):
        return
    if needing:
        _warn(
            "Gradients pass through an offloading module with no trainable weights, or in a flattened unit.",
            "they stopped there",
        )
    else:
        _warn(
            "Gradients reach the tensors nested in the arguments of a module with no trainable weights, and the weights"
            " of a part of a flattened unit whose arguments need no gradient.",
            "they did not",
        )


def _is_a_flat_unit(module: nn.Module) -> bool:
    """Whether the module holds all the trainable weights of a flat parameter, under the names that it has for them."""
    names: set[str] = set()
    flat_names: set[str] = set()
    for path, part in module.named_modules(prefix=FLATTEN_CHILD):
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor) and isinstance(flat := storage_owner(value), FlatParameter):
                names.add(f"{path}.{name}")
                flat_names.update(flat.metadata()[0] if flat.requires_grad else ())
    return bool(flat_names) and flat_names <= names
