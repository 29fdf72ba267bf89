"""`torch.cuda`, whose bindings the CPU build lacks, on top of `torch.accelerator`."""

import contextlib

import torch
from torch import accelerator, cuda

DEVICES = 4  # As in csrc/state.h.
_CUDA = 1  # c10::DeviceType::CUDA


def _index(device=None):
    if isinstance(device, int):
        return device
    if device is None or torch.device(device).index is None:
        return accelerator.current_device_index()
    return torch.device(device).index


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)


class Event(torch.Event):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, "cuda")


@contextlib.contextmanager
def _on_stream(stream):
    if stream is None:
        yield
        return
    device, previous = _index(), accelerator.current_stream(stream.device)
    accelerator.set_stream(stream)
    try:
        yield
    finally:
        accelerator.set_stream(previous)
        accelerator.set_device_index(device)


def _exchange_device(index):
    if index < 0:
        return -1
    previous = _index()
    accelerator.set_device_index(index)
    return previous


def install(library):
    cuda._initialized = True
    cuda._lazy_init = cuda.random._lazy_init = cuda.init = cuda.empty_cache = lambda: None
    cuda.is_available = cuda.is_initialized = cuda.is_bf16_supported = lambda *args, **kwargs: True
    cuda._is_in_bad_fork = cuda.is_current_stream_capturing = cuda.graphs.is_current_stream_capturing = lambda: False
    cuda.get_device_capability = lambda device=None: (8, 0)
    cuda.get_device_name = lambda device=None: "simulated GPU"
    cuda.nccl.version = lambda: (2, 28, 0)

    cuda.device_count = cuda.random.device_count = lambda: DEVICES
    cuda.current_device = cuda.random.current_device = _index
    cuda.set_device = lambda device: accelerator.set_device_index(_index(device))
    cuda._exchange_device = cuda._maybe_exchange_device = _exchange_device
    cuda.default_generators = tuple(map(torch.ops.simulator.generator, range(DEVICES)))

    cuda.Stream = Stream
    cuda.Event = Event
    cuda.stream = _on_stream
    cuda.current_stream = lambda device=None: accelerator.current_stream(_index(device))
    cuda.default_stream = lambda device=None: torch.Stream(0, _index(device), _CUDA)
    cuda.synchronize = lambda device=None: accelerator.synchronize(_index(device))

    cuda.memory_allocated = lambda device=None: library.allocated_bytes(_index(device))
    cuda.max_memory_allocated = lambda device=None: library.peak_bytes(_index(device))
    cuda.reset_peak_memory_stats = lambda device=None: library.reset_peak(_index(device))
