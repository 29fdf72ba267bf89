"""Load every rank's file, in little memory, and put them in order."""

import gc
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from fs_compat._shards.metadata import is_metadata
from fs_compat.convert import _names, _paths
from fs_compat.convert._checkpoint import RANK_KEYS, Checkpoint, ReadOptions
from fs_compat.convert._load import load_file
from fs_compat.convert._models import is_state_dict
from fs_compat.convert._optimizer import is_gathered, is_optimizer
from fs_compat.convert._packed import packed
from fs_compat.convert._report import ConvertError
from fs_compat.convert._tree import find, get, replaced
from fs_compat.convert._unpickle import MadePlain


def load_ranks(files: Sequence[Path], options: ReadOptions) -> Checkpoint:
    """A checkpoint with its files and trees, in which nothing has been recognised yet."""
    if not 0 <= (options.keep_rank or 0) < len(files):
        raise ConvertError(f"there is no rank {options.keep_rank} among {len(files)} files")
    _names.refuse_mixed(files, len(files))
    checkpoint = Checkpoint(list(files))
    checkpoint.trees = _load_files(files, options.trust_pickle, checkpoint.made_plain)
    if options.optimizer_files is not None:
        _add_optimizer_files(checkpoint, options)
    _sort_by_rank(checkpoint)
    return checkpoint


def _load_files(files: Sequence[Path], trust_pickle: bool, made_plain: MadePlain) -> list[Any]:
    trees = [load_file(files[0], trust_pickle, made_plain)]
    forms: list[dict[Any, Any]] = []
    for file in files[1:]:
        tree = _share_metadata(trees[-1], load_file(file, trust_pickle, made_plain))
        if not trust_pickle:  # A trusted pickle may make tensors that do not lie in its file.
            tree = packed(tree, forms)
        trees.append(tree)
        gc.collect(1)  # torch.load leaves every storage in a cycle.
    return trees


def _share_metadata(previous: object, tree: object) -> object:
    """Each rank describes every parameter, and hundreds of copies of that would fill memory."""
    for path in list(find(tree, is_metadata)):
        if repr(get(previous, path)) == repr(get(tree, path)):
            tree = replaced(tree, {path: get(previous, path)})
            continue
        # The last ranks differ in the padding of some units.
        previous_units = get(previous, (*path, "param_metadata"))
        units = get(tree, (*path, "param_metadata"))
        if isinstance(previous_units, list) and isinstance(units, list):
            for index, (previous_unit, unit) in enumerate(zip(previous_units, units, strict=False)):
                if repr(previous_unit) == repr(unit):
                    units[index] = previous_unit
    return tree


def _add_optimizer_files(checkpoint: Checkpoint, options: ReadOptions) -> None:
    """Make it look as if each rank had saved its optimizer beside its weights, under the key "optimizer"."""
    files = _paths.find_files(options.optimizer_files or (), checkpoint.notes)
    checkpoint.other_files += files
    _names.refuse_mixed([*checkpoint.files, *files], max(len(checkpoint.files), len(files)))
    saved = _load_files(files, options.trust_pickle, checkpoint.made_plain)
    path = next(find(saved[0], is_optimizer), None)
    if path is None:
        raise ConvertError(f"{files[0]} holds no optimizer state")
    if len(files) != len(checkpoint.files) and not is_gathered(get(saved[0], path)):
        if len(checkpoint.files) > 1:
            raise ConvertError(f"there are {len(checkpoint.files)} files of weights, but {len(files)} of the optimizer")
        for file in files[1:]:  # There is one full state dict, and each rank's optimizer.
            checkpoint.files.append(file)
            checkpoint.trees.append({})

    trees = checkpoint.trees
    if is_state_dict(trees[0]) or not all(isinstance(tree, Mapping) for tree in trees):
        trees = [{"model": tree} for tree in trees]
    if "optimizer" in trees[0]:
        raise ConvertError(f"{checkpoint.files[0]} already has an entry 'optimizer'")
    checkpoint.trees = []
    for tree, optimizer in zip_longest(trees, saved[: len(trees)]):
        checkpoint.trees.append({**tree, "optimizer": optimizer})


def _sort_by_rank(checkpoint: Checkpoint) -> None:
    count = len(checkpoint.files)
    if count == 1:
        checkpoint.order = "one file"
        return
    for key in RANK_KEYS:
        ranks = checkpoint.at((key,))
        if all(type(rank) is int for rank in ranks) and sorted(ranks) == list(range(count)):
            checkpoint.files = [checkpoint.files[ranks.index(rank)] for rank in range(count)]
            checkpoint.trees = [checkpoint.trees[ranks.index(rank)] for rank in range(count)]
            checkpoint.order = f"by each file's entry {key!r}"
            return
    checkpoint.order = "by the files' names or as given; their contents cannot prove it"
