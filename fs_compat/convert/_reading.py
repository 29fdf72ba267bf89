"""Read the files of one model-parallel part into models, optimizers and the user's other entries."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from fs_compat._shards.metadata import Layout, ShardError
from fs_compat.convert import _entries, _names, _paths
from fs_compat.convert._checkpoint import Checkpoint, ReadOptions
from fs_compat.convert._find_models import AS_IN_TRAINING, read_models
from fs_compat.convert._merge_optimizer import merge_optimizer
from fs_compat.convert._optimizer import (
    Optimizer,
    SavedOptimizer,
    UnnamedError,
    is_elementwise,
    is_gathered,
    is_optimizer,
    names_in,
    parameter_keys,
)
from fs_compat.convert._ranks import load_ranks
from fs_compat.convert._report import ConvertError, some
from fs_compat.convert._tree import KeyPath, all_same, find, show, without


def read_checkpoint(files: Sequence[Path], options: ReadOptions, built_layout: Layout | None) -> Checkpoint:
    """`files` has one for each rank. `built_layout` is that of --model, for files that have no metadata."""
    checkpoint = load_ranks(files, options)
    try:
        read_models(checkpoint, options, built_layout)
    except ShardError as error:
        raise ConvertError(f"{error}. {_hint(checkpoint, built_layout)}") from error

    known_paths = {*checkpoint.model_paths, *checkpoint.metadata_paths}
    has_step_count = _entries.refuse_mixed(checkpoint.trees, checkpoint.files, known_paths)
    for path in find(checkpoint.trees[0], is_optimizer):
        _read_optimizer(checkpoint, path, options)
    if not has_step_count:
        _doubt_steps(checkpoint)
    _leave_out_bare_shards(checkpoint)

    entries = []
    for rank, tree in enumerate(checkpoint.trees):
        if isinstance(tree, Mapping):
            entries.append(checkpoint.user_entries(rank))
    checkpoint.note_entries(entries, "rank")
    return checkpoint


def _hint(checkpoint: Checkpoint, built_layout: Layout | None) -> str:
    """Where to look when shards do not make a model."""
    hint = f"Read: {some(checkpoint.labels, 8)}"
    if skipped := _paths.gaps(checkpoint.files):
        hint = f"The numbering skips {some(skipped)}"
    if built_layout and not checkpoint.metadata_paths:
        hint += f". {AS_IN_TRAINING}"
    return hint


def _read_optimizer(checkpoint: Checkpoint, path: KeyPath, options: ReadOptions) -> None:
    saved, models = checkpoint.at(path), checkpoint.main_models
    if any(isinstance(key, str) for key in parameter_keys(saved[0])):
        return  # It is already keyed by name.
    is_unsharded = _was_never_sharded(saved[0])
    try:
        if is_unsharded and not any(model.was_wrapped for model in models):
            raise UnnamedError("its model was not sharded")
        optimizer = merge_optimizer(path, saved, models, checkpoint.labels, options.keep_rank or 0, options.param_order)
    except UnnamedError as error:
        if is_unsharded:
            checkpoint.entry_notes.append(f"{show(path)!r} was not sharded, and stays keyed by position")
        else:
            checkpoint.left_out[path] = str(error)
        return
    checkpoint.optimizers.append(optimizer)
    checkpoint.note_groups(optimizer, options.param_order)
    _note_stateless_parameters(checkpoint, optimizer)


def _was_never_sharded(saved: SavedOptimizer) -> bool:
    """FSDP's shards are vectors, and so is the state for them."""
    if is_gathered(saved):
        return False
    for entry in saved["state"].values():
        if any(is_elementwise(value) and value.dim() > 1 for value in entry.values()):
            return True
    return False


def _note_stateless_parameters(checkpoint: Checkpoint, optimizer: Optimizer) -> None:
    stateless = []
    for group in optimizer.groups:
        stateless += [name for name in names_in(group) if name not in optimizer.state]
    if optimizer.state and stateless:
        checkpoint.entry_notes.append(
            f"{show(optimizer.path)!r} has no state for {some(stateless)}. Unless they are frozen, load it with "
            "StateDictOptions(strict=False)"
        )


def _doubt_steps(checkpoint: Checkpoint) -> None:
    """With no count of steps in the files, only their names can show that they were saved at different times."""
    for optimizer in checkpoint.optimizers:
        if any("step" in entry for entry in optimizer.state.values()):
            return  # The ranks' counts were compared as they were merged.
    if odd := _names.unexplained_difference(checkpoint.files):
        checkpoint.problems.append(
            f"{odd} may be from another step than {checkpoint.files[0]}: their names differ in more than the rank, "
            "and they hold no count of steps. If they belong together, rename them"
        )


def _leave_out_bare_shards(checkpoint: Checkpoint) -> None:
    """Copies of `model.parameters()` would pass for an entry of the user's, and only rank 0's would be kept."""
    tree, ranks = checkpoint.trees[0], len(checkpoint.files)
    known_paths = [*checkpoint.model_paths, *checkpoint.metadata_paths, *checkpoint.left_out, *find(tree, is_optimizer)]
    user_entries = without(tree, known_paths)
    for model in checkpoint.main_models:
        looks_like_shards = partial(
            _entries.looks_like_shards,
            shard_sizes=model.shard_sizes(),
            parameters=model.count_parameters(),
            ranks=ranks,
        )
        for path in find(user_entries, looks_like_shards):
            is_per_rank = not all_same(checkpoint.at(path)) if ranks > 1 else model.was_wrapped
            if is_per_rank:
                checkpoint.left_out[path] = (
                    "it holds one rank's shards of the parameters, without their names. To keep a moving average, "
                    "copy it into the wrapped model and save local_state_dict()"
                )
