"""Compare what two runs saved."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator
from typing import Any, Dict, List

import torch

from .compare_steps import Steps
from .leaves import compare_leaf, scale_of
from .protocol import Comparison, Measure, Quantity
from .saves import METADATA, SHARDS, SaveRecord, parameter_named
from .tolerances import FLOOR, norm, typical

Saves = Dict[int, List[SaveRecord]]
_LAST_KEY = re.compile(r"\['([^']*)'\]$")
_RANK_OR_STEP = re.compile(r"(?<![#\d])\d+")  # After a "#", a number tells buffers apart.
_ROUNDINGS = 4


def compare_saves(original: Saves, rewritten: Saves, steps: Steps, result: Comparison, got_as_far: bool) -> None:
    last_step = len(result["losses"][0])
    worst: dict[tuple[int, str], Measure] = {}
    for rank, old, new in _pairs(original, rewritten):
        pair = _Pair(rank, old, new, steps, result["not_compared"])
        if old and new:
            found = [*pair.compare_leaves(), *pair.compare_totals(original, rewritten)]
        else:
            found = list(pair.explain_absence(may_be_unreached=not got_as_far and pair.step == last_step))
        for measure in found:
            key = (measure["step"], measure["name"])
            if key not in worst or measure["error"] > worst[key]["error"]:
                worst[key] = measure
    result["measures"] += worst.values()
    result["not_compared"] = list(dict.fromkeys(result["not_compared"]))


def _pairs(original: Saves, rewritten: Saves) -> Iterator[tuple[int, SaveRecord | None, SaveRecord | None]]:
    """Match by file name where that is possible, since the two sides may save on different ranks, and else by order."""
    for rank in sorted(original.keys() | rewritten.keys()):
        olds, news = original.get(rank, []), list(rewritten.get(rank, []))
        for old in olds:
            candidates = _namesakes(old, {rank: news}) or _at_same_path(old, rewritten)
            candidates = candidates or [
                new for new in news if new["step"] == old["step"] and not _namesakes(new, original)
            ]
            yield rank, old, next(iter(candidates), None)
            news = [new for new in news if not candidates or new is not candidates[0]]
        yield from ((rank, next(iter(_at_same_path(new, original)), None), new) for new in news)


def _namesakes(save: SaveRecord, saves: Saves) -> list[SaveRecord]:
    key = (save["file"], save["step"])
    return [other for others in saves.values() for other in others if (other["file"], other["step"]) == key]


def _at_same_path(save: SaveRecord, saves: Saves) -> list[SaveRecord]:
    """On another rank, a buffer or a file in a folder of that rank's own is not the same one."""
    return [other for other in _namesakes(save, saves) if other["path"] == save["path"]]


