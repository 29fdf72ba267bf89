"""Watch the functions that save tensors: record what they are given, and keep them off the real files."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from . import saves, torch_private
from .imports import Finders
from .loops import Training
from .parameters import Models
from .patching import Function, around, caller, package_of
from .protocol import Job
from .records import Records
from .writes import Guard

_LIBRARIES = {"torch", "fairscale", "fs_compat"}  # They save objects in order to send them.


class Savers:
    def __init__(self, job: Job, records: Records, models: Models, guard: Guard) -> None:
        self._copy = job["copy"]
        self._records = records
        self._models = models
        self._guard = guard
        self._buffers: dict[int, int] = {}  # How many were saved to, by step.

    def install(self, finders: Finders, training: Training) -> None:
        around(torch, "save")(self._torch_save)
        # These open files in compiled code, out of Python's sight.
        _change_path(torch.ScriptModule, "save", 1, "filename", self._prepare_to_write)
        _change_path(torch.ScriptFunction, "save", 1, "filename", self._prepare_to_write)
        if hasattr(getattr(torch, "export", None), "save"):
            _change_path(torch.export, "save", 1, "f", self._prepare_to_write)
        _change_path(torch, "load", 0, "f", self._guard.path_to_read)
        if hasattr(torch.jit, "load"):  # torch 2.16 has no TorchScript.
            _change_path(torch.jit, "load", 0, "f", self._guard.path_to_read)
        finders.after_import("safetensors", self._guard_safetensors)
        for module in ("safetensors.torch", "safetensors.numpy"):
            finders.after_import(module, lambda name=module: self._watch_safetensors(sys.modules[name]))  # type: ignore[misc]
        finders.after_import("numpy", self._watch_numpy)
        finders.after_import("torch.distributed.checkpoint", self._watch_distributed_checkpoint)
        training.watch_result = self._note_result

    def _record(self, saved: object, target: Any) -> None:
        step = self._records.steps
        if not isinstance(target, (str, os.PathLike)):
            target = getattr(target, "name", None)
        if isinstance(target, (str, os.PathLike)):
            path = os.path.abspath(target).replace(self._copy, ".")
            name = os.path.basename(path)
        else:
            count = self._buffers[step] = self._buffers.get(step, 0) + 1
            name = "a buffer" if count == 1 else f"buffer #{count}"
            path = _of_this_rank(name)
        self._write(saved, name, path)

    def _write(self, saved: object, name: str, path: str) -> None:
        with self._records.recording():
            record = saves.take_apart(saved, name, path, self._records.steps, self._models.sizes(), self._copy)
            self._records.write("save", record)

    def _note_result(self, function: str, result: object) -> None:
        if result is not None and _is_plain_data(result):
            self._write(result, f"{function}()", _of_this_rank(function))

    def _torch_save(self, save: Function, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        if package_of(caller()) not in _LIBRARIES:
            self._record(obj, f)
        f = self._guard.path_to_write(f)
        if not isinstance(f, (str, os.PathLike)) or self._guard.may_write(f):
            save(obj, f, *args, **kwargs)

    def _prepare_to_write(self, path: Any) -> Any:
        twin = self._guard.path_to_write(path)
        self._guard.before_write(twin)
        return twin

    def _guard_safetensors(self) -> None:
        _change_path(sys.modules["safetensors"], "serialize_file", 1, "filename", self._prepare_to_write)
        _change_path(sys.modules["safetensors"], "safe_open", 0, "filename", self._guard.path_to_read)

    def _watch_safetensors(self, module: object) -> None:
        def record(save: Function, /, *args: Any, **kwargs: Any) -> Any:
            if package_of(caller()) not in _LIBRARIES:
                tensors = args[0] if args else kwargs.get("tensors", kwargs.get("tensor_dict"))
                is_file = save.__name__ == "save_file"
                self._record(tensors, args[1] if is_file and args[1:] else kwargs.get("filename"))
            return save(*args, **kwargs)

        around(module, "save_file")(record)
        around(module, "save")(record)

    def _watch_numpy(self) -> None:
        def record(save: Function, /, file: Any, *args: Any, **kwargs: Any) -> Any:
            if caller().f_code.co_filename.startswith(self._copy):  # Libraries keep caches this way.
                self._record([*args, kwargs] if kwargs else args, file)
            return save(file, *args, **kwargs)

        for name in ("save", "savez", "savez_compressed"):
            around(sys.modules["numpy"], name)(record)

    def _watch_distributed_checkpoint(self) -> None:
        def record(state: Any, path: Any, is_collective: bool) -> None:
            self._record(_gathered(state) if is_collective else state, path)

        torch_private.before_distributed_save(record)


def _of_this_rank(name: str) -> str:
    return f"{name} of rank {dist.get_rank() if dist.is_initialized() else os.environ.get('RANK', 0)}"


def _is_plain_data(value: object, depth: int = 0) -> bool:
    """Objects such as a trainer hold the library's own state, which a migration changes."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return depth < saves.DEEPEST and all(_is_plain_data(item, depth + 1) for item in value)
    return value is None or isinstance(value, (torch.Tensor, int, float, str)) or type(value).__module__ == "numpy"


def _gathered(value: Any) -> Any:
    """A distributed checkpoint holds whole tensors, however they were sharded. Every rank is here to save it."""
    if isinstance(value, Mapping):
        return {key: _gathered(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_gathered(item) for item in value]
    if isinstance(value, torch_private.DTensor):
        return value.detach().to(value.device_mesh.device_type).full_tensor().cpu()  # type: ignore[attr-defined]
    if not hasattr(value, "local_shards"):  # torch's ShardedTensor.
        return value
    device = "cpu" if "gloo" in dist.get_backend() else "cuda"
    whole = torch.zeros(value.size(), dtype=value.dtype, device=device)
    for shard in value.local_shards():
        box = tuple(slice(at, at + size) for at, size in zip(shard.metadata.shard_offsets, shard.tensor.shape))
        whole[box] = shard.tensor.detach()
    dist.all_reduce(whole, group=torch_private.group_of_sharded_tensor(value))
    return whole.cpu()


def _change_path(owner: object, name: str, position: int, keyword: str, change: Function) -> None:
    """Like `change_arguments`, which needs the signature that compiled functions lack."""

    @around(owner, name)
    def with_change(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        if keyword in kwargs:
            kwargs[keyword] = change(kwargs[keyword])
        elif position < len(arguments):
            arguments[position] = change(arguments[position])
        return original(*arguments, **kwargs)
