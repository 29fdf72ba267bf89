"""Sort a checkpoint's files into model-parallel parts, and read each. Most checkpoints have one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fs_compat._shards.metadata import Layout, chunk_size
from fs_compat._tables.wrappers import without_wrappers
from fs_compat.convert import _names, _paths
from fs_compat.convert._agreement import check_count
from fs_compat.convert._blueprint import Blueprint
from fs_compat.convert._checkpoint import Checkpoint, ReadOptions
from fs_compat.convert._cutting import cut_layout
from fs_compat.convert._factory import blueprint_of
from fs_compat.convert._llama import PARAMS_FILE, llama_blueprint
from fs_compat.convert._load import load_file
from fs_compat.convert._models import count_elements, is_state_dict, tensors_of
from fs_compat.convert._parts import Parts, match_parts
from fs_compat.convert._reading import read_checkpoint
from fs_compat.convert._report import ConvertError, some
from fs_compat.convert._tree import KeyPath, find, get, same_value
from fs_compat.convert._unpickle import MadePlain


def read_parts(
    sources: _paths.Source | Sequence[_paths.Source], options: ReadOptions, new_count: int | None, keeps_count: bool
) -> Parts:
    """`new_count` is the number of parts to write. With none it is one, unless `keeps_count`."""
    notes: list[str] = []
    files = _paths.find_files(sources, notes)
    blueprint = None
    if options.model is not None:
        blueprint = blueprint_of(options.model)
        notes.append(f"ran {blueprint.source} to build the model, without weights")
    groups = _group_by_part(files, blueprint, options)
    checkpoints = _read_groups(groups, options, blueprint, notes)
    first = checkpoints[0]
    first.notes[:0] = notes
    blueprint = blueprint or llama_blueprint(files[0].parent, first.largest_model.state)
    if len(groups) == 1:
        _check_lone_part(first, options, blueprint, new_count)
        if new_count in (None, 1):
            return Parts(checkpoints, blueprint)
    elif unread := set(map(Path.resolve, _names.other_parts(files[0]))) - set(map(Path.resolve, files)):
        raise ConvertError(f"a model-parallel part is missing: name {some(sorted(unread))} too, or the folder")
    if not new_count:
        new_count = len(groups) if keeps_count else 1
    return match_parts(checkpoints, blueprint, new_count, options.param_order)


def _check_lone_part(checkpoint: Checkpoint, options: ReadOptions, blueprint: Blueprint, new_count: int | None) -> None:
    """The files make one part, which may be the whole model or only a piece of it."""
    checkpoint.other_parts = _unread_parts(checkpoint, options)
    if checkpoint.other_parts and new_count is not None:
        raise ConvertError(f"a model-parallel part is missing: name {some(checkpoint.other_parts)} too, or the folder")
    model = checkpoint.largest_model
    # Unasked, one part that is picked from the others, or merged from its shards, is converted as it is.
    is_asked_for_whole = new_count is not None or options.model is not None
    may_be_a_piece = not is_asked_for_whole and (checkpoint.other_parts or model.shards)
    if not may_be_a_piece and _count_by_shapes(model.state, blueprint) > 1:
        check_count(model.state, checkpoint.labels[:1], blueprint)


def _unread_parts(checkpoint: Checkpoint, options: ReadOptions) -> list[Path]:
    """The files beside those that were read which hold other parts of the same model."""
    file, model = checkpoint.files[0], checkpoint.main_models[0]
    named_as_parts = [part for part in _names.other_parts(file) if not any(map(part.samefile, checkpoint.files))]
    if named_as_parts or len(checkpoint.files) > 1 or model.shards:
        return named_as_parts
    named_as_ranks = _names.other_ranks(file)
    if not named_as_ranks:
        return []
    # Ranks may each have saved the whole model, or a part of it. Only their weights tell.
    try:
        theirs = get(load_file(named_as_ranks[0], options.trust_pickle, MadePlain()), model.path)
    except ConvertError:  # It was not asked for, so its faults are none of this conversion's.
        return []
    if not is_state_dict(theirs):
        return []
    matrices = differing = 0
    for key, value in tensors_of(model.saved).items():
        if value.dim() > 1:
            matrices += 1
            differing += not same_value(value, theirs.get(key))
    return named_as_ranks if 2 * differing > matrices else []


def _group_by_part(files: list[Path], blueprint: Blueprint | None, options: ReadOptions) -> list[list[Path]]:
    """By their names. A name such as "consolidated.01" may also be a rank's, and then the shapes decide."""
    if groups := _names.by_part(files):
        return groups
    may_be_parts = blueprint or _names.names_a_part(files[0]) or (files[0].parent / PARAMS_FILE).exists()
    if len(files) == 1 or not may_be_parts or options.keep_rank is not None:
        return [files]
    tree = load_file(files[0], False, MadePlain(), check_sums=False)
    path = max(find(tree, is_state_dict), key=lambda path: count_elements(get(tree, path)), default=None)
    if path is None:
        return [files]
    state = get(tree, path)
    blueprint = blueprint or llama_blueprint(files[0].parent, state)
    if _count_by_shapes(state, blueprint) == 1 and not _is_another_part(state, files[1], path):
        return [files]
    _names.refuse_other_steps(files, len(files))
    if skipped := _paths.gaps(files):
        raise ConvertError(f"a model-parallel part is missing: the numbering skips {some(skipped)}")
    return [[file] for file in files]


