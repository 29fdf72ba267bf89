"""Find the tensors that outlive a checkpointed forward, wherever they are kept: by a hook, in a global, in a closure.

The forward itself keeps none, as it saves nothing for backward. So they are among the garbage collector's new objects.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fs_compat._containers import take_tensors
from fs_compat._torch.recomputation import is_activation_since, next_node_number, storage_owner


def run_and_look(forward: Callable[[], Any], known: Callable[[], Sequence[torch.Tensor]]) -> tuple[Any, bool]:
    """Return the result, and whether the forward left a tensor with a graph outside it and outside `known()`."""
    first_node, was_enabled = next_node_number(), gc.isenabled()
    gc.disable()  # A collection would move new objects to an older generation.
    try:
        result = forward()
        survivors = _new_activations(first_node, [*take_tensors(result)[0], *known()])
    finally:
        if was_enabled:
            gc.enable()
    if survivors:
        gc.collect(0)  # They may be garbage in a cycle.
    return result, any(survivor() is not None for survivor in survivors)


def _new_activations(first_node: int, expected: Sequence[torch.Tensor]) -> list["weakref.ref[torch.Tensor]"]:
    ignored = {id(tensor) for tensor in expected} | {id(storage_owner(tensor)) for tensor in expected}
    tensors = []
    for new in gc.get_objects(0):
        # isinstance would run the code of proxies and lazy modules.
        if issubclass(type(new), torch.Tensor):
            tensors.append(new)
        elif issubclass(type(new), torch.autograd.function.FunctionCtx):
            ignored.update(map(id, vars(new).values()))  # Kept for a custom backward, and not for the loss.
    activations = []
    for tensor in tensors:
        if id(tensor) not in ignored and is_activation_since(tensor, first_node):
            activations.append(weakref.ref(tensor))
    return activations
