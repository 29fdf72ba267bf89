"""Take apart what a script saves or a module returns, so that it can be compared without the script's classes."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Mapping
from typing import Any, TypedDict

import torch

from .parameters import WRAPPED_ATTRIBUTES, Model
from .pieces import has_data, piece_of
from .torch_private import DTensor

OPTIMIZER = "optimizer state"
SHARDS = "per-rank weights"
METADATA = "fairscale's shard metadata"
DEEPEST = 20


class SaveRecord(TypedDict):
    file: str  # Its name, by which the two runs' files are matched.
    path: str  # The same for saves that overwrite each other, and for no others.
    step: int
    leaves: dict[str, Any]  # Tensors, numbers and text, by their path in the saved object.
    layouts: dict[str, str]  # The paths of the parts whose format depends on the library, and what each holds.


def take_apart(saved: object, file: str, file_path: str, step: int, sizes: dict[str, int], copy: str) -> SaveRecord:
    """`sizes` gives each parameter's whole size, which tells a shard from a whole tensor."""
    record = SaveRecord(file=file, path=file_path, step=step, leaves={}, layouts={})

    def visit(value: Any, path: str, parents: tuple[int, ...]) -> None:
        if id(value) in parents or len(parents) > DEEPEST:
            return
        if isinstance(value, torch.nn.Module):
            model = Model(value)
            pieces = {name: slot.weight for name, slot in model.slots.items()}
            pieces.update(model.buffers())
            if any(piece["group"] for piece in pieces.values()):
                record["layouts"][path] = SHARDS
            value = {name: piece["values"] for name, piece in pieces.items()}
        elif hasattr(value, "local_shards"):  # torch's ShardedTensor.
            value = [shard.tensor for shard in value.local_shards()]
        if not (parts := _parts(value)):
            record["leaves"][path] = _leaf(value, copy)
            return
        if not any(map(path.startswith, record["layouts"])) and (layout := _layout(parts, sizes)):
            record["layouts"][path] = layout
        for key, part in parts.items():
            visit(part, f"{path}[{key!r}]", (*parents, id(value)))

    visit(saved, "", ())
    return record


def leaves_of(output: object, copy: str) -> dict[str, Any]:
    return take_apart(output, "", "", 0, {}, copy)["leaves"]


def parameter_named(key: str, names: Mapping[str, object]) -> str | None:
    """The parameter that a state dict's key stands for, whatever prefix a wrapper gave it."""
    words = [word for word in key.split(".") if word not in WRAPPED_ATTRIBUTES]
    return next((name for start in range(len(words)) if (name := ".".join(words[start:])) in names), None)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return {key if isinstance(key, (str, int)) else f"#{at}": value[key] for at, key in enumerate(value)}
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, torch.optim.Optimizer):
        return {"state": list(value.state.values()), "param_groups": len(value.param_groups)}
    is_record = hasattr(value, "__dict__") and not (isinstance(value, (torch.Tensor, enum.Enum)) or callable(value))
    return vars(value) if is_record else None


def _leaf(value: Any, copy: str) -> Any:
    if isinstance(value, torch.Tensor):
        local = value.detach().to_local() if isinstance(value, DTensor) else value.detach().to_dense()  # type: ignore[attr-defined]
        return local.to("cpu", copy=True) if has_data(local) else "a tensor with no data"
    if type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "O") in "biuf":
        return torch.tensor(value.tolist(), dtype=torch.float64) if value.ndim else value.item()
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, (str, os.PathLike)):
        return str(value).replace(copy, ".")
    if isinstance(value, (set, frozenset)):
        return repr(sorted(map(repr, value)))
    text = repr(value)
    return f"a {type(value).__name__}" if callable(value) or " at 0x" in text else text


def _layout(parts: Mapping[Any, Any], sizes: dict[str, int]) -> str | None:
    if {"state", "param_groups"} <= parts.keys():
        return OPTIMIZER
    if {"param_metadata", "buffer_names"} <= parts.keys():
        return METADATA
    return SHARDS if any(_is_shard(str(key), value, sizes) for key, value in parts.items()) else None


def _is_shard(key: str, value: Any, sizes: dict[str, int]) -> bool:
    if isinstance(value, DTensor):
        return bool(piece_of(value)["group"]) or math.prod(value.device_mesh.shape) == 1
    if hasattr(value, "local_shards") or "flat_param" in key:
        return True
    name = parameter_named(key, sizes)
    return name is not None and isinstance(value, torch.Tensor) and value.dim() == 1 and value.numel() < sizes[name]
