"""The parts of torch that its own DistributedDataParallel is made of."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_BROADCAST_BYTES = 64 * 2**20


def broadcast_together(tensors: list[torch.Tensor], source: int, group: Any) -> None:
    """Broadcast in place, in few messages. `source` is a rank within `group`."""
    if tensors and group.size() > 1:
        dist._broadcast_coalesced(group, tensors, _BROADCAST_BYTES, source)


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the backward pass that is running now has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
