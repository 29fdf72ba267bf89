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
class Share:
    """Part `index` of `count`."""

    index: int
    count: int


def cut_tensor(parts: Sequence[Pieces], cut: Cut, share: Share) -> Pieces:
    if len(parts) == share.count:
        return parts[share.index]
    shape, dtype = part_shape(parts[0].shape, cut, share.count), parts[0].dtype
    spans = list(_spans(cut, len(parts), share))
    if cut.dim == 0:
        width = math.prod(shape[1:])
        runs = [parts[part].cut(span.start * width, (len(span) * width,)) for part, span in spans]
        return Pieces.chain(runs).cut(0, shape)

    def read_rows(start: int, stop: int) -> torch.Tensor:
        return torch.cat([parts[part].rows(start, stop)[:, span.start : span.stop] for part, span in spans], dim=1)

    return Pieces.by_rows(read_rows, shape, dtype)


def _spans(cut: Cut, old_count: int, share: Share) -> Iterator[tuple[int, range]]:
    """Which of the old parts' rows or columns make the new part, in order."""
    offset = 0  # of the block in each old part
    for block in cut.blocks:
        old, new = block // old_count, block // share.count
        for part in range(old_count):
            start = max(share.index * new - part * old, 0)
            stop = min((share.index + 1) * new - part * old, old)
            if start < stop:
                yield part, range(offset + start, offset + stop)
        offset += old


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
    units = []
    for unit in layout.units:
        units.append(replace(unit, backings=tuple(_cut_backing(backing, cuts, count) for backing in unit.backings)))
    return replace(layout, units=tuple(units))


def cut_model(parts: Sequence[Model], cuts: Mapping[str, Cut], share: Share, records: Mapping[str, Any]) -> Model:
    first = parts[0]
    state = dict(first.state)
    made: dict[Pieces, Pieces] = {}  # Tied names go on sharing one tensor.
    for name, tensor in first.state.items():
        if name in cuts:
            if tensor not in made:
                made[tensor] = cut_tensor([part.state[name] for part in parts], cuts[name], share)
            state[name] = made[tensor]
    versions = dict(module_versions(first.state))
    for module, record in records.items():
        versions[module] = {**versions.get(module, {}), **record}
    layout = first.layout and cut_layout(first.layout, cuts, share.count)
    return replace(first, state=with_module_versions(state, versions), layout=layout)


def cut_optimizer(parts: Sequence[Optimizer], cuts: Mapping[str, Cut], share: Share) -> Optimizer:
    first = parts[0]
    state = {name: dict(entry) for name, entry in first.state.items()}
    for name in state.keys() & cuts.keys():
        for key, value in first.state[name].items():
            if isinstance(value, Pieces):
                state[name][key] = cut_tensor([part.state[name][key] for part in parts], cuts[name], share)
    groups = []
    for group in first.groups:
        groups.append([replace(slot, backing=_cut_backing(slot.backing, cuts, share.count)) for slot in group])
    return replace(first, state=state, groups=groups)
