"""Let a script that was written for GPUs run on the CPU, and still believe that it has them."""

import contextlib
import functools
import importlib
import sys
import threading
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.overrides import TorchFunctionMode

from . import streams, torch_private
from .patching import Function, around, caller, change_arguments

_CPU = torch.device("cpu")
_MEMORY = 80 << 30
_PROPERTIES = types.SimpleNamespace(name="CPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)
_TENSOR_TYPES = ["Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double"]


def to_cpu(device: Any) -> Any:
    """The CPU in place of any way to name a GPU. All else passes."""
    if isinstance(device, str):
        return "cpu" if device.partition(":")[0] == "cuda" else device
    return _CPU if type(device) is int or (isinstance(device, torch.device) and device.type == "cuda") else device


class _MapDevices(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "to" and len(args) > 1:
            args = (args[0], to_cpu(args[1]), *args[2:])
        elif name == "type" and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace(".cuda.", "."), *args[2:])
        if not kwargs:
            return func(*args)
        if "device" in kwargs and func is not torch.device:
            kwargs = {**kwargs, "device": to_cpu(kwargs["device"])}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)


def install(project: str, gpus: int) -> None:
    """Patch this process for good. Only code under `project` is told that there are GPUs."""
    streams.install()
    _map_tensors()
    _map_wrappers()
    _map_autocast()
    _answer_questions(project, gpus)


def map_fsdp_options(module_name: str) -> None:
    """For the FullyShardedDataParallel in that module of fairscale or fs_compat."""
    fsdp = sys.modules[module_name].FullyShardedDataParallel
    change_arguments(fsdp, "__init__", compute_device=to_cpu, state_dict_device=to_cpu)


def map_rng_tracker() -> None:
    """Keep fairscale's model parallel random streams on the CPU's generator, as fs_compat does."""
    tracking: Any = importlib.import_module("fairscale.nn.model_parallel.random")
    tracking._set_cuda_rng_state = _set_rng_state

    @around(tracking, "model_parallel_cuda_manual_seed")
    def as_with_a_gpu(seed_streams: Function, seed: int) -> None:
        with mock.patch.object(torch.cuda, "is_available", lambda: True):
            seed_streams(seed)

    @around(tracking.CudaRNGStatesTracker, "add")
    def add_cpu_stream(add: Function, *args: Any, **kwargs: Any) -> None:
        with mock.patch.object(torch.cuda, "manual_seed", torch.default_generator.manual_seed):
            add(*args, **kwargs)


def _map_tensors() -> None:
    def under_mode(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        with _MapDevices():
            return function(*args, **kwargs)

    # A mode holds neither in other threads nor during the backward pass, where checkpoints run the user's code again.
    contextlib.ExitStack().enter_context(_MapDevices())
    torch_private.around_backward_engine(under_mode)

    @around(threading.Thread, "start")
    def start_under_mode(start: Function, thread: Any) -> None:
        thread.run = functools.partial(under_mode, thread.run)
        start(thread)

    @around(torch.nn.Module, "to")
    def move_module(to: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return to(module, *map(to_cpu, args), **{name: to_cpu(value) for name, value in kwargs.items()})

    generator = torch.Generator

    class MakesCpuGenerators(type):
        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            return generator(to_cpu(device))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, generator)

    vars(torch)["Generator"] = MakesCpuGenerators("Generator", (), {})
    torch_private.map_default_devices(to_cpu)
    change_arguments(torch, "load", map_location=lambda location: "meta" if str(location) == "meta" else "cpu")
    around(torch, "set_default_tensor_type")(
        lambda set_type, name: set_type(name.replace(".cuda.", ".") if isinstance(name, str) else name)
    )
    vars(torch.cuda).update({f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TENSOR_TYPES})


def _map_wrappers() -> None:
    change_arguments(DeviceMesh, "__init__", device_type=to_cpu)
    change_arguments(FullyShardedDataParallel, "__init__", device_id=lambda _: _CPU)
    ddp = torch.nn.parallel.DistributedDataParallel
    change_arguments(ddp, "__init__", device_ids=lambda _: None, output_device=lambda _: None)
    stream: Any = torch.cpu.Stream
    stream.synchronize = streams.do_nothing  # FSDP1 calls it when offloading.


def _map_autocast() -> None:
    """On the CPU, CUDA's autocast and scalers turn themselves off, and a run would say nothing about them."""
    vars(torch.cuda.amp.common)["amp_definitely_not_available"] = lambda: False
    change_arguments(torch.amp.GradScaler, "__init__", device=to_cpu)

    @around(torch.autocast, "__init__")
    def on_cpu(init: Function, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        init(self, to_cpu(device_type), dtype or torch.get_autocast_dtype(device_type), *args, **kwargs)

    def tell_cuda_too(original: Function, *args: Any) -> Any:
        # Checkpoints and custom functions ask for CUDA's state, to restore it in the backward pass.
        result = original(*args)
        enabled = torch.is_autocast_enabled("cpu")
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu") if enabled else torch.float16)
        return result

    around(torch.autocast, "__enter__")(tell_cuda_too)
    around(torch.autocast, "__exit__")(tell_cuda_too)


def _answer_questions(project: str, gpus: int) -> None:
    current = [0]

    def set_device(device: Any) -> None:
        current[0] = device if isinstance(device, int) else torch.device(device).index or 0

    def for_the_project(owner: object, name: str, answer: Callable[[], Any]) -> None:
        # Libraries must hear the truth, or they would call into CUDA.
        @around(owner, name)
        def ask(original: Function, *args: Any, **kwargs: Any) -> Any:
            return answer() if caller().f_code.co_filename.startswith(project) else original(*args, **kwargs)

    for_the_project(torch.distributed, "is_nccl_available", lambda: True)
    for_the_project(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    for owner in (torch.cuda, torch.accelerator):
        for_the_project(owner, "is_available", lambda: True)
        for_the_project(owner, "device_count", lambda: gpus)
    vars(torch.accelerator).update(
        set_device_index=set_device, current_device_index=lambda: current[0], synchronize=streams.do_nothing
    )
    idle = ["init", "empty_cache", "ipc_collect", "set_stream", "set_per_process_memory_fraction"]
    idle += ["reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats"]
    vars(torch.cuda).update(
        dict.fromkeys(idle, streams.do_nothing),
        Stream=streams.Stream,
        Event=streams.Event,
        default_stream=streams.current,
        device=contextlib.nullcontext,
        set_device=set_device,
        current_device=lambda: current[0],
        is_bf16_supported=lambda *args, **kwargs: True,
        get_device_name=lambda device=None: _PROPERTIES.name,
        get_device_properties=lambda device=None: _PROPERTIES,
        get_device_capability=lambda device=None: (_PROPERTIES.major, _PROPERTIES.minor),
        mem_get_info=lambda device=None: (_MEMORY, _MEMORY),
        memory_summary=lambda *args, **kwargs: "",
        get_rng_state=lambda device=None: torch.get_rng_state(),
        get_rng_state_all=lambda: [torch.get_rng_state()],
        set_rng_state=_set_rng_state,
    )
    vars(torch.cuda.nvtx).update(dict.fromkeys(["range_push", "range_pop", "mark"], streams.do_nothing))


def _set_rng_state(state: torch.Tensor, device: object = None) -> None:
    if state.shape == torch.get_rng_state().shape:  # A real GPU's, from an old checkpoint, is of no use here.
        torch.set_rng_state(state)
