"""Let a script that was written for GPUs run on the CPU, and still believe that it has them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.overrides import TorchFunctionMode

from . import old_torch, streams, torch_private
from .generators import Generators
from .patching import Function, around, caller, change_arguments, package_of

_CPU = torch.device("cpu")
_MEMORY = 80 << 30
_PROPERTIES = types.SimpleNamespace(name="CPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)
_TENSOR_TYPES = ["Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double"]
# Lightning refuses to start without GPUs. The others ask only in order to keep the GPU's random state.
_TOLD_OF_GPUS = (
    *("lightning", "pytorch_lightning"),
    *("fairscale.nn.checkpoint", "fairscale.nn.model_parallel.random"),
    *("fs_compat.nn.checkpoint", "fs_compat.nn.model_parallel.random"),
)
_FOR_GOOD = contextlib.ExitStack()


def _names_gpu(device: Any) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def to_cpu(device: Any) -> Any:
    """The CPU in place of any way to name a GPU. All else passes."""
    if not _names_gpu(device):
        return device
    return "cpu" if isinstance(device, str) else _CPU


def install(project: str, gpus: int, through_library: bool = False) -> Generators:
    """Patch this process for good."""
    generators = Generators()
    generators.install(gpus)
    streams.install()
    _map_tensors(generators)
    _map_moves(generators)
    _map_wrappers()
    if torch_private.RELEASE >= (2, 4):
        _map_autocast()
    else:
        old_torch.map_autocast()
    _answer_questions(functools.partial(_hears_of_gpus, project + os.sep, through_library), gpus, generators)
    return generators


def map_fsdp_options(module_name: str) -> None:
    """For the FullyShardedDataParallel in that module of fairscale or fs_compat."""
    fsdp = sys.modules[module_name].FullyShardedDataParallel
    change_arguments(fsdp, "__init__", compute_device=to_cpu, state_dict_device=to_cpu)


def map_rng_tracker() -> None:
    """fairscale's model parallel streams would wait for CUDA to start before they set its generator."""
    tracking: Any = importlib.import_module("fairscale.nn.model_parallel.random")
    tracking._set_cuda_rng_state = torch.cuda.set_rng_state


