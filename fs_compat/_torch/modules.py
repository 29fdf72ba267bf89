"""The insides of `nn.Module` that a sharding wrapper cannot do without."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

# If a wrapper took these from its child, a copy or a pickle of it would be one of the child alone.
_COPYING_METHODS = ("__deepcopy__", "__getnewargs__", "__getnewargs_ex__")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table. Writing to it skips the checks and hooks of `setattr`."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


class Wrapper(nn.Module):
    """A module that stands in for its child, and is told of conversions and loads."""

    _inner_name: str

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # There is no child yet while the wrapper is being built or unpickled.
            if name in _COPYING_METHODS or not _has_registered(self, self._inner_name):
                raise
        return getattr(super().__getattr__(self._inner_name), name)

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, self._inner_name)[key]

    def _before_conversion(self) -> None:
        """`.to()`, `.half()` or the like is about to change the tensors."""

    def _after_conversion(self) -> None:
        """It has changed them, or has failed half way."""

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


def address_to_inner(wrapper: Wrapper, state: dict[str, Any], prefix: str) -> None:
    """Rename the keys that are not the wrapper's own, so that torch hands them to the child."""
    has_extra_state = type(wrapper).set_extra_state is not nn.Module.set_extra_state
    for key in list(state):
        if not key.startswith(prefix):
            continue
        path = key.removeprefix(prefix)
        name = path.partition(".")[0]
        is_own = _has_registered(wrapper, name) or (has_extra_state and name == "_extra_state")
        if not is_own:
            state[f"{prefix}{wrapper._inner_name}.{path}"] = state.pop(key)


def _has_registered(module: nn.Module, name: str) -> bool:
    """Whether the module itself has a parameter, a buffer or a child of this name."""
    try:
        nn.Module.__getattr__(module, name)  # It looks at just those three.
    except AttributeError:
        return False
    return True


class _Versions(dict[str, Any]):
    """torch asks a state dict's `_metadata` for each module's version with `get(path)`."""

    def __init__(self, versions: Mapping[str, Any], clean: Callable[[str], str]) -> None:
        super().__init__({clean(path): version for path, version in versions.items()})
        self._clean = clean

    def get(self, path: str, default: Any = None) -> Any:
        return super().get(self._clean(path), default)


def with_findable_versions(state: Mapping[str, Any], clean: Callable[[str], str]) -> Mapping[str, Any]:
    """Let each module find the version that it saved, though wrappers have changed its path."""
    versions = getattr(state, "_metadata", None)
    if versions is None:
        return state
    twin: Any = collections.OrderedDict(state)
    twin._metadata = _Versions(versions, clean)
    return twin  # type: ignore[no-any-return]


def new_state_dict() -> dict[str, Any]:
    """What `nn.Module.state_dict` starts from. Modules record their versions only if it has `_metadata`."""
    state: Any = collections.OrderedDict()
    state._metadata = collections.OrderedDict()
    return state  # type: ignore[no-any-return]


class AbsentWeight(torch.Tensor):
    """Has a weight's shape, dtype and device but no data. Any use says why."""

    @staticmethod
    def __new__(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> "AbsentWeight":
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            "This weight is sharded, and exists only while the FSDP unit that owns it runs. "
            "Call the unit itself, or use the weight inside `with model.summon_full_params():`."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded weight of shape {tuple(self.shape)}>"

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object, ...]]:
        return AbsentWeight, (self.shape, self.dtype, self.device)

    def __deepcopy__(self, memo: object) -> "AbsentWeight":
        return self
