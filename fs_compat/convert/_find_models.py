"""Find the state dicts in what the user saved, and the metadata that describes each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fs_compat._containers import children
from fs_compat._shards.metadata import Layout, ShardError, is_metadata, modern_key, parse_metadata
from fs_compat.convert._checkpoint import Checkpoint, ReadOptions
from fs_compat.convert._load import load_file
from fs_compat.convert._merge_model import NoMetadataError, merge_model
from fs_compat.convert._models import count_elements, has_string_keys, is_state_dict
from fs_compat.convert._optimizer import is_optimizer
from fs_compat.convert._report import ConvertError, some
from fs_compat.convert._tree import KeyPath, find, get, show
from fs_compat.convert._unpickle import MadePlain

AS_IN_TRAINING = "--model must build the model at the size, and with the wrapping and flattening, of training"


class _Metadata(NamedTuple):
    path: KeyPath | None  # None if it came from --metadata or --model
    layouts: Sequence[Layout]  # one for each rank, or one for all


_NO_METADATA = _Metadata(None, ())


def read_models(checkpoint: Checkpoint, options: ReadOptions, built_layout: Layout | None) -> None:
    """Fill in the checkpoint's models. `built_layout` is that of --model, for files that have no metadata."""
    tree = checkpoint.trees[0]
    checkpoint.metadata_paths = list(find(tree, is_metadata))
    candidates = _read_metadata(checkpoint, options)
    misfit = "the metadata does not describe the weights; it is another model's"
    if built_layout and not candidates:
        candidates = [_Metadata(None, [built_layout])]
        misfit = f"the weights are not those of the model that was built. {AS_IN_TRAINING}"

    found = _find_weights(tree, candidates)
    chosen = _choose_weights(checkpoint, options, found)
    metadata_of: dict[KeyPath, _Metadata] = {}
    for path in dict.fromkeys([*chosen, *found]):
        metadata_of[path] = _best_metadata(get(tree, path), path, candidates)
    if candidates and options.weights_key is None and not any(metadata_of[path].layouts for path in chosen):
        raise ConvertError(f"{checkpoint.files[0]}: {misfit}")

    largest = max(chosen, key=lambda path: (bool(metadata_of[path].layouts), count_elements(get(tree, path))))
    for path, metadata in metadata_of.items():
        if path in chosen:
            _add_model(checkpoint, path, metadata, options, must_merge=bool(metadata.layouts) or path == largest)
        elif metadata.layouts:
            checkpoint.left_out[path] = "--weights-key names another model"


def _add_model(
    checkpoint: Checkpoint, path: KeyPath, metadata: _Metadata, options: ReadOptions, must_merge: bool
) -> None:
    try:
        model = merge_model(path, checkpoint.at(path), metadata.layouts, checkpoint.labels, options.keep_rank or 0)
    except ConvertError as error:
        if must_merge:
            raise
        if isinstance(error, NoMetadataError):  # Anything else is an entry of the user's, such as metrics.
            checkpoint.left_out[path] = str(error)
        return
    model.metadata_path = metadata.path
    checkpoint.models.append(model)


def _read_metadata(checkpoint: Checkpoint, options: ReadOptions) -> list[_Metadata]:
    if options.metadata is not None:
        file = Path(options.metadata)
        checkpoint.other_files.append(file)
        tree = load_file(file, options.trust_pickle, MadePlain())
        first_path = next(find(tree, is_metadata), ())
        return [_Metadata(None, _parse_each([get(tree, first_path)], [str(file)]))]

    paths = checkpoint.metadata_paths
    if options.metadata_key is not None:
        paths = [_resolve_key(checkpoint, options.metadata_key, paths, "metadata")]
    candidates = []
    for path in paths:
        saved = checkpoint.at(path)
        if not any(map(is_metadata, saved[1:])):  # Only rank 0 saved it.
            saved = saved[:1]
        candidates.append(_Metadata(path, _parse_each(saved, checkpoint.labels)))
    return candidates


def _parse_each(saved: Sequence[object], labels: Sequence[str]) -> list[Layout]:
    parsed: dict[int, Layout] = {}  # Most ranks share one object.
    for metadata, label in zip(saved, labels, strict=False):
        if id(metadata) in parsed:
            continue
        try:
            parsed[id(metadata)] = parse_metadata(metadata)
        except ShardError as error:
            raise ConvertError(f"{label}: {error}") from error
    return [parsed[id(metadata)] for metadata in saved]


def _find_weights(tree: object, candidates: Sequence[_Metadata]) -> list[KeyPath]:
    def is_weights(value: object) -> bool:
        if is_state_dict(value):
            return True
        return has_string_keys(value) and any(_fit(value, metadata) == 1 for metadata in candidates)

    def ends_the_search(value: object) -> bool:
        return is_optimizer(value) or is_metadata(value) or is_weights(value)

    return [path for path in find(tree, ends_the_search) if is_weights(get(tree, path))]


def _choose_weights(checkpoint: Checkpoint, options: ReadOptions, found: list[KeyPath]) -> list[KeyPath]:
    if options.weights_key is not None:
        return [_resolve_key(checkpoint, options.weights_key, found, "weights")]
    if found:
        return found
    tree = checkpoint.trees[0]
    contents = f"is a {type(tree).__name__}"
    if isinstance(tree, Mapping):
        contents = f"has the keys {some(map(repr, tree))}"
    raise ConvertError(f"{checkpoint.files[0]} has no state dict: it {contents}. Name it with --weights-key")


def _resolve_key(checkpoint: Checkpoint, key: str, found: Sequence[KeyPath], what: str) -> KeyPath:
    path = _follow(key, checkpoint.trees[0], ())
    if path is None:
        choices = some(repr(show(each)) for each in found) or "none"
        raise ConvertError(f"{checkpoint.files[0]} has no {what} at {key!r}. Found: {choices}")
    return path


def _follow(key: str, tree: object, path: KeyPath) -> KeyPath | None:
    """Find the dict at a key such as "state.model". That takes a search: the user's keys may have dots of their own."""
    if show(path) == key:
        return path if has_string_keys(tree) else None
    for name, child in children(tree).items():
        child_path = (*path, name)
        is_on_the_way = f"{key}.".startswith(f"{show(child_path)}.")
        if is_on_the_way and (found := _follow(key, child, child_path)) is not None:
            return found
    return None


def _best_metadata(weights: Mapping[str, object], path: KeyPath, candidates: Sequence[_Metadata]) -> _Metadata:
    """The one that describes most of the weights. Models of one form are told apart by where they were saved."""
    fitting = [metadata for metadata in candidates if _fit(weights, metadata) > 0.5]
    if not fitting:
        return _NO_METADATA
    return max(fitting, key=lambda metadata: (_fit(weights, metadata), _closeness(path, metadata.path or ())))


def _fit(weights: Mapping[str, object], metadata: _Metadata) -> float:
    """The share of the metadata's tensors that `weights` has, whole or as shards."""
    backings = metadata.layouts[0].backings
    if not backings:
        return 0
    keys = set(map(modern_key, weights))
    return sum(backing.key in keys or keys.issuperset(backing.names) for backing in backings) / len(backings)


def _closeness(first: KeyPath, second: KeyPath) -> tuple[int, int]:
    """Ranks "model.trunk" nearer to "meta.trunk" than to "meta.head", and "g_weights" nearer "g_meta" than "d_meta"."""
    from_the_start = _count_equal(show(first), show(second))
    from_the_end = _count_equal(show(first)[::-1], show(second)[::-1])
    return _count_equal(first, second), from_the_start + from_the_end


def _count_equal(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(left == right for left, right in zip(first, second, strict=False))
