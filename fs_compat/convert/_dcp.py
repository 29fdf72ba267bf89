"""Write a torch.distributed.checkpoint folder. torch's writer keeps a copy of every tensor until its file is closed."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch

from fs_compat._containers import map_leaves
from fs_compat._shards.pieces import Pieces, as_pieces
from fs_compat._torch.checkpoint_files import dcp_location, flatten_for_dcp
from fs_compat.convert._archive import Advance, Archive
from fs_compat.convert._formats import Output, count_and_bytes

_CHUNK_BYTES = 32 << 20  # A rank that loads any of a chunk reads all of it.
_DATA_FILE = "__0_0.distcp"


def plan_dcp(tree: Mapping[str, object]) -> Output:
    """The data file is a row of `torch.save` archives, one for each chunk of a tensor and for each other value."""
    # These are slow to import, and missing from a torch without torch.distributed.
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.storage import WriteResult

    flat, nesting = _flatten(tree)
    descriptions: dict[str, dcp.BytesStorageMetadata | dcp.TensorStorageMetadata] = {}
    chunks_of: dict[Pieces, list[tuple[torch.Size, Archive]]] = {}
    indexes_of: dict[Archive, list[dcp.MetadataIndex]] = {}
    for key, value in flat.items():
        if not isinstance(value, Pieces):
            descriptions[key] = dcp.BytesStorageMetadata()
            indexes_of[Archive(value)] = [dcp.MetadataIndex(key)]
            continue
        if value not in chunks_of:  # Tied names point at the same bytes.
            chunks_of[value] = _chunks(value)
        chunks = []
        for index, (offsets, archive) in enumerate(chunks_of[value]):
            chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(archive.tensors[0].shape)))
            indexes_of.setdefault(archive, []).append(dcp.MetadataIndex(key, offsets, index))
        properties = dcp.TensorProperties(dtype=value.dtype)
        descriptions[key] = dcp.TensorStorageMetadata(properties, torch.Size(value.shape), chunks)

    def write(path: Path, advance: Advance) -> None:
        path.mkdir()
        results = []
        with (path / _DATA_FILE).open("wb") as file:
            for archive, indexes in indexes_of.items():
                start = file.tell()
                archive.write(file, advance)
                length = file.tell() - start
                for index in indexes:
                    results.append(WriteResult(index, length, dcp_location(_DATA_FILE, start, length)))
        FileSystemWriter(path).finish(dcp.Metadata(descriptions, planner_data=nesting), [results])

    return Output(*count_and_bytes(chunks_of), write, [_DATA_FILE, ".metadata"])


def _flatten(tree: Mapping[str, object]) -> tuple[dict[str, object], object]:
    """torch opens a list only if it holds tensors, so an empty tensor stands in for each `Pieces` meanwhile."""
    pieces_of: dict[int, Pieces] = {}

    def to_stand_in(value: object) -> object:
        pieces = as_pieces(value)
        if not isinstance(pieces, Pieces):
            return value
        stand_in = torch.empty(0)
        pieces_of[id(stand_in)] = pieces
        return stand_in

    flat, nesting = flatten_for_dcp(map_leaves(to_stand_in, tree))
    return map_leaves(lambda leaf: pieces_of.get(id(leaf), leaf), flat), nesting


def _chunks(tensor: Pieces) -> list[tuple[torch.Size, Archive]]:
    """Runs of whole rows, each with its offsets in the tensor."""
    if tensor.nbytes <= _CHUNK_BYTES:
        return [(torch.Size([0] * len(tensor.shape)), Archive(tensor))]
    rows, *row_shape = tensor.shape
    step = max(1, _CHUNK_BYTES * rows // tensor.nbytes)
    chunks = []
    for row in range(0, rows, step):
        chunk = tensor.cut(row * math.prod(row_shape), (min(step, rows - row), *row_shape))
        chunks.append((torch.Size([row] + [0] * len(row_shape)), Archive(chunk)))
    return chunks
