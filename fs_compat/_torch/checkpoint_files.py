"""The private names that torch's checkpoint files are made of."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch


def _without_subclass(rebuild: Callable[..., Any], _type: object, arguments: tuple[Any, ...], _state: object) -> Any:
    return rebuild(*arguments)


# What a pickle may call to get a tensor. Attributes, which fairscale sets on every tensor it saves, are dropped.
TENSOR_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _without_subclass,
    "torch._tensor._rebuild_from_type": _without_subclass,
}


def storage_class(dtype: torch.dtype) -> Any:
    name = torch.storage._dtype_to_storage_type_map().get(dtype)
    return getattr(torch, name) if name else torch.UntypedStorage


def tensor_recipe(storage: object, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    """What `__reduce__` gives for a contiguous tensor that fills `storage`."""
    strides = torch.empty(shape, device="meta").stride()
    arguments: tuple[Any, ...] = (storage, 0, shape, strides, False, OrderedDict())
    if storage_class(dtype) is torch.UntypedStorage:
        return torch._utils._rebuild_tensor_v3, (*arguments, dtype)
    return torch._utils._rebuild_tensor_v2, arguments


def module_versions(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """The entry that `state_dict()` makes for every module, in the order of the model. Copying a dict loses it."""
    versions = getattr(state_dict, "_metadata", None)
    return versions if isinstance(versions, Mapping) and all(isinstance(key, str) for key in versions) else {}


def with_module_versions(state: Mapping[str, Any], versions: Mapping[str, Any]) -> dict[str, Any]:
    state_dict = OrderedDict(state)
    if versions:
        vars(state_dict)["_metadata"] = OrderedDict(versions)
    return state_dict


def map_legacy_file(path: Path, unpickler: type[pickle.Unpickler]) -> Any:
    """Load the format from before torch 1.6 without reading its tensors, which `torch.load` cannot."""
    sizes: dict[str, int] = {}
    offsets: dict[str, int] = {}
    mapped = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=path.stat().st_size)

    class Reader(unpickler):  # type: ignore[misc, valid-type]
        def find_class(self, module: str, name: str) -> Any:
            if module.startswith("torch") and name.endswith("Storage") and name != "UntypedStorage":
                return torch.serialization.StorageType(name)
            return super().find_class(module, name)

        def persistent_load(self, saved: Any) -> Any:
            if saved[0] == "module":
                return saved[1]
            _, kind, key, _, numel, _ = saved
            dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
            size = sizes[key] = numel * dtype.itemsize
            data = mapped[offsets[key] : offsets[key] + size] if offsets else torch.UntypedStorage(size, device="meta")
            return torch.storage.TypedStorage(wrap_storage=data, dtype=dtype, _internal=True)

    with path.open("rb") as file:
        for _ in ("magic number", "protocol", "system"):
            Reader(file).load()
        start = file.tell()
        Reader(file).load()  # The tensors' bytes follow the pickle, so a first pass has to find its end.
        keys, end = Reader(file).load(), file.tell()
        for key in keys:
            offsets[key] = end + 8  # after the count of elements
            end = offsets[key] + sizes[key]
        if end > mapped.nbytes():
            raise EOFError("it ends before its last tensor")
        file.seek(start)
        return Reader(file).load()


def flatten_for_dcp(state: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """The flat keys of torch.distributed.checkpoint, and the planner's record of their nesting."""
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    return flatten_state_dict(dict(state))


def dcp_location(file_name: str, offset: int, length: int) -> object:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file_name, offset, length)