class _Pair:
    def __init__(
        self, rank: int, old: SaveRecord | None, new: SaveRecord | None, steps: Steps, notes: list[str]
    ) -> None:
        known = old or new
        assert known
        nothing = SaveRecord(file="", path="", step=0, leaves={}, layouts={})
        self.step, self._file = known["step"], known["file"]
        self._rank, self._old, self._new = rank, old or nothing, new or nothing
        self._steps, self._notes = steps, notes
        self._tolerance = steps.tolerance.at(self.step)
        self._reformatted = [path for path in self._old["layouts"] if not self._has_same_format(path)]

    def explain_absence(self, may_be_unreached: bool) -> Iterator[Measure]:
        side = "original" if self._old["file"] else "rewrite"
        plain = [leaf for path, leaf in self._old["leaves"].items() if not path.startswith(tuple(self._old["layouts"]))]
        is_per_rank = self._old["layouts"] and not any(
            isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for leaf in plain
        )
        if may_be_unreached or side == "rewrite" or is_per_rank:
            self._notes.append(f"{self._file}: only the {side} saved it.")
        else:
            yield self._mismatch("", "the rewrite never saves it")

    def compare_leaves(self) -> Iterator[Measure]:
        skipped = list(self._reformatted)
        for path, layout in self._new["layouts"].items():
            if path not in self._old["layouts"] and not path.startswith(tuple(skipped)):
                skipped.append(path)
                if layout == SHARDS and _under(self._old, path):
                    yield self._mismatch(
                        path, "it holds only this rank's shards, where the original held whole tensors"
                    )
                else:
                    self._notes.append(f"{self._file}{path}: {layout} that only the rewrite saves.")
        old, new = (
            {p: leaf for p, leaf in save["leaves"].items() if not p.startswith(tuple(skipped))}
            for save in (self._old, self._new)
        )
        kin = collections.defaultdict(list)
        for path, leaf in old.items():
            if isinstance(leaf, torch.Tensor):
                kin[_last_key(path)].append((norm(leaf), leaf.numel()))
        floors = {key: FLOOR * typical(found) for key, found in kin.items()}
        for path in {**old, **new}:
            if path in old and path in new:
                yield self._compare_leaf(path, old[path], new[path], floors.get(_last_key(path), 0.0))
            else:
                yield self._mismatch(path, f"only the {'original' if path in old else 'rewrite'} has this entry")

    def compare_totals(self, original: Saves, rewritten: Saves) -> Iterator[Measure]:
        """Where the format has changed, all ranks' files together must still hold as much as they did."""
        for path in self._reformatted:
            layout = self._old["layouts"][path]
            note = f"{self._file}{path}: {layout} in another format"
            (old_count, old_norm), (new_count, new_norm) = (
                _totals(saves, save, path) for saves, save in ((original, self._old), (rewritten, self._new))
            )
            if layout == METADATA or not _under(self._new, path):
                self._notes.append(f"{self._file}{path}: {layout}, which the rewrite does not save there.")
            elif new_count < 0.9 * old_count:
                yield self._mismatch(path, f"all ranks together save {new_count} values in place of {old_count}")
            elif new_count > 1.1 * old_count or not old_norm:
                self._notes.append(f"{note}, with {new_count} values in place of {old_count}.")
            else:
                self._notes.append(f"{note}, so only its size and norm over all ranks were compared.")
                error = abs(new_norm / old_norm - 1)
                detail = f"its norm over all ranks is {new_norm:.4g} in place of {old_norm:.4g}"
                yield self._measure(path, error if error > 1e-12 else 0.0, self._tolerance.later, detail)

    def _has_same_format(self, path: str) -> bool:
        old, new = (
            {p: getattr(leaf, "shape", None) for p, leaf in _under(save, path).items()}
            for save in (self._old, self._new)
        )
        return old == new

    def _compare_leaf(self, path: str, old: Any, new: Any, floor: float) -> Measure:
        limit = self._tolerance.later if self._steps.distances else self._tolerance.first
        name = parameter_named(_last_key(path), self._steps.distances)
        if name and isinstance(old, torch.Tensor) and old.is_floating_point() and (scale := scale_of(old, floor)):
            # The live weights have been judged already; their copies may be no further apart than they were.
            limit = 2 * self._steps.distances[name] / scale + _ROUNDINGS * torch.finfo(old.dtype).eps
            if any(self._steps.distances.values()):
                limit = max(limit, self._tolerance.first)
        return self._measure(path, *compare_leaf(old, new, limit, floor))

    def _mismatch(self, path: str, detail: str) -> Measure:
        return self._measure(path, math.inf, 0.0, detail)

    def _measure(self, path: str, error: float, limit: float, detail: str) -> Measure:
        name, quantity = self._file + path, Quantity.SAVED.value
        return Measure(
            step=self.step, quantity=quantity, name=name, rank=self._rank, error=error, limit=limit, detail=detail
        )


def _under(save: SaveRecord, path: str) -> dict[str, Any]:
    return {key: leaf for key, leaf in save["leaves"].items() if key.startswith(path)}


def _last_key(path: str) -> str:
    return found[1] if (found := _LAST_KEY.search(path)) else ""


def _totals(saves: Saves, like: SaveRecord, path: str) -> tuple[int, float]:
    """The count and norm of the values in this file and its siblings on other ranks, less padding and copies."""
    family = _RANK_OR_STEP.sub("", like["file"])
    files = {
        save["path"]: save  # Ranks that write the same file overwrite each other.
        for others in saves.values()
        for save in others
        if save["step"] == like["step"] and _RANK_OR_STEP.sub("", save["file"]) == family
    }
    distinct = {
        (key, int(leaf.count_nonzero()), norm(leaf))
        for save in files.values()
        for key, leaf in _under(save, path).items()
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.dim()
    }
    return sum(count for _, count, _ in distinct), math.sqrt(math.fsum(value**2 for _, _, value in distinct))
