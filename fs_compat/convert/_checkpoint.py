"""Read a checkpoint's files into models, optimizers and the user's other entries."""

import gc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from fs_compat._containers import children
from fs_compat._shards.metadata import Layout, ShardError, is_metadata, parse_metadata
from fs_compat.convert import _entries, _infer, _names, _paths
from fs_compat.convert._factory import Factory
from fs_compat.convert._load import load_file
from fs_compat.convert._models import Model, NoMetadataError, closeness, fit, is_state_dict, read_model
from fs_compat.convert._optimizer import Optimizer, UnnamedError, is_elementwise, is_optimizer, read_optimizer
from fs_compat.convert._packed import packed
from fs_compat.convert._report import ConvertError, some
from fs_compat.convert._tree import ABSENT, KeyPath, find, get, replaced, same_value, show
from fs_compat.convert._unpickle import MadePlain

RANK_KEYS = ("rank", "global_rank", "world_rank", "shard_id")
_AS_IN_TRAINING = "--model must build the model at the size, and with the wrapping and flattening, of training"


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    weights_key: str | None = None
    metadata_key: str | None = None
    metadata: _paths.Source | None = None
    optimizer_files: _paths.Source | Sequence[_paths.Source] | None = None
    param_order: Sequence[str] | None = None
    keep_rank: int | None = None
    trust_pickle: bool = False
    model: Factory | None = None


@dataclass
class Checkpoint:
    files: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    order: str = ""
    trees: list[Any] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    metadata_paths: list[KeyPath] = field(default_factory=list)
    left_out: dict[KeyPath, str] = field(default_factory=dict)  # shards that cannot be merged, and why
    other_parts: list[Path] = field(default_factory=list)  # of a model-parallel model, which were not read
    made_plain: MadePlain = field(default_factory=MadePlain)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    entry_notes: list[str] = field(default_factory=list)  # on what lies beside the models

    @property
    def labels(self) -> list[str]:
        return [str(file) for file in self.files]

    def at(self, path: KeyPath) -> list[Any]:
        return [get(tree, path) for tree in self.trees]

    def others(self, rank: int = 0) -> dict[str, Any]:
        """The user's own entries."""
        taken = [*(m.path for m in self.models), *(o.path for o in self.optimizers), *self.metadata_paths]
        rest = replaced(self.trees[rank], dict.fromkeys([*taken, *self.left_out], ABSENT))
        return {str(key): value for key, value in children(rest).items()}


def read_checkpoint(files: Sequence[Path], options: ReadOptions, layout: Layout | None) -> Checkpoint:
    """`files` are the ranks of one model-parallel part. `layout` is that of the user's code, if they lack their own."""
    checkpoint = Checkpoint(list(files))
    if not 0 <= (options.keep_rank or 0) < len(checkpoint.files):
        raise ConvertError(f"there is no rank {options.keep_rank} among {len(checkpoint.files)} files")
    _names.refuse_mixed(checkpoint.files, len(checkpoint.files))
    checkpoint.trees = _load_ranks(checkpoint.files, options.trust_pickle, checkpoint.made_plain)
    if options.optimizer_files is not None:
        _add_optimizer_files(checkpoint, options)
    _settle_order(checkpoint)
    try:
        _read_models(checkpoint, options, layout)
    except ShardError as error:
        skipped = _paths.gaps(checkpoint.files)
        hint = f"The numbering skips {some(skipped)}" if skipped else f"Read: {some(checkpoint.labels, 8)}"
        if layout and not checkpoint.metadata_paths:
            hint += f". {_AS_IN_TRAINING}"
        raise ConvertError(f"{error}. {hint}") from error
    skipped_paths = {*(model.path for model in checkpoint.models), *checkpoint.metadata_paths}
    steps_agree = _entries.refuse_mixed(checkpoint.trees, checkpoint.files, skipped_paths)
    _read_optimizers(checkpoint, options)
    if not steps_agree:
        _doubt_steps(checkpoint)
    _leave_out_bare_shards(checkpoint)
    entries = [checkpoint.others(rank) for rank, tree in enumerate(checkpoint.trees) if isinstance(tree, Mapping)]
    note_entries(checkpoint, entries, "rank")
    return checkpoint


def _load_ranks(files: Sequence[Path], trust_pickle: bool, made_plain: MadePlain) -> list[Any]:
    trees = [load_file(files[0], trust_pickle, made_plain)]
    forms: list[dict[Any, Any]] = []
    for file in files[1:]:
        tree = _share_metadata(trees[-1], load_file(file, trust_pickle, made_plain))
        # A trusted pickle may make tensors that do not lie in its file.
        trees.append(tree if trust_pickle else packed(tree, forms))
        gc.collect(1)  # torch.load leaves every storage in a cycle.
    return trees


