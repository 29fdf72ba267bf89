"""What the user's own entries give away: files of different steps or parts, and shards that nothing describes."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fs_compat._containers import children
from fs_compat._shards.merge import odd_one_out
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
    trees: Sequence[object], files: Sequence[Path], skipped: Collection[KeyPath], are_parts: bool = False
) -> bool:
    """Refuse ranks, or model-parallel parts, whose counts disagree. Return whether any is a count of steps."""
    counts = [dict(_counts(tree, (), skipped)) for tree in trees]
    has_step_count = False
    for path in counts[0]:
        values = [own[path] for own in counts if path in own]
        if len(values) < len(counts):
            continue
        is_step_count = bool(_STEP.fullmatch(path[-1]))
        has_step_count |= is_step_count
        if len(set(values)) == 1:
            continue
        if not (are_parts and _TENSOR_PART.fullmatch(path[-1])):
            odd, usual = odd_one_out(values)
            other = "checkpoint" if is_step_count else "model-parallel part"
            raise ConvertError(
                f"{files[odd]} is from another {other} than {files[usual]}: "
                f"its {show(path)!r} is {values[odd]}, not {values[usual]}"
            )
        if values != list(range(len(files))):
            raise ConvertError(f"{some(files, 8)} are not parts in order: their {show(path)!r} is {some(values, 8)}")
    return has_step_count


def renumbered(trees: Sequence[object], skipped: Collection[KeyPath], index: int, count: int) -> object:
    """The first part's tree, with the entries that say which part it is, and of how many, set for a new part."""
    changes = {}
    for path, value in _counts(trees[0], (), skipped):
        if _TENSOR_PART.fullmatch(path[-1]) and value == 0:
            changes[path] = index
        elif _PART_COUNT.fullmatch(path[-1]) and value == len(trees):
            changes[path] = count
    return replaced(trees[0], changes)


def _counts(tree: object, path: KeyPath, skipped: Collection[KeyPath]) -> Iterator[tuple[KeyPath, int]]:
    """The entries that number a step or a model-parallel part."""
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
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    return None


def looks_like_shards(value: object, shard_sizes: Sequence[int], parameters: int, ranks: int) -> bool:
    """Whether these are copies of one rank's `model.parameters()`, as a moving average keeps them.

    `shard_sizes` is empty beside a full state dict, and `ranks` is then 1 if only one rank saved.
    """
    tensors = [value] if isinstance(value, torch.Tensor) else list(children(value).values())
    sizes = []
    for tensor in tensors:
        if tensor is None:
            continue
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or tensor.dim() != 1:
            return False
        sizes.append(len(tensor))
    total = sum(sizes)
    if not total:
        return False
    if shard_sizes:
        fits = Counter(sizes) <= Counter(shard_sizes) or sizes == [sum(shard_sizes)]
        return ranks > 1 and fits and total >= min(sum(shard_sizes) / 2, _NO_COINCIDENCE)
    if ranks == 1:
        ranks = round(parameters / total)
        if 10 * ranks * len(sizes) > total:  # Anything this small divides the model, give or take its padding.
            return False
    padding = total * ranks - parameters
    return ranks > 1 and 0 <= padding < ranks * len(sizes)  # Each tensor has less than one element of it for a rank.
