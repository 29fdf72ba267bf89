"""The insides of `nn.Module` that a sharding wrapper cannot do without."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table. Writing to it skips the checks and hooks of `setattr`."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


class Wrapper(nn.Module):
    """A module that stands in for its child, and is told of conversions and loads."""

    _inner_name: str

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            inner = vars(self).get("_modules", {}).get(self._inner_name)
            if inner is None or name in ("__deepcopy__", "__getnewargs__", "__getnewargs_ex__"):
                raise
        return getattr(inner, name)

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, self._inner_name)[key]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__()  # type: ignore[no-untyped-call,no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _before_conversion(self) -> None:
        """`.to()`, `.half()` or the like is about to change the tensors."""

    def _after_conversion(self) -> None: ...

    def _before_load(self, state: dict[str, Any], prefix: str) -> None:
        """`state` is torch's own copy, and its keys under `prefix` are about to be loaded."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._before_conversion()
        try:
            return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self._after_conversion()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._before_load(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _address_to_inner(self, state: dict[str, Any], prefix: str) -> None:
        """Rename the keys that are not this wrapper's own, so that torch hands them to the child."""
        own = {*self._parameters, *self._buffers, *self._modules}
        if type(self).set_extra_state is not nn.Module.set_extra_state:
            own.add("_extra_state")
        for key in [key for key in state if key.startswith(prefix)]:
            if (rest := key.removeprefix(prefix)).partition(".")[0] not in own:
                state[f"{prefix}{self._inner_name}.{rest}"] = state.pop(key)


class _Versions(dict[str, Any]):
    def __init__(self, versions: Mapping[str, Any], clean: Callable[[str], str]) -> None:
        super().__init__({clean(path): version for path, version in versions.items()})
        self._clean = clean

    def get(self, path: str, default: Any = None) -> Any:
        return super().get(self._clean(path), default)


def with_module_versions(state: Mapping[str, Any], clean: Callable[[str], str]) -> Mapping[str, Any]:
    """Let each module find the version that it saved, though wrappers have changed its path."""
    if (versions := getattr(state, "_metadata", None)) is None:
        return state
    twin: Any = collections.OrderedDict(state)
    twin._metadata = _Versions(versions, clean)
    return twin  # type: ignore[no-any-return]


def new_state_dict() -> dict[str, Any]:
    state: Any = collections.OrderedDict()
    state._metadata = collections.OrderedDict()
    return state  # type: ignore[no-any-return]


class AbsentWeight(torch.Tensor):
    """Has a weight's shape, dtype and device but no data. Any use says why."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> "AbsentWeight":
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "This weight is sharded, and exists only while the FSDP unit that owns it runs. "
            "Call the unit itself, or use the weight inside `with model.summon_full_params():`."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded weight of shape {tuple(self.shape)}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return AbsentWeight, (self.shape, self.dtype, self.device)

    def __deepcopy__(self, memo: Any) -> "AbsentWeight":
        return self