def _share_metadata(previous: Any, tree: Any) -> Any:
    """Each rank describes every parameter, and hundreds of copies of that would fill memory."""
    for path in list(find(tree, is_metadata)):
        known, units = (get(each, (*path, "param_metadata")) for each in (previous, tree))
        if repr(get(previous, path)) == repr(get(tree, path)):
            tree = replaced(tree, {path: get(previous, path)})
        elif isinstance(known, list) and isinstance(units, list):
            for index, (unit, own) in enumerate(zip(known, units, strict=False)):
                if repr(unit) == repr(own):
                    units[index] = unit
    return tree


def _add_optimizer_files(checkpoint: Checkpoint, options: ReadOptions) -> None:
    files = _paths.find_files(options.optimizer_files or (), checkpoint.notes)
    checkpoint.other_files += files
    _names.refuse_mixed([*checkpoint.files, *files], max(len(checkpoint.files), len(files)))
    saved = _load_ranks(files, options.trust_pickle, checkpoint.made_plain)
    if not (paths := list(find(saved[0], is_optimizer))):
        raise ConvertError(f"{files[0]} holds no optimizer state")
    if len(files) != len(checkpoint.files) and "param_id_map" not in get(saved[0], paths[0]):
        if len(checkpoint.files) > 1:
            raise ConvertError(f"there are {len(checkpoint.files)} files of weights, but {len(files)} of the optimizer")
        checkpoint.trees += [{} for _ in files[1:]]  # one full state dict, and each rank's optimizer
        checkpoint.files += files[1:]
    trees = checkpoint.trees
    if is_state_dict(trees[0]) or not all(isinstance(tree, Mapping) for tree in trees):
        trees = [{"model": tree} for tree in trees]
    if "optimizer" in trees[0]:
        raise ConvertError(f"{checkpoint.files[0]} already has an entry 'optimizer'")
    checkpoint.trees = [{**tree, "optimizer": own} for tree, own in zip_longest(trees, saved[: len(trees)])]


def _settle_order(checkpoint: Checkpoint) -> None:
    count = len(checkpoint.files)
    checkpoint.order = "by the files' names or as given; their contents cannot prove it" if count > 1 else "one file"
    for key in RANK_KEYS:
        ranks = checkpoint.at((key,))
        if count > 1 and all(type(rank) is int for rank in ranks) and sorted(ranks) == list(range(count)):
            checkpoint.files = [checkpoint.files[ranks.index(rank)] for rank in range(count)]
            checkpoint.trees = [checkpoint.trees[ranks.index(rank)] for rank in range(count)]
            checkpoint.order = f"by each file's entry {key!r}"
            return


def _named(checkpoint: Checkpoint, key: str, found: Sequence[KeyPath], what: str) -> KeyPath:
    """Follow a key such as "state.model". The user's keys may have dots of their own."""

    def search(tree: Any, path: KeyPath) -> KeyPath | None:
        if show(path) == key:
            return path if isinstance(tree, Mapping) and all(isinstance(name, str) for name in tree) else None
        inner = ((child, (*path, name)) for name, child in children(tree).items())
        hits = (search(child, at) for child, at in inner if f"{key}.".startswith(f"{show(at)}."))
        return next((hit for hit in hits if hit is not None), None)

    if (path := search(checkpoint.trees[0], ())) is None:
        choices = some(repr(show(path)) for path in found) or "none"
        raise ConvertError(f"{checkpoint.files[0]} has no {what} at {key!r}. Found: {choices}")
    return path


def _read_layouts(checkpoint: Checkpoint, options: ReadOptions) -> dict[KeyPath | None, list[Layout]]:
    parsed: dict[int, Layout] = {}  # Most ranks share one object.

    def parse(label: object, metadata: Any) -> Layout:
        try:
            if id(metadata) not in parsed:
                parsed[id(metadata)] = parse_metadata(metadata)
        except ShardError as error:
            raise ConvertError(f"{label}: {error}") from error
        return parsed[id(metadata)]

    paths = checkpoint.metadata_paths = list(find(checkpoint.trees[0], is_metadata))
    if options.metadata is not None:
        file = Path(options.metadata)
        checkpoint.other_files.append(file)
        saved = load_file(file, options.trust_pickle, MadePlain())
        return {None: [parse(file, get(saved, next(find(saved, is_metadata), ())))]}
    if options.metadata_key is not None:
        paths = [_named(checkpoint, options.metadata_key, paths, "metadata")]
    layouts: dict[KeyPath | None, list[Layout]] = {}
    for path in paths:
        saved = checkpoint.at(path)
        if not any(is_metadata(metadata) for metadata in saved[1:]):  # only rank 0 saved it
            saved = saved[:1]
        layouts[path] = [parse(label, metadata) for label, metadata in zip(checkpoint.labels, saved, strict=False)]
    return layouts


