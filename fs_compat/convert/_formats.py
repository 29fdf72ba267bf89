"""The formats that can be written. Each is first planned, so that its size is known and its faults come early."""

import json
import math
import shutil
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fs_compat._containers import map_leaves
from fs_compat._shards.pieces import Pieces
from fs_compat._torch.checkpoint_files import dcp_location, flatten_for_dcp
from fs_compat.convert._archive import Advance, Archive, write_bytes
from fs_compat.convert._models import as_pieces
from fs_compat.convert._report import ConvertError

_SAFETENSORS_DTYPES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_DCP_CHUNK = 32 << 20  # A rank that loads any of a chunk reads all of it.
_DCP_FILE = "__0_0.distcp"


@dataclass(frozen=True)
class Output:
    tensor_count: int
    tensor_bytes: int
    write: Callable[[Path, Advance], None]
    names: Collection[str] = ()  # of the files in it, if it is a folder


def _totals(tensors: Collection[Pieces]) -> tuple[int, int]:
    return len(tensors), sum(tensor.nbytes for tensor in tensors)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plan_pt(value: Any) -> Output:
    archive = Archive(value)

    def write(path: Path, advance: Advance) -> None:
        with path.open("wb") as file:
            archive.write(file, advance)

    return Output(*_totals(archive.tensors), write)


def plan_folder(contents: Callable[[], Iterable[tuple[str, Any]]], copies: Sequence[Path] = ()) -> Output:
    """`contents()` gives each file's name and value. It is asked again for writing, so that only one is ever held."""
    names, count, size = [file.name for file in copies], 0, 0
    for name, value in contents():
        planned = plan_pt(value)
        names.append(name)
        count += planned.tensor_count
        size += planned.tensor_bytes

    def write(path: Path, advance: Advance) -> None:
        path.mkdir()
        for name, value in contents():
            plan_pt(value).write(path / name, advance)
        for file in copies:
            shutil.copyfile(file, path / file.name)

    return Output(count, size, write, names)


def plan_safetensors(tensors: Mapping[str, Pieces], texts: Mapping[str, str]) -> Output:
    """The library's own writer needs every tensor in memory. A tied weight is written under each of its names."""
    if sys.byteorder != "little":
        raise ConvertError("safetensors cannot be written on a big-endian machine. Write a .pt file")
    header: dict[str, Any] = {"__metadata__": {**texts, "format": "pt"}}
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # which keeps each one aligned
    offset = 0
    for name in names:
        tensor = tensors[name]
        if (dtype := _SAFETENSORS_DTYPES.get(dtype_name(tensor.dtype))) is None:
            raise ConvertError(f"safetensors cannot hold {name!r}, which is {tensor.dtype}. Write a .pt file")
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def write(path: Path, advance: Advance) -> None:
        with path.open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for name in names:
                write_bytes(tensors[name], file, advance)

    return Output(*_totals(tensors.values()), write)


def plan_dcp(tree: Mapping[str, Any]) -> Output:
    """torch's own writer keeps a copy of every tensor until its file is closed."""
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.storage import WriteResult

    behind: dict[int, Pieces] = {}

    def placeholder(value: Any) -> Any:
        if not isinstance(tensor := as_pieces(value), Pieces):
            return value
        behind[id(empty := torch.empty(0))] = tensor
        return empty

    hollow = map_leaves(placeholder, tree)
    flat, nesting = flatten_for_dcp(hollow)
    described: dict[str, Any] = {}
    tensors: dict[Pieces, list[tuple[torch.Size, Archive]]] = {}
    places: dict[Archive, list[dcp.MetadataIndex]] = {}
    for key, value in flat.items():
        if (tensor := behind.get(id(value))) is None:
            described[key] = dcp.BytesStorageMetadata()
            places[Archive(map_leaves(lambda leaf: behind.get(id(leaf), leaf), value))] = [dcp.MetadataIndex(key)]
            continue
        if tensor not in tensors:  # Tied names point at the same bytes.
            tensors[tensor] = [(offsets, Archive(chunk)) for offsets, chunk in _rows(tensor)]
        chunks = [dcp.ChunkStorageMetadata(at, torch.Size(chunk.tensors[0].shape)) for at, chunk in tensors[tensor]]
        properties = dcp.TensorProperties(dtype=tensor.dtype)
        described[key] = dcp.TensorStorageMetadata(properties, torch.Size(tensor.shape), chunks)
        for index, (offsets, archive) in enumerate(tensors[tensor]):
            places.setdefault(archive, []).append(dcp.MetadataIndex(key, offsets, index))

    def write(path: Path, advance: Advance) -> None:
        path.mkdir()
        results = []
        with (path / _DCP_FILE).open("wb") as file:
            for archive, indexes in places.items():
                start = file.tell()
                archive.write(file, advance)
                length = file.tell() - start
                results += [WriteResult(index, length, dcp_location(_DCP_FILE, start, length)) for index in indexes]
        FileSystemWriter(path).finish(dcp.Metadata(described, planner_data=nesting), [results])

    return Output(*_totals(tensors), write, [_DCP_FILE, ".metadata"])


def _rows(tensor: Pieces) -> list[tuple[torch.Size, Pieces]]:
    if tensor.nbytes <= _DCP_CHUNK:
        return [(torch.Size([0] * len(tensor.shape)), tensor)]
    count, *rest = tensor.shape
    step = max(1, _DCP_CHUNK * count // tensor.nbytes)
    return [
        (torch.Size([row] + [0] * len(rest)), tensor.cut(row * math.prod(rest), (min(step, count - row), *rest)))
        for row in range(0, count, step)
    ]
