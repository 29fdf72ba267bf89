"""The formats that can be written. Each is first planned, so that its size is known and its faults come early."""

import json
import shutil
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fs_compat._shards.pieces import Pieces
from fs_compat.convert._archive import Advance, Archive, write_bytes
from fs_compat.convert._report import ConvertError

_SAFETENSORS_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.bool: "BOOL",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
}


@dataclass(frozen=True)
class Output:
    tensor_count: int
    tensor_bytes: int
    write: Callable[[Path, Advance], None]
    names: Collection[str] = ()  # of the files in it, if it is a folder


def count_and_bytes(tensors: Collection[Pieces]) -> tuple[int, int]:
    return len(tensors), sum(tensor.nbytes for tensor in tensors)


def plan_pt(value: object) -> Output:
    archive = Archive(value)

    def write(path: Path, advance: Advance) -> None:
        with path.open("wb") as file:
            archive.write(file, advance)

    return Output(*count_and_bytes(archive.tensors), write)


def plan_folder(contents: Callable[[], Iterable[tuple[str, object]]], copies: Sequence[Path] = ()) -> Output:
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
    header: dict[str, object] = {"__metadata__": {**texts, "format": "pt"}}
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # which keeps each one aligned
    offset = 0
    for name in names:
        tensor = tensors[name]
        if (dtype := _SAFETENSORS_DTYPES.get(tensor.dtype)) is None:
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

    return Output(*count_and_bytes(tensors.values()), write)
