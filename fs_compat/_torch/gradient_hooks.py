"""The parts of torch that its own DistributedDataParallel is made of."""

from collections.abc import Callable
from typing import Any

import torch

from fs_compat._torch.support import private

_BROADCAST_BYTES = 64 * 2**20
_broadcast_coalesced = private("torch.distributed", "_broadcast_coalesced")
_queue_callback = private("torch.autograd", "Variable._execution_engine.queue_callback")


def broadcast_together(tensors: list[torch.Tensor], source: int, group: Any) -> None:
    """Broadcast in place, in few messages. `source` is a rank within `group`."""
    if tensors and group.size() > 1:
        _broadcast_coalesced(group, tensors, _BROADCAST_BYTES, source)


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the backward pass that is running now has ended."""
    _queue_callback(callback)