def _map_tensors(generators: Generators) -> None:
    class MapDevices(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
            if func is torch.device and len(args) == 1 and type(args[0]) is int:  # It would ask for an accelerator.
                return func("cuda", args[0])
            if name == "__get__" or func is torch.device:
                return func(*args, **kwargs)
            device = kwargs.get("device")
            if device is not None:
                kwargs["device"] = to_cpu(device)
            elif name == "to" and len(args) > 1 and not isinstance(args[1], torch.dtype):
                device, args = args[1], (args[0], to_cpu(args[1]), *args[2:])
            elif name == "type" and len(args) > 1 and ".cuda." in str(args[1]):
                device, args = "cuda", (args[0], args[1].replace(".cuda.", "."), *args[2:])
            if _names_gpu(device):
                generators.note_gpu()
            if kwargs.get("pin_memory"):
                kwargs["pin_memory"] = False
            if torch_private.RELEASE < (2, 8):
                func = functools.partial(old_torch.with_half_kernels, func)
            return generators.run(func, name, args, kwargs, device)

    def under_mode(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        with torch_private.function_mode(MapDevices):
            return function(*args, **kwargs)

    # A mode holds neither in other threads nor during the backward pass, where checkpoints run the user's code again.
    _FOR_GOOD.enter_context(torch_private.function_mode(MapDevices))
    torch_private.around_backward_engine(under_mode)

    @around(threading.Thread, "start")
    def start_under_mode(start: Function, thread: Any) -> None:
        thread.run = functools.partial(under_mode, thread.run)
        start(thread)

    generator = torch.Generator

    class MakesCpuGenerators(type):
        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            return generator(to_cpu(device))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, generator)

    vars(torch)["Generator"] = MakesCpuGenerators("Generator", (), {})
    torch_private.map_default_devices(to_cpu)
    change_arguments(torch, "load", map_location=lambda location: "meta" if str(location) == "meta" else "cpu")
    vars(torch.cuda).update({f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TENSOR_TYPES})


def _map_moves(generators: Generators) -> None:
    """The ways to put something on a GPU that the mode does not see."""

    @around(torch.Tensor, "cuda")
    def move_tensor(cuda: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        generators.note_gpu()
        generators.move(tensor)
        return tensor

    @around(torch.nn.Module, "cuda")
    def move_module(cuda: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        generators.note_gpu()
        return module

    @around(torch.nn.Module, "to")
    def convert_module(to: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if any(map(_names_gpu, [*args, *kwargs.values()])):
            generators.note_gpu()
        return to(module, *map(to_cpu, args), **{name: to_cpu(value) for name, value in kwargs.items()})

    @around(torch, "set_default_tensor_type")
    def set_default_type(set_type: Function, name: Any) -> None:
        # torch.cuda's types are torch's own here, and a script names one only to have its tensors on the GPU.
        generators.is_default_device = not isinstance(name, str) or ".cuda." in name
        generators.uses_gpu |= generators.is_default_device
        set_type(name.replace(".cuda.", ".") if isinstance(name, str) else name)

    def set_default_device(set_device: Function, device: Any) -> None:
        generators.is_default_device = _names_gpu(device)
        generators.uses_gpu |= generators.is_default_device
        set_device(device)

    if hasattr(torch, "set_default_device"):
        around(torch, "set_default_device")(set_default_device)


def _map_wrappers() -> None:
    if device_mesh := sys.modules.get("torch.distributed.device_mesh"):
        change_arguments(device_mesh.DeviceMesh, "__init__", device_type=to_cpu)
    change_arguments(FullyShardedDataParallel, "__init__", device_id=lambda _: _CPU)
    ddp = torch.nn.parallel.DistributedDataParallel
    change_arguments(ddp, "__init__", device_ids=lambda _: None, output_device=lambda _: None)
    if stream := getattr(torch.cpu, "Stream", None):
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


def _hears_of_gpus(project: str, through_library: bool, frame: types.FrameType) -> bool:
    """Most libraries must hear the truth, or they would call into CUDA."""
    if frame.f_code.co_filename.startswith(project) or frame.f_globals.get("__name__", "").startswith(_TOLD_OF_GPUS):
        return True
    package = package_of(frame)
    return through_library and package not in ("torch", "fairscale", "fs_compat") and _names_fairscale(package)


@functools.lru_cache(maxsize=None)
def _names_fairscale(package: str) -> bool:
    module = sys.modules.get(package)
    files = [file for folder in getattr(module, "__path__", []) for file in Path(folder).rglob("*.py")]
    if not files and getattr(module, "__file__", None):
        files = [Path(vars(module)["__file__"])]
    return any(b"fairscale" in file.read_bytes() for file in files)


def _answer_questions(hears_of_gpus: Callable[[types.FrameType], bool], gpus: int, generators: Generators) -> None:
    current = [0]

    def set_device(device: Any) -> None:
        current[0] = device if isinstance(device, int) else torch.device(device).index or 0

    def pretend(owner: object, name: str, answer: Callable[[], Any]) -> None:
        @around(owner, name)
        def ask(original: Function, *args: Any, **kwargs: Any) -> Any:
            return answer() if hears_of_gpus(caller()) else original(*args, **kwargs)

    pretend(torch.distributed, "is_nccl_available", lambda: True)
    pretend(torch.cuda, "is_initialized", lambda: generators.uses_gpu)
    pretend(torch.cuda, "is_available", lambda: True)
    pretend(torch.cuda, "device_count", lambda: gpus)
    if hasattr(torch, "accelerator"):
        pretend(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        pretend(torch.accelerator, "is_available", lambda: True)
        pretend(torch.accelerator, "device_count", lambda: gpus)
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
    )
    vars(torch.cuda.nvtx).update(dict.fromkeys(["range_push", "range_pop", "mark"], streams.do_nothing))
