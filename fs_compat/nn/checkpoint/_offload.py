"""Keep a checkpoint's inputs in the CPU's memory, without making the host wait.

torch's `save_on_cpu` blocks the host unless it pins, and then it makes the inputs contiguous, so that the recomputation
could choose other kernels.
"""

from typing import Any, NamedTuple

import torch


class _Offloaded(NamedTuple):
    copy: torch.Tensor
    device: torch.device
    arrived: Any  # An event, on a GPU.


def offloading() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_send, _fetch)


def _send(tensor: torch.Tensor) -> _Offloaded:
    if not tensor.is_cuda:
        return _Offloaded(tensor.detach().cpu(), tensor.device, None)
    copy = tensor.detach().to("cpu", non_blocking=True)  # torch pins the copy, and keeps its strides.
    return _Offloaded(copy, tensor.device, torch.cuda.current_stream(tensor.device).record_event())


def _fetch(offloaded: _Offloaded) -> torch.Tensor:
    copy, device, arrived = offloaded
    if arrived is not None:
        torch.cuda.current_stream(device).wait_event(arrived)  # The recomputation may start on another stream.
    return copy.to(device, non_blocking=arrived is not None)
