"""Turn the parts of a tensor, a model or a checkpoint into one part of another number. Nothing is read or copied."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fs_compat._shards.metadata import Backing, Layout
from fs_compat._shards.pieces import Pieces
from fs_compat._torch.checkpoint_files import module_versions, with_module_versions
from fs_compat.convert._blueprint import Cut
from fs_compat.convert._models import Model
from fs_compat.convert._optimizer import Optimizer


@dataclass(frozen=True)
class NewPart:
    """Part `index` of `count`."""

    index: int
    count: int


def cut_tensor(parts: Sequence[Pieces], cut: Cut, new: NewPart) -> Pieces:
    if len(parts) == new.count:
        return parts[new.index]
    shape, dtype = part_shape(parts[0].shape, cut, new.count), parts[0].dtype
    spans = list(_spans(cut, len(parts), new))
    if cut.dim == 0:
        width = math.prod(shape[1:])
        runs = [parts[part].cut(span.start * width, (len(span) * width,)) for part, span in spans]
        return Pieces.chain(runs).cut(0, shape)

    def read_rows(start: int, stop: int) -> torch.Tensor:
        return torch.cat([parts[part].rows(start, stop)[:, span.start : span.stop] for part, span in spans], dim=1)

    return Pieces.by_rows(read_rows, shape, dtype)


def _spans(cut: Cut, old_count: int, new: NewPart) -> Iterator[tuple[int, range]]:
    """Which of the old parts' rows or columns make the new part, in order."""
    offset = 0  # of the block in each old part
    for block in cut.blocks:
        old_length, new_length = block // old_count, block // new.count
        for part in range(old_count):
            start = max(new.index * new_length - part * old_length, 0)
            stop = min((new.index + 1) * new_length - part * old_length, old_length)
            if start < stop:
                yield part, range(offset + start, offset + stop)
        offset += old_length


def part_shape(shape: tuple[int, ...], cut: Cut | None, count: int) -> tuple[int, ...]:
    if cut is None:
        return shape
    return (*shape[: cut.dim], cut.length // count, *shape[cut.dim + 1 :])


def _cut_backing(backing: Backing, cuts: Mapping[str, Cut], count: int) -> Backing:
    shapes = []
    for name, shape in zip(backing.names, backing.shapes, strict=True):
        shapes.append(part_shape(shape, cuts.get(name), count))
    return replace(backing, shapes=tuple(shapes))


def cut_layout(layout: Layout, cuts: Mapping[str, Cut], count: int) -> Layout:
    return layout.map_backings(lambda backing: _cut_backing(backing, cuts, count))


def cut_model(parts: Sequence[Model], cuts: Mapping[str, Cut], new: NewPart, records: Mapping[str, Any]) -> Model:
    first = parts[0]
    state = dict(first.state)
    made: dict[Pieces, Pieces] = {}  # Tied names go on sharing one tensor.
    for name, tensor in first.state.items():
        if name in cuts:
            if tensor not in made:
                made[tensor] = cut_tensor([part.state[name] for part in parts], cuts[name], new)
            state[name] = made[tensor]
    versions = dict(module_versions(first.state))
    for module, record in records.items():
        versions[module] = {**versions.get(module, {}), **record}
    layout = first.layout and cut_layout(first.layout, cuts, new.count)
    return replace(first, state=with_module_versions(state, versions), layout=layout)


def cut_optimizer(parts: Sequence[Optimizer], cuts: Mapping[str, Cut], new: NewPart) -> Optimizer:
    first = parts[0]
    state = {name: dict(entry) for name, entry in first.state.items()}
    for name in state.keys() & cuts.keys():
        for key, value in first.state[name].items():
            if isinstance(value, Pieces):
                state[name][key] = cut_tensor([part.state[name][key] for part in parts], cuts[name], new)
    groups = []
    for group in first.groups:
        groups.append([replace(tensor, backing=_cut_backing(tensor.backing, cuts, new.count)) for tensor in group])
    return replace(first, state=state, groups=groups)
