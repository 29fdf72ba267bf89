"""The broadcast that torch's own DistributedDataParallel uses."""

import torch
import torch.distributed as dist

from fs_compat._torch.support import private

_BROADCAST_BYTES = 64 * 2**20
_broadcast_coalesced = private("torch.distributed", "_broadcast_coalesced")


def broadcast_together(tensors: list[torch.Tensor], source: int, group: dist.ProcessGroup) -> None:
    """Broadcast in place, in few messages. `source` is a rank within `group`."""
    if tensors and group.size() > 1:
        _broadcast_coalesced(group, tensors, _BROADCAST_BYTES, source)