def _read_models(checkpoint: Checkpoint, options: ReadOptions, layout: Layout | None) -> None:
    tree, layouts = checkpoint.trees[0], _read_layouts(checkpoint, options)
    misfit = "the metadata does not describe the weights; it is another model's"
    if layout and not layouts:
        layouts[None], misfit = [layout], f"the weights are not those of the model that was built. {_AS_IN_TRAINING}"

    def best_layout(path: KeyPath) -> tuple[KeyPath | None, list[Layout]]:
        scores = {at: (fit(get(tree, path), each[0]), closeness(path, at or ())) for at, each in layouts.items()}
        best = max(scores, key=lambda at: scores[at], default=None)
        return (best, layouts[best]) if scores and scores[best][0] > 0.5 else (None, [])

    def has_weights(value: Any) -> bool:
        named = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
        return is_state_dict(value) or (named and any(fit(value, each[0]) == 1 for each in layouts.values()))

    stops = find(tree, lambda value: is_optimizer(value) or is_metadata(value) or has_weights(value))
    found = [path for path in stops if has_weights(get(tree, path))]
    chosen = found if options.weights_key is None else [_named(checkpoint, options.weights_key, found, "weights")]
    if not chosen:
        holds = f"has the keys {some(map(repr, tree))}" if isinstance(tree, Mapping) else f"is a {type(tree).__name__}"
        raise ConvertError(f"{checkpoint.files[0]} has no state dict: it {holds}. Name it with --weights-key")
    described = {path: best_layout(path) for path in dict.fromkeys([*chosen, *found])}
    if layouts and not any(described[path][1] for path in chosen) and options.weights_key is None:
        raise ConvertError(f"{checkpoint.files[0]}: {misfit}")
    largest = max(chosen, key=lambda path: (bool(described[path][1]), count_elements(get(tree, path))))
    for path, (metadata_path, each) in described.items():
        if path not in chosen:
            if each:
                checkpoint.left_out[path] = "--weights-key names another model"
            continue
        try:
            model = read_model(path, checkpoint.at(path), each, checkpoint.labels, options.keep_rank or 0)
        except ConvertError as error:
            if each or path == largest:
                raise
            if isinstance(error, NoMetadataError):  # Anything else is an entry of the user's, such as metrics.
                checkpoint.left_out[path] = str(error)
        else:
            model.metadata_path = metadata_path
            checkpoint.models.append(model)


def count_elements(weights: Mapping[str, Any]) -> int:
    return sum(value.numel() for value in weights.values() if isinstance(value, torch.Tensor))


def _was_wrapped(model: Model) -> bool:
    return model.layout is not None or bool(_infer.unit_paths(model.saved))


def main_models(checkpoint: Checkpoint) -> list[Model]:
    """Not the criterion or the like, which also has a state dict."""
    return [model for model in checkpoint.models if _was_wrapped(model)] or checkpoint.models


def largest_model(checkpoint: Checkpoint) -> Model:
    return max(main_models(checkpoint), key=lambda model: count_elements(model.saved))


def count_parameters(model: Model) -> int:
    if model.layout:
        return sum(backing.numel for backing in model.layout.backings)
    return sum(math.prod(model.state[backing.key].shape) for backing in _infer.unflattened_backings(model.saved))


def _doubt_steps(checkpoint: Checkpoint) -> None:
    """For files that hold no count of steps beside an optimizer's, which has been compared."""
    states = [state for optimizer in checkpoint.optimizers for state in optimizer.state.values()]
    if not any("step" in state for state in states) and (odd := _names.unexplained_difference(checkpoint.files)):
        checkpoint.problems.append(
            f"{odd} may be from another step than {checkpoint.files[0]}: their names differ in more than the rank, "
            "and they hold no count of steps. If they belong together, rename them"
        )


