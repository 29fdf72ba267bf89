"""GPipe's clock: at each tick, every partition takes the micro-batch that the one before it has just finished.

One thread queues all the work, and the GPUs overlap because it does not wait for them. The order is fairscale's, so
dropout draws the same numbers. Autograd prefers the newest node that is ready, so backward runs the clock in reverse.
"""

from collections.abc import Sequence

import torch
from torch import nn

from fs_compat.nn.pipe import _differences, _handover
from fs_compat.nn.pipe._batches import Batch
from fs_compat.nn.pipe._recomputation import autocast_dtypes, run_checkpointed


def run(
    partitions: Sequence[nn.Sequential], devices: list[torch.device], batches: list[Batch], checkpoints: int
) -> None:
    """Replace each micro-batch with its output. The first `checkpoints` of them are checkpointed."""
    devices = [_with_index(device) for device in devices]
    _differences.check_devices(devices)
    if any(autocast_dtypes(device) for device in devices):
        _differences.autocast_reaches_partitions()
    for tick in range(len(batches) + len(partitions) - 1):
        busy = [(stage, tick - stage) for stage in range(len(partitions)) if 0 <= tick - stage < len(batches)]
        # Copies come first: each waits for all that has been queued on its source.
        for stage, chunk in busy:
            if stage > 0:
                batches[chunk] = _handover.send(batches[chunk], devices[stage], stage)
        for stage, chunk in busy:
            device = devices[stage]
            if stage > 0:
                _handover.receive(device, stage)
            with torch.cuda.device(device if device.type == "cuda" else -1):  # -1 changes nothing.
                if chunk < checkpoints:
                    batches[chunk] = run_checkpointed(partitions[stage], device, batches[chunk])
                else:
                    batches[chunk] = batches[chunk].through(partitions[stage])


def _with_index(device: torch.device) -> torch.device:
    """The device as a tensor on it would name it."""
    return torch.empty(0, device=device).device
