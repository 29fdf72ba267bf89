"""The part of a tensor that one rank holds, and how parts make the whole again. No collective is needed for either."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, TypedDict

import torch
import torch.distributed as dist

from . import torch_private
from .torch_private import DTensor


class Piece(TypedDict):
    shape: list[int]  # Of the whole.
    group: list[int]  # The ranks whose pieces make the whole. Empty if this piece is all of it.
    corner: list[int]  # Where the values start. A single number counts in the flattened whole.
    strides: list[int]  # Of the flattened whole, if it is not in the order of its indices.
    values: torch.Tensor | None  # None stands for zeros.


def ranks_of(group: Any) -> list[int]:
    """Scripts also pass stand-in groups, which shard nothing."""
    return torch_private.group_ranks(group) if isinstance(group, dist.ProcessGroup) and group.size() > 1 else []


def has_data(tensor: torch.Tensor) -> bool:
    """FSDP frees the storage of tensors that live on, and reading one would crash the process."""
    return not tensor.is_meta and (torch_private.storage_size(tensor) > 0 or not tensor.numel())


def piece_of(tensor: torch.Tensor) -> Piece:
    """A plain tensor or a DTensor as a piece that shares its memory."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        whole = tensor.to_dense()
        flat = whole.reshape(-1) if has_data(whole) else None
        return Piece(shape=list(whole.shape), group=[], corner=[0], strides=[], values=flat)
    place = tensor.device_mesh.get_coordinate() or ()
    across = tuple(at if how.is_replicate() else slice(None) for at, how in zip(place, tensor.placements))
    group = tensor.device_mesh.mesh[across].flatten().tolist()
    corner, values = list(torch_private.dtensor_corner(tensor)), tensor.to_local()
    if len(corner) < 2:
        corner, values = corner or [0], values.reshape(-1)
    group = group if len(group) > 1 else []
    return Piece(shape=list(tensor.shape), group=group, corner=corner, strides=[], values=values)


def copied(piece: Piece, scale: float = 1.0) -> Piece:
    copy = piece.copy()
    if (values := piece["values"]) is not None:
        values = values.to("cpu", copy=True)  # A copy on the GPU would count as the script's memory.
        copy["values"] = values if scale == 1 else values.float() / scale
    return copy


def assemble(pieces: Iterable[Piece]) -> torch.Tensor:
    """The flattened whole, in double precision."""
    parts = list(pieces)
    whole = torch.zeros(math.prod(parts[0]["shape"]), dtype=torch.float64)
    for piece in parts:
        if (values := piece["values"]) is not None and values.numel():
            target = whole if len(piece["corner"]) == 1 else whole.view(piece["shape"])
            box = tuple(slice(start, start + size) for start, size in zip(piece["corner"], values.shape))
            target[box] += values.real + values.imag if values.is_complex() else values
    if strides := parts[0]["strides"]:
        return whole.as_strided(parts[0]["shape"], strides).reshape(-1)
    return whole