def other_parts(checkpoint: Checkpoint, options: ReadOptions) -> list[Path]:
    file, model = checkpoint.files[0], main_models(checkpoint)[0]
    if parts := [part for part in _names.other_parts(file) if not any(map(part.samefile, checkpoint.files))]:
        return parts
    if len(checkpoint.files) > 1 or model.shards or not (ranks := _names.other_ranks(file)):
        return []
    # Ranks may each have saved the whole model, or a part of it. Only their weights tell.
    try:
        theirs = get(load_file(ranks[0], options.trust_pickle, MadePlain()), model.path)
    except ConvertError:  # It was not asked for, so its faults are none of this conversion's.
        return []
    if not is_state_dict(theirs):
        return []
    weights = [key for key, value in model.saved.items() if isinstance(value, torch.Tensor) and value.dim() > 1]
    unlike = [key for key in weights if not same_value(model.saved[key], theirs.get(key))]
    return ranks if 2 * len(unlike) > len(weights) else []


def _leave_out_bare_shards(checkpoint: Checkpoint) -> None:
    taken = [*(each.path for each in checkpoint.models), *checkpoint.metadata_paths, *checkpoint.left_out]
    taken += find(checkpoint.trees[0], is_optimizer)
    rest, ranks = replaced(checkpoint.trees[0], dict.fromkeys(taken, ABSENT)), len(checkpoint.files)
    for model in main_models(checkpoint):
        sizes = [model.shards.weights[0][key].numel() for key in model.shards.backings] if model.shards else []
        wanted = partial(_entries.looks_like_shards, shard_sizes=sizes, parameters=count_parameters(model), ranks=ranks)
        for path in find(rest, wanted):
            first, *others = checkpoint.at(path)
            is_own = not all(same_value(first, other) for other in others) if others else _was_wrapped(model)
            if is_own:
                checkpoint.left_out[path] = (
                    "it holds one rank's shards of the parameters, without their names. To keep a moving average, "
                    "copy it into the wrapped model and save local_state_dict()"
                )


def _read_optimizers(checkpoint: Checkpoint, options: ReadOptions) -> None:
    models = main_models(checkpoint)
    for path in find(checkpoint.trees[0], is_optimizer):
        saved = checkpoint.at(path)
        if any(isinstance(key, str) for group in saved[0]["param_groups"] for key in group["params"]):
            continue  # already keyed by name
        values = [value for entry in saved[0]["state"].values() for value in entry.values()]
        is_plain = "param_id_map" not in saved[0] and any(is_elementwise(v) and v.dim() > 1 for v in values)
        try:
            if is_plain and not any(_was_wrapped(model) for model in models):
                raise UnnamedError("its model was not sharded")
            optimizer = read_optimizer(
                path, saved, models, checkpoint.labels, options.keep_rank or 0, options.param_order
            )
        except UnnamedError as error:
            if is_plain:
                checkpoint.entry_notes.append(f"{show(path)!r} was not sharded, and stays keyed by position")
            else:
                checkpoint.left_out[path] = str(error)
            continue
        checkpoint.optimizers.append(optimizer)
        note_groups(checkpoint, optimizer, options.param_order)
        names = [name for group in optimizer.groups for slot in group for name in slot.backing.names]
        if optimizer.state and (bare := [name for name in names if name not in optimizer.state]):
            checkpoint.entry_notes.append(
                f"{show(path)!r} has no state for {some(bare)}. Unless they are frozen, load it with "
                "StateDictOptions(strict=False)"
            )


def note_groups(checkpoint: Checkpoint, optimizer: Optimizer, order: Sequence[str] | None) -> None:
    if len(optimizer.groups) > 1 and order is None:
        checkpoint.entry_notes.append(
            f"the groups of {show(optimizer.path)!r} were matched to parameters by size and order. If you listed "
            "parameters of one size in an order of your own, pass --param-order"
        )


def note_entries(checkpoint: Checkpoint, entries: Sequence[Mapping[str, Any]], owner: str) -> None:
    """`entries` are the user's own, from each rank or each part."""
    unlike = [
        key
        for key, value in (entries[0] if entries else {}).items()
        if key not in RANK_KEYS and not all(same_value(value, other.get(key, value)) for other in entries[1:])
    ]
    if unlike:
        checkpoint.entry_notes.append(
            f"these entries differ between {owner}s, and {owner} 0's are kept: {some(unlike)}"
        )
    if extra := dict.fromkeys(key for other in entries[1:] for key in other if key not in entries[0]):
        checkpoint.entry_notes.append(f"these entries are left out, since {owner} 0 lacks them: {some(extra)}")
    if origins := checkpoint.made_plain.origins:
        checkpoint.entry_notes.append(
            f"objects of {some(sorted(origins))} are kept as plain data, since making them would run code. "
            "--trust-pickle keeps them as they are"
        )
