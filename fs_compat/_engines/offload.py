"""Let the gradients of offloaded shards add up over backward passes.

FSDP1 overwrites such a gradient, and FSDP2 makes the host wait for each unit in order to add to it. So an engine
never sees the earlier gradient, which is added on the host when the pass is over.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn


class _Earlier(NamedTuple):
    gradient: torch.Tensor
    is_zero: bool


class EarlierGradients:
    """The gradients that a unit's shards had before the present backward pass."""

    def __init__(self, shards: Sequence[nn.Parameter], device: torch.device) -> None:
        self._shards = shards
        self._device = device
        self._aside: dict[nn.Parameter, _Earlier] = {}

    def set_aside(self) -> None:
        """A whole gradient from no_sync() is on the GPU, and stays for autograd to add to."""
        for shard in self._shards:
            gradient = shard.grad
            if gradient is None:
                self._aside.pop(shard, None)  # zero_grad() came after a pass under no_sync().
            elif gradient.is_cpu:
                is_zero = not gradient.any()
                if not is_zero:
                    gradient = gradient.clone()  # FSDP1 reuses its memory.
                self._aside[shard] = _Earlier(gradient, is_zero)
                shard.grad = None

    def add_back(self) -> bool:
        """Return whether two gradients were added up."""
        # The host is about to read what the GPU sends, and to change shards that it may still be reading.
        torch.accelerator.current_stream(self._device).synchronize()
        added = False
        for shard, (earlier, is_zero) in list(self._aside.items()):
            if shard.grad is None:
                shard.grad = earlier
            elif not shard.grad.is_cpu:  # From no_sync(). The earlier one waits until this is reduced.
                continue
            elif not is_zero:
                shard.grad.add_(earlier)
                added = True
            del self._aside[shard]
        return added
