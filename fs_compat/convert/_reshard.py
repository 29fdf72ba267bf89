"""Cut a merged checkpoint into fairscale's per-rank files for another number of ranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fs_compat._shards.merge import Shards
from fs_compat._shards.metadata import Backing, Layout, chunk_size, modern_key, padding_of, write_metadata
from fs_compat._shards.pieces import Pieces
from fs_compat._torch.checkpoint_files import module_versions, with_module_versions
from fs_compat.convert import _infer, _paths
from fs_compat.convert._checkpoint import RANK_KEYS, Checkpoint, main_models
from fs_compat.convert._models import RECIPE, Model
from fs_compat.convert._optimizer import Optimizer
from fs_compat.convert._report import ConvertError
from fs_compat.convert._tree import ABSENT, KeyPath, get, replaced


def reshard(checkpoint: Checkpoint, ranks: int) -> Iterator[tuple[str, Any]]:
    """Each new file's name and contents."""
    if not checkpoint.optimizers and not any(model.layout for model in checkpoint.models):
        raise ConvertError(f"--ranks needs to know the model's units, and the files do not say. {RECIPE}")
    tree, old = checkpoint.trees[0], len(checkpoint.files)
    names = [_paths.name_of_rank(checkpoint.files, rank) for rank in range(ranks)]
    keeps_names = len({name.name for name in names if name}) == ranks
    for rank, name in enumerate(names):
        changes: dict[KeyPath, Any] = dict.fromkeys(checkpoint.left_out, ABSENT)
        for model in main_models(checkpoint):
            if model.layout:
                # Unflattened at one rank, only the wrappers' traces tell local_state_dict() from state_dict().
                unflattened = not any(backing.is_flat for backing in model.layout.backings)
                if model.shards or (old == 1 and unflattened and not _infer.unit_paths(model.saved)):
                    changes[model.path] = _weights(model, model.layout, rank, ranks)
                if model.metadata_path is not None:
                    changes[model.metadata_path] = _metadata(model.layout, _whole(model), rank, ranks)
        for optimizer in checkpoint.optimizers:
            if not optimizer.was_gathered:
                changes[optimizer.path] = _optimizer(optimizer, rank, ranks)
            elif rank and old > 1:  # It suits any number of ranks, and is saved by those that saved it before.
                changes[optimizer.path] = checkpoint.at(optimizer.path)[1]
        changes.update({(key,): rank for key in RANK_KEYS if checkpoint.at((key,)) == list(range(old))})
        if type(size := get(tree, ("world_size",))) is int and size == old:
            changes["world_size",] = ranks
        yield name.name if name and keeps_names else f"rank{rank}.pt", replaced(tree, changes)


def _whole(model: Model) -> set[str]:
    """At one rank every tensor is whole, and only the mark of an expert says which are to stay so."""
    assert model.layout is not None
    if model.shards and len(model.shards.weights) > 1:
        return model.shards.whole
    return {backing.key for unit in model.layout.units if unit.is_expert for backing in unit.backings}


def _shard(backing: Backing, tensors: Sequence[Pieces], rank: int, ranks: int) -> Pieces:
    if ranks == 1 and not backing.is_flat:
        return tensors[0]
    chunk, padding = chunk_size(backing.numel, ranks), padding_of(backing.numel, rank, ranks)
    own = Pieces.chain(tensors).cut(rank * chunk, (chunk - padding,))
    return Pieces.chain([own, Pieces.of(torch.zeros(padding, dtype=own.dtype))])


def _weights(model: Model, layout: Layout, rank: int, ranks: int) -> dict[str, Any]:
    whole = _whole(model)
    shards = {
        b.key: _shard(b, [model.state[name] for name in b.names], *((0, 1) if b.key in whole else (rank, ranks)))
        for b in layout.backings
    }
    aliases = (model.shards or Shards([model.saved], [layout])).aliases
    keys = [modern_key(key) for key in model.saved]
    weights = {key: shards[owner] if (owner := aliases.get(key, key)) in shards else model.state[key] for key in keys}
    return with_module_versions(weights, module_versions(model.saved))


def _metadata(layout: Layout, whole: set[str], rank: int, ranks: int) -> dict[str, Any]:
    units = []
    for unit in layout.units:
        backings = []
        for backing in unit.backings:
            padding = 0 if backing.key in whole else padding_of(backing.numel, rank, ranks)
            backings.append(replace(backing, padding=padding))
        units.append(replace(unit, backings=tuple(backings)))
    return write_metadata(replace(layout, units=tuple(units)))


def _optimizer(optimizer: Optimizer, rank: int, ranks: int) -> Mapping[str, Any]:
    state = {}
    for saved, slots in zip(optimizer.saved["param_groups"], optimizer.groups, strict=True):
        for position, slot in zip(saved["params"], slots, strict=True):
            entries = [optimizer.state.get(name, {}) for name in slot.backing.names]
            place = (0, 1) if slot.is_whole else (rank, ranks)
            if entries[0]:
                state[position] = {
                    key: _shard(slot.backing, [e[key] for e in entries], *place) if isinstance(value, Pieces) else value
                    for key, value in entries[0].items()
                }
    return {**optimizer.saved, "state": state}
