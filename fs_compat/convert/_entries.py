"""What the user's own entries give away: files of different steps or parts, and shards that nothing describes."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fs_compat._containers import children
from fs_compat.convert._optimizer import is_optimizer
from fs_compat.convert._report import ConvertError, some
from fs_compat.convert._tree import KeyPath, replaced, show

_STEP = re.compile(
    r"_?((global|total|train|training|current|cur|last|completed|optimizer|optim|num|n)_?)*"
    r"(step|iter|iteration|update|epoch)s?(_(num|count|idx|done))?",
    re.IGNORECASE,
)
_MODEL_PART = re.compile(r"(mp|tp|pp|((tensor|pipeline)_)?model_parallel|(tensor|pipeline)_parallel)_rank|model_part")
_TENSOR_PART = re.compile(r"(mp|tp|(tensor_)?model_parallel|tensor_parallel)_rank|model_part")
_PART_COUNT = re.compile(r"(mp|tp|(tensor_)?model_parallel|tensor_parallel)_(world_)?size")
# Under such a key, each rank rightly has counts of its own.
_OWN_TO_A_RANK = re.compile(
    r"(?<!meta)data|loader|sampler|iterator|stream|rng|random|env|best|local|rank", re.IGNORECASE
)
_NO_COINCIDENCE = 1000  # elements


def refuse_mixed(
    trees: Sequence[Any], files: Sequence[Path], skipped: Collection[KeyPath], are_parts: bool = False
) -> bool:
    """Return whether the files, which are ranks or else model-parallel parts, hold a count of steps. It then agrees."""
    counts = [dict(_counts(tree, (), skipped)) for tree in trees]
    shared = [path for path in counts[0] if all(path in own for own in counts)]
    for path in shared:
        values = [own[path] for own in counts]
        if are_parts and _TENSOR_PART.fullmatch(path[-1]) and len(set(values)) > 1:
            if values != list(range(len(files))):
                raise ConvertError(
                    f"{some(files, 8)} are not parts in order: their {show(path)!r} is {some(values, 8)}"
                )
            continue
        usual = values.index(max(values, key=values.count))
        for rank, value in enumerate(values):
            if value != values[usual]:
                other = "checkpoint" if _STEP.fullmatch(path[-1]) else "model-parallel part"
                raise ConvertError(
                    f"{files[rank]} is from another {other} than {files[usual]}: "
                    f"its {show(path)!r} is {value}, not {values[usual]}"
                )
    return any(_STEP.fullmatch(path[-1]) for path in shared)


def renumbered(trees: Sequence[Any], skipped: Collection[KeyPath], index: int, count: int) -> Any:
    """The first part's tree, with the entries that say which part it is, and of how many, set for a new part."""
    changes = {}
    for path, value in _counts(trees[0], (), skipped):
        if _TENSOR_PART.fullmatch(path[-1]) and value == 0:
            changes[path] = index
        elif _PART_COUNT.fullmatch(path[-1]) and value == len(trees):
            changes[path] = count
    return replaced(trees[0], changes)


def _counts(tree: Any, path: KeyPath, skipped: Collection[KeyPath]) -> Iterator[tuple[KeyPath, int]]:
    if path in skipped:
        return
    for key, value in children(tree).items():
        if key == "state" and is_optimizer(tree):  # That is checked as it is merged.
            continue
        name = key if isinstance(key, str) else ""
        is_count = _STEP.fullmatch(name) or _MODEL_PART.fullmatch(name) or _PART_COUNT.fullmatch(name)
        if is_count and (count := _whole_number(value)) is not None:
            yield (*path, key), count
        elif not _OWN_TO_A_RANK.search(name):
            yield from _counts(value, (*path, key), skipped)


def _whole_number(value: Any) -> int | None:
    if getattr(value, "shape", None) in ((), (1,)):  # torch's or numpy's
        value = value.item()
    return int(value) if type(value) is int or (type(value) is float and value.is_integer()) else None


def looks_like_shards(value: Any, shard_sizes: Sequence[int], parameters: int, ranks: int) -> bool:
    """Whether these are copies of one rank's `model.parameters()`, as a moving average keeps them.

    `shard_sizes` is empty beside a full state dict, and `ranks` is then 1 if only one rank saved.
    """
    tensors = (
        [value] if isinstance(value, torch.Tensor) else [item for item in children(value).values() if item is not None]
    )
    if not all(isinstance(item, torch.Tensor) and item.is_floating_point() and item.dim() == 1 for item in tensors):
        return False
    sizes = [len(tensor) for tensor in tensors]
    if not (total := sum(sizes)):
        return False
    if shard_sizes:
        fits = Counter(sizes) <= Counter(shard_sizes) or sizes == [sum(shard_sizes)]
        return ranks > 1 and fits and total >= min(sum(shard_sizes) / 2, _NO_COINCIDENCE)
    if ranks == 1:
        ranks = round(parameters / total)
        if 10 * ranks * len(sizes) > total:  # Anything this small divides the model, give or take its padding.
            return False
    return ranks > 1 and 0 <= total * ranks - parameters < ranks * len(sizes)
