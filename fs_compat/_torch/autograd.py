"""Where autograd is, in a forward and in a backward pass."""

from collections.abc import Callable

import torch

from fs_compat._torch.support import private

# The number that the next node of the graph will get.
next_node_number: Callable[[], int] = private("torch", "_C._autograd._get_sequence_nr")
# Reentrant checkpointing starts a backward pass within another. Outside any, this is NO_PASS.
current_pass: Callable[[], int] = private("torch", "_C._current_graph_task_id")
NO_PASS = -1
after_this_pass: Callable[[Callable[[], None]], None] = private(
    "torch.autograd", "Variable._execution_engine.queue_callback"
)


def hook_point(tensor: torch.Tensor, first_node: int) -> torch.Tensor | None:
    """The tensor to hook for an output, or None if it was computed before `first_node`.

    A view loses its hooks when it is changed in place, so its base is preferred.
    """
    for candidate in (tensor._base, tensor):
        if candidate is not None and (node := candidate.grad_fn) is not None and node._sequence_nr() >= first_node:
            return candidate
    return None
