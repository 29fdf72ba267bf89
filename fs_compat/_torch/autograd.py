"""Where autograd is, in a forward and in a backward pass."""

from collections.abc import Callable, Iterable

import torch
from torch.autograd.graph import Node

from fs_compat._torch.support import private

# The number that the next node of the graph will get. Each thread counts for itself, and each GPU's backward has one.
next_node_number: Callable[[], int] = private("torch", "_C._autograd._get_sequence_nr")
# Reentrant checkpointing starts a backward pass within another. Outside any, this is NO_PASS.
current_pass: Callable[[], int] = private("torch", "_C._current_graph_task_id")
NO_PASS = -1
# Inside a tensor's hook, the node that is about to get the gradient.
current_node: Callable[[], Node] = private("torch", "_C._current_autograd_node")
# Callbacks run in the order in which they were queued, and may queue others.
after_this_pass: Callable[[Callable[[], None]], None] = private(
    "torch.autograd", "Variable._execution_engine.queue_callback"
)


def hook_point(tensor: torch.Tensor, numbers: range) -> torch.Tensor | None:
    """The tensor to hook for an output, or None unless it was computed by a node with one of these `numbers`.

    A view loses its hooks when it is changed in place, so its base is preferred.
    """
    for candidate in (tensor._base, tensor):
        if candidate is None:
            continue
        node = candidate.grad_fn
        if node is not None and node._sequence_nr() in numbers:
            return candidate
    return None


def devices_of(starts: Iterable[Node], numbers: range) -> set[torch.device]:
    """Where autograd runs the nodes `starts`, and those after them that have one of these `numbers`."""
    devices: set[torch.device] = set()
    seen = set(starts)
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        for gradient in node._input_metadata:  # A node runs on the thread of its incoming gradients' device.
            devices.add(gradient.device)
        for following, _ in node.next_functions:
            if following is not None and following not in seen and following._sequence_nr() in numbers:
                seen.add(following)
                waiting.append(following)
    return devices