def _is_another_part(state: Mapping[str, Any], file: Path, path: KeyPath) -> bool:
    """Whether `file` is named as a part, and has other matrices. FSDP's shards are vectors."""
    if not _names.names_a_part(file):
        return False
    theirs = get(load_file(file, False, MadePlain(), check_sums=False), path)
    for key, value in state.items():
        is_matrix = key.endswith("weight") and len(getattr(value, "shape", ())) > 1
        if is_matrix and not same_value(value, get(theirs, (key,))):
            return True
    return False


def _count_by_shapes(state: Mapping[str, Any], blueprint: Blueprint) -> int:
    """How many parts the model is in, by the first cut matrix.

    Shards of FSDP are vectors, and packed integers have shapes of their own, so neither tells.
    """
    for key, value in state.items():
        cut, shape = blueprint.cuts.get(without_wrappers(key)), getattr(value, "shape", ())
        if cut and len(shape) == 2 and value.dtype.is_floating_point and 0 < shape[cut.dim] < cut.length:
            return chunk_size(cut.length, shape[cut.dim])
    return 1


def _read_groups(
    groups: Sequence[list[Path]], options: ReadOptions, blueprint: Blueprint | None, notes: list[str]
) -> list[Checkpoint]:
    layout = None
    if blueprint and blueprint.layout:
        layout = cut_layout(blueprint.layout, blueprint.cuts, len(groups))
    if len(groups) == 1:
        checkpoint = read_checkpoint(groups[0], options, layout)
        main = checkpoint.largest_model
        if blueprint and layout and main.shards and main.layout is layout:
            _refuse_unnamed_parts(groups[0], layout, blueprint)
        return [checkpoint]
    checkpoints = []
    for index, (files, states) in enumerate(zip(groups, _optimizer_groups(options, len(groups), notes), strict=True)):
        try:
            checkpoints.append(read_checkpoint(files, replace(options, optimizer_files=states), layout))
        except ConvertError as error:
            raise ConvertError(f"in model-parallel part {index} of {len(groups)}, {error}") from error
    return checkpoints


def _optimizer_groups(options: ReadOptions, count: int, notes: list[str]) -> Sequence[list[Path] | None]:
    if options.optimizer_files is None:
        return [None] * count
    files = _paths.find_files(options.optimizer_files, notes)
    groups = _names.by_part(files) or [[file] for file in files]
    if len(groups) != count:
        raise ConvertError(f"the weights have {count} model-parallel parts, and the optimizer has {len(groups)}")
    return groups


def _refuse_unnamed_parts(files: Sequence[Path], layout: Layout, blueprint: Blueprint) -> None:
    """With no metadata, four shards of a whole model can have the very sizes of two parts in two shards each."""
    if not blueprint.cuts or _names.names_a_part(files[0]):
        return
    sizes = _shard_sizes(layout, len(files))
    for count in range(2, len(files) + 1):
        ranks, remainder = divmod(len(files), count)
        if not remainder and sizes == _shard_sizes(cut_layout(layout, blueprint.cuts, count), ranks):
            raise ConvertError(
                f"{some(files)} could be shards of the whole model, or of {count} model-parallel parts. Name them "
                "model_part-P-shardS.pt, where P is 0 for a whole model"
            )


def _shard_sizes(layout: Layout, ranks: int) -> list[int]:
    return [chunk_size(backing.numel, ranks) for backing in layout.backings]
