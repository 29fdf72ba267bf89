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
from fs_compat.convert._checkpoint import (
    Checkpoint,
    ReadOptions,
    count_elements,
    largest_model,
    other_parts,
    read_checkpoint,
)
from fs_compat.convert._cutting import cut_layout
from fs_compat.convert._factory import blueprint_of
from fs_compat.convert._llama import PARAMS_FILE, llama_blueprint
from fs_compat.convert._load import load_file
from fs_compat.convert._models import is_state_dict
from fs_compat.convert._parts import Parts, match_parts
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
    groups = _group(files, blueprint, options)
    checkpoints = _read_groups(groups, options, blueprint, notes)
    first = checkpoints[0]
    first.notes[:0] = notes
    main = largest_model(first)
    blueprint = blueprint or llama_blueprint(files[0].parent, main.state)
    if len(groups) == 1:
        first.other_parts = other_parts(first, options)
        if first.other_parts and new_count is not None:
            raise ConvertError(f"a model-parallel part is missing: name {some(first.other_parts)} too, or the folder")
        # Unasked, one part that is picked from the others, or merged from its shards, is converted as it is.
        must_be_whole = new_count is not None or options.model is not None or not (first.other_parts or main.shards)
        if must_be_whole and _count_by_shapes(main.state, blueprint) > 1:
            check_count(main.state, first.labels[:1], blueprint)
        if new_count in (None, 1):
            return Parts(checkpoints, blueprint)
    elif unread := set(map(Path.resolve, _names.other_parts(files[0]))) - set(map(Path.resolve, files)):
        raise ConvertError(f"a model-parallel part is missing: name {some(sorted(unread))} too, or the folder")
    return match_parts(checkpoints, blueprint, new_count or (len(groups) if keeps_count else 1), options.param_order)


def _group(files: list[Path], blueprint: Blueprint | None, options: ReadOptions) -> list[list[Path]]:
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
    if _count_by_shapes(state, blueprint) == 1 and not _is_unlike(state, files[1], path):
        return [files]
    _names.refuse_other_steps(files, len(files))
    if skipped := _paths.gaps(files):
        raise ConvertError(f"a model-parallel part is missing: the numbering skips {some(skipped)}")
    return [[file] for file in files]


def _is_unlike(state: Mapping[str, Any], file: Path, path: KeyPath) -> bool:
    """Whether `file` is named as a part, and has other matrices. FSDP's shards are vectors."""
    if not _names.names_a_part(file):
        return False
    theirs = get(load_file(file, False, MadePlain(), check_sums=False), path)
    matrices = [key for key, value in state.items() if len(getattr(value, "shape", ())) > 1 and key.endswith("weight")]
    return any(not same_value(state[key], get(theirs, (key,))) for key in matrices)


def _count_by_shapes(state: Mapping[str, Any], blueprint: Blueprint) -> int:
    """Shards of FSDP are vectors, and packed integers have shapes of their own, so neither tells."""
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
        main = largest_model(checkpoint)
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
    sizes = [chunk_size(backing.numel, len(files)) for backing in layout.backings]
    for count in range(2, len(files) + 1):
        backings = cut_layout(layout, blueprint.cuts, count).backings
        if len(files) % count == 0 and sizes == [chunk_size(b.numel, len(files) // count) for b in backings]:
            raise ConvertError(
                f"{some(files)} could be shards of the whole model, or of {count} model-parallel parts. Name them "
                "model_part-P-shardS.pt, where P is 0 for a whole model"
            )
