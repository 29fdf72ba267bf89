"""Cut a merged checkpoint into fairscale's per-rank files for another number of ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from fs_compat._shards.merge import Shards
from fs_compat._shards.metadata import Backing, Layout, chunk_size, modern_key, padding_of, write_metadata
from fs_compat._shards.pieces import Pieces
from fs_compat._torch.checkpoint_files import module_versions, with_module_versions
from fs_compat.convert import _infer, _paths
from fs_compat.convert._checkpoint import RANK_KEYS, Checkpoint
from fs_compat.convert._merge_model import HOW_TO_GIVE_METADATA
from fs_compat.convert._models import Model
from fs_compat.convert._optimizer import Optimizer
from fs_compat.convert._report import ConvertError
from fs_compat.convert._tree import ABSENT, KeyPath, get, replaced


class _NewRank(NamedTuple):
    rank: int
    world_size: int


_ALONE = _NewRank(0, 1)  # how every rank holds a tensor that is not split


def reshard(checkpoint: Checkpoint, ranks: int) -> Iterator[tuple[str, object]]:
    """Each new file's name and contents."""
    if not checkpoint.optimizers and not any(model.layout for model in checkpoint.models):
        raise ConvertError(f"--ranks needs to know the model's units, and the files do not say. {HOW_TO_GIVE_METADATA}")
    for rank, name in enumerate(_file_names(checkpoint.files, ranks)):
        yield name, _tree_for(checkpoint, _NewRank(rank, ranks))


def _file_names(old_files: Sequence[Path], ranks: int) -> list[str]:
    """In the old files' style, unless that gives two ranks one name, as when the number was in a folder's."""
    names: list[str] = []
    for rank in range(ranks):
        if path := _paths.name_of_rank(old_files, rank):
            names.append(path.name)
    if len(set(names)) == ranks:
        return names
    return [f"rank{rank}.pt" for rank in range(ranks)]


def _tree_for(checkpoint: Checkpoint, new: _NewRank) -> object:
    tree, old_ranks = checkpoint.trees[0], len(checkpoint.files)
    changes: dict[KeyPath, object] = dict.fromkeys(checkpoint.left_out, ABSENT)
    for model in checkpoint.main_models:
        if not model.layout:
            continue
        if _is_local_state_dict(model, model.layout, old_ranks):
            changes[model.path] = _weights(model, model.layout, new)
        if model.metadata_path is not None:
            changes[model.metadata_path] = _metadata(model, model.layout, new)
    for optimizer in checkpoint.optimizers:
        if not optimizer.was_gathered:
            changes[optimizer.path] = _optimizer_state(optimizer, new)
        elif new.rank and old_ranks > 1:  # It suits any number of ranks, and is saved by those that saved it before.
            changes[optimizer.path] = checkpoint.at(optimizer.path)[1]

    for key in RANK_KEYS:
        if checkpoint.at((key,)) == list(range(old_ranks)):
            changes[key,] = new.rank
    world_size = get(tree, ("world_size",))
    if type(world_size) is int and world_size == old_ranks:
        changes["world_size",] = new.world_size
    return replaced(tree, changes)


def _is_local_state_dict(model: Model, layout: Layout, old_ranks: int) -> bool:
    if model.shards:
        return True
    # Unflattened at one rank, only the wrappers' traces tell local_state_dict() from state_dict().
    is_flattened = any(backing.is_flat for backing in layout.backings)
    return old_ranks == 1 and not is_flattened and not _infer.unit_paths(model.saved)


def _unsplit_keys(model: Model, layout: Layout) -> set[str]:
    """At one rank every tensor is whole, and only the mark of an expert says which are to stay so."""
    if model.shards and len(model.shards.weights) > 1:
        return model.shards.whole
    return layout.expert_keys


def _shard(backing: Backing, tensors: Sequence[Pieces], new: _NewRank) -> Pieces:
    if new.world_size == 1 and not backing.is_flat:
        return tensors[0]  # It keeps its shape.
    size = chunk_size(backing.numel, new.world_size)
    padding = padding_of(backing.numel, new.rank, new.world_size)
    elements = Pieces.chain(tensors).cut(new.rank * size, (size - padding,))
    return Pieces.chain([elements, Pieces.of(torch.zeros(padding, dtype=elements.dtype))])


def _weights(model: Model, layout: Layout, new: _NewRank) -> object:
    unsplit = _unsplit_keys(model, layout)
    shards = {}
    for backing in layout.backings:
        tensors = [model.state[name] for name in backing.names]
        shards[backing.key] = _shard(backing, tensors, _ALONE if backing.key in unsplit else new)
    aliases = (model.shards or Shards([model.saved], [layout])).aliases
    weights = {}
    for key in map(modern_key, model.saved):
        owner = aliases.get(key, key)
        if owner in shards:
            weights[key] = shards[owner]
        else:
            weights[key] = model.state[key]
    return with_module_versions(weights, module_versions(model.saved))


def _metadata(model: Model, layout: Layout, new: _NewRank) -> object:
    unsplit = _unsplit_keys(model, layout)

    def with_padding(backing: Backing) -> Backing:
        if backing.key in unsplit:
            return replace(backing, padding=0)
        return replace(backing, padding=padding_of(backing.numel, new.rank, new.world_size))

    return write_metadata(layout.map_backings(with_padding))


def _optimizer_state(optimizer: Optimizer, new: _NewRank) -> object:
    state = {}
    for parameter, tensor in optimizer.keyed_tensors():
        entries = [optimizer.state.get(name, {}) for name in tensor.backing.names]
        if not entries[0]:
            continue
        state[parameter] = dict(entries[0])
        for key, value in entries[0].items():
            if isinstance(value, Pieces):
                values = [entry[key] for entry in entries]
                state[parameter][key] = _shard(tensor.backing, values, _ALONE if tensor.is_whole else new)
    return {**optimizer.saved, "state": state}
