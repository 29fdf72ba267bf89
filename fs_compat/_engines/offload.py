"""Let the gradients of offloaded shards add up over backward passes.

FSDP1 overwrites such a gradient, and FSDP2 makes the host wait for each unit in order to add to it. So an engine
never sees the earlier gradient, which is added on the host when the pass is over.
"""

from collections.abc import Sequence

import torch
from torch import nn


class EarlierGradients:
    def __init__(self, shards: Sequence[nn.Parameter], device: torch.device) -> None:
        self._shards, self._device = shards, device
        self._aside: dict[nn.Parameter, tuple[torch.Tensor, bool]] = {}  # Each gradient, and whether it is all zeros.

    def set_aside(self) -> None:
        """A whole gradient from no_sync() is on the GPU, and stays for autograd to add to."""
        for shard in self._shards:
            gradient = shard.grad
            if gradient is None:
                self._aside.pop(shard, None)  # zero_grad() came after a pass under no_sync().
            elif gradient.is_cpu:
                is_zero = not gradient.any()
                self._aside[shard] = gradient if is_zero else gradient.clone(), is_zero  # FSDP1 reuses its memory.
                shard.grad = None

    def add_back(self) -> bool:
        """Return whether two gradients were added up."""
        # The host is about to read what the GPU sends, and to change shards that it may still be reading.
        torch.accelerator.current_stream(self._device).synchronize()
        added = False
        for shard, (earlier, is_zero) in list(self._aside.items()):
            if shard.grad is None:
                shard.grad = earlier
            elif not shard.grad.is_cpu:
                continue
            elif not is_zero:
                shard.grad.add_(earlier)
                added = True
            del self._aside[shard]
        return added
