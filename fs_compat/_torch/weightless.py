"""Run a model's constructor with no memory for its weights, and no GPU or other ranks.

On the meta device alone, a constructor cannot read any value, and many do: `[x.item() for x in torch.linspace(...)]`.
So parameters and large tensors go to the meta device, while small tensors stay real.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fs_compat._containers import leaves, map_leaves
from fs_compat._torch.support import private

_MOST_REAL_ELEMENTS = 1 << 18
_META = torch.device("meta")


class _LargeOnMeta(TorchDispatchMode):
    """At this level even `torch.Tensor(rows, columns)` is seen, which ignores the default device."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            with contextlib.suppress(RuntimeError):  # A real mask can index a meta tensor, and a meta mask cannot.
                if func is torch.ops.aten.index.Tensor:
                    return func(*args, **kwargs)
            return _on_meta(func, args, kwargs)
        makes_a_tensor = not func.is_view and not func._schema.is_mutable
        if makes_a_tensor and (tensors or "device" in kwargs):
            with contextlib.suppress(RuntimeError):  # Its size may depend on values.
                hollow = _on_meta(func, args, kwargs)
                if isinstance(hollow, torch.Tensor) and hollow.numel() > _MOST_REAL_ELEMENTS:
                    return hollow
        return func(*args, **kwargs)


def _to_meta(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.to(_META)
    return value


def _on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves(_to_meta, (args, kwargs))
    if "device" in kwargs:
        kwargs = {**kwargs, "device": _META}
    return func(*args, **kwargs)


class _NoMoves(TorchFunctionMode):
    """Tensors stay where they are: there may be no GPU, and nothing can leave the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (torch.Tensor.cuda, torch.Tensor.cpu, torch.Tensor.pin_memory):
            return args[0]
        if kwargs.get("device") not in (None, "meta", _META):
            kwargs["device"] = "cpu"
        if func is torch.Tensor.to:
            if len(args) > 1 and isinstance(args[1], int):  # a GPU's number
                args = (args[0], "cpu", *args[2:])
            copy = kwargs.pop("copy", False)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            return args[0].to(_META if device == _META else None, dtype, copy=copy)
        if func == vars(torch._C.TensorBase)["data"].__set__ and args[0].is_meta:
            return func(args[0], args[1].to(_META))
        if func is torch._C._nn._parse_to and args and isinstance(args[0], int):  # from `module.to(0)`
            args = ("cpu", *args[1:])
        return func(*args, **kwargs)


def _hollow_out(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
    """In place, since the constructor may hold the parameter, and tie it to another module."""
    if not parameter.is_meta:
        hollow = torch.Tensor._make_subclass(type(parameter), parameter.data.to(_META), parameter.requires_grad)
        vars(hollow).update(vars(parameter))
        torch.utils.swap_tensors(parameter, hollow)


@contextlib.contextmanager
def weightless() -> Iterator[None]:
    hook = nn.modules.module.register_module_parameter_registration_hook(_hollow_out)
    with hook, _NoMoves(), _LargeOnMeta():  # type: ignore[no-untyped-call]
        yield


def start_lone_process_group() -> None:
    """A world of one rank, whose collectives do nothing and which opens no socket."""
    store = private("torch.testing._internal.distributed.fake_pg", "FakeStore")()
    dist.init_process_group("fake", store=store, rank=0, world_size=1)
