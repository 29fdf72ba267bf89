"""Write `torch.save`'s format a block at a time. `torch.save` itself needs each tensor in one piece of memory."""

import ctypes
import io
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import torch

from fs_compat._shards.pieces import BLOCK_BYTES, Pieces, as_pieces
from fs_compat._torch.checkpoint_files import storage_class, tensor_recipe

Advance = Callable[[int], None]
_ALIGNMENT = 64  # of each record, so that `torch.load(mmap=True)` gives aligned tensors
_HEADER = 30 + 4 + 20  # of a record: its fixed part, the start of the padding field, and the zip64 field


def write_bytes(tensor: Pieces, file: IO[bytes], advance: Advance) -> None:
    for part in tensor.blocks():
        for block in part.split(BLOCK_BYTES // part.element_size()):
            block = block.resolve_conj().contiguous()
            if block.nbytes:
                file.write(memoryview((ctypes.c_char * block.nbytes).from_address(block.data_ptr())))
                advance(block.nbytes)


@dataclass(frozen=True)
class _Storage:
    index: int
    tensor: Pieces


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)  # the one that `weights_only=True` reads
        self.tensors: list[Pieces] = []

    def reducer_override(self, value: object) -> Any:
        if not isinstance(tensor := as_pieces(value), Pieces):
            return NotImplemented
        self.tensors.append(tensor)
        return tensor_recipe(_Storage(len(self.tensors) - 1, tensor), tensor.shape, tensor.dtype)

    def persistent_id(self, value: object) -> Any:
        if not isinstance(value, _Storage):
            return None
        kind = storage_class(value.tensor.dtype)
        length = value.tensor.nbytes if kind is torch.UntypedStorage else value.tensor.numel
        return "storage", kind, str(value.index), "cpu", length


class Archive:
    """One value, pickled and ready to be written."""

    def __init__(self, value: object) -> None:
        self._pickle = io.BytesIO()
        pickler = _Pickler(self._pickle)
        pickler.dump(value)
        self.tensors = pickler.tensors

    def write(self, file: IO[bytes], advance: Advance) -> None:
        """`file` may already hold other data, which the archive's offsets do not count."""
        window: Any = _Window(file)
        with zipfile.ZipFile(window, "w") as archive:

            def record(name: str) -> IO[bytes]:
                info = zipfile.ZipInfo(f"archive/{name}")
                padding = -(window.tell() + _HEADER + len(info.filename)) % _ALIGNMENT
                info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
                return archive.open(info, "w", force_zip64=True)

            small = {"data.pkl": self._pickle.getvalue(), "byteorder": sys.byteorder.encode(), "version": b"3\n"}
            for name, data in small.items():
                with record(name) as target:
                    target.write(data)
            for index, tensor in enumerate(self.tensors):
                with record(f"data/{index}") as target:
                    write_bytes(tensor, target, advance)


class _Window:
    """A file that seems to begin where it now ends."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._start = file, file.tell()
        self.write, self.flush = file.write, file.flush

    def tell(self) -> int:
        return self._file.tell() - self._start

    def seek(self, position: int) -> None:
        self._file.seek(self._start + position)
