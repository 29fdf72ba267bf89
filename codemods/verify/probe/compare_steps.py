"""Compare two runs step by step, on every rank."""

from __future__ import annotations

import math
import statistics
import sys
from collections.abc import Iterator
from typing import Dict, List, Literal, NamedTuple, Tuple

import torch

from .pieces import Piece, assemble
from .protocol import Comparison, Measure, Quantity
from .recorder import StepRecord
from .tolerances import FLOOR, TOLERANCES, Tolerance, least_precise, norm, relative_error, typical

Records = Dict[int, List[StepRecord]]
Field = Literal["start", "gradients", "applied", "weights", "buffers"]
Pair = Tuple[int, torch.Tensor, torch.Tensor]
_NOISE_GAIN = 4  # How much more than its gradient's relative error an element's update may be off.


class _Change(NamedTuple):
    """How one parameter has moved since the start. All but `size` are norms."""

    size: int
    old: float
    new: float
    with_noise: float
    distance: float
    unexplained: float
    rounding: float


class Steps:
    def __init__(self, original: Records, rewritten: Records, other_dtypes: list[str]) -> None:
        self.distances: dict[str, float] = {}  # The furthest apart that each parameter has been, and passed.
        self._sides = (original, rewritten)
        self._ranks = sorted(original.keys() & rewritten.keys())
        self._noise: dict[tuple[str, int], torch.Tensor] = {}  # Each element's worst relative error of gradient.
        self._measures: dict[tuple[int, str, str], Measure] = {}
        self._obstacles: dict[str, None] = {}
        self._first_steps: dict[str, int] = {}
        self._wrong_gradients: set[str] = set()
        self._step = 1
        self._skipped: list[int] = []
        self._drew_alike = True
        self.dtype = least_precise([*_dtypes(original), *other_dtypes])
        self.tolerance = TOLERANCES[self.dtype]

    def compare(self) -> Comparison:
        counts = [len(side[rank]) for side in self._sides for rank in self._ranks]
        for self._step in range(1, min(counts, default=0) + 1):
            self._compare_step()
        self._check_lengths()
        return Comparison(
            dtype=self.dtype,
            tolerance=self.tolerance._asdict(),
            losses=[_mean_losses(side) for side in self._sides],
            skipped=self._skipped,
            calls=[],
            drew_alike=self._drew_alike,
            measures=list(self._measures.values()),
            obstacles=list(self._obstacles),
            not_compared=[],
        )

    def _compare_step(self) -> None:
        tolerance = self.tolerance.at(self._step - len(self._skipped))
        for rank in self._ranks:
            old, new = self._records(rank)
            self._drew_alike &= old["random_state"] == new["random_state"]
        if self._compare_overflow():
            self._compare_losses(tolerance.loss)
            return
        first_limit = tolerance.later if any(self.distances.values()) else tolerance.first
        self._first_steps.update(dict.fromkeys(self._names("start"), self._step))
        self._compare_values("start", Quantity.START, tolerance.first)
        self._compare_precision()
        self._compare_values("gradients", Quantity.GRADIENT, first_limit)
        self._compare_values("applied", Quantity.APPLIED, first_limit)
        self._compare_gradient_norms(tolerance.norm)
        self._compare_weights(tolerance)
        self._compare_values("buffers", Quantity.BUFFER, tolerance.later)
        self._compare_losses(tolerance.loss)

    def _compare_overflow(self) -> bool:
        """Whether a scaler has skipped this step anywhere."""
        is_skipped = False
        for rank in self._ranks:
            old, new = (record["skipped"] for record in self._records(rank))
            is_skipped |= old or new
            if old and self._step not in self._skipped:
                self._skipped.append(self._step)
            if old != new:
                detail = f"only the {'original' if old else 'rewrite'} skips this step"
                self._add(Quantity.OVERFLOW, "", rank, math.inf, 0.0, detail)
        return is_skipped

    def _add(self, quantity: Quantity, name: str, rank: int, error: float, limit: float, detail: str = "") -> None:
        key = (self._step, quantity.value, name)
        if key not in self._measures or error > self._measures[key]["error"]:
            self._measures[key] = Measure(
                step=self._step, quantity=quantity.value, name=name, rank=rank, error=error, limit=limit, detail=detail
            )

    def _records(self, rank: int) -> tuple[StepRecord, StepRecord]:
        return self._sides[0][rank][self._step - 1], self._sides[1][rank][self._step - 1]

    def _names(self, field: Field) -> list[str]:
        """The names that both sides have on some rank, in the original's order."""
        matched: dict[str, None] = {}
        for rank in self._ranks:
            old, new = (record[field] for record in self._records(rank))
            for name in {**old, **new}:
                if name not in old or name not in new:
                    if field in ("weights", "buffers"):
                        self._obstacles[f"{name} exists only in the {'original' if name in old else 'rewrite'}."] = None
                elif math.prod(old[name]["shape"]) != math.prod(new[name]["shape"]):
                    shapes = f"{old[name]['shape']} in the original, and {new[name]['shape']} in the rewrite"
                    self._obstacles[f"{name} has shape {shapes}."] = None
                elif field in ("start", "weights") and any(side[name]["values"] is None for side in (old, new)):
                    self._obstacles[f"The weights of {name} could not be read."] = None
                else:
                    matched[name] = None
        return list(matched)

    def _pieces(self, side: Records, step: int, field: Field, name: str, rank: int) -> list[Piece]:
        """The pieces that make the tensor as this rank uses it."""
        if not (own := side[rank][step - 1][field].get(name)):
            return []
        records = [side[other][step - 1] for other in own["group"] or [rank] if len(side.get(other, [])) >= step]
        return [record[field][name] for record in records if name in record[field]]

    def _pairs(self, field: Field, name: str) -> Iterator[Pair]:
        """Ranks that shard a tensor among them on both sides all see the same, so one can stand for them."""
        seen = set()
        for rank in self._ranks:
            old, new = (self._pieces(side, self._step, field, name, rank) for side in self._sides)
            key = tuple(map(id, old + new))
            if old and new and math.prod(old[0]["shape"]) == math.prod(new[0]["shape"]) and key not in seen:
                seen.add(key)
                yield rank, assemble(old), assemble(new)

    def _compare_values(self, field: Field, quantity: Quantity, limit: float) -> None:
        found = [
            (name, rank, relative_error(old, new, 1.0), norm(old), norm(new), old.numel())
            for name in self._names(field)
            for rank, old, new in self._pairs(field, name)
        ]
        # A gradient that should be zero, as a key bias has, is all rounding error.
        floor = FLOOR * typical([(old, size) for name, _, _, old, _, size in found if not self._counts(field, name)])
        for name, rank, distance, old_norm, new_norm, size in found:
            scale = max(old_norm, floor * math.sqrt(size)) or new_norm
            error = distance / scale if scale else distance
            self._add(
                quantity, name, rank, error, 0.0 if self._counts(field, name) else limit, _ratio(old_norm, new_norm)
            )

    def _counts(self, field: Field, name: str) -> bool:
        """Whether it holds whole numbers, which must be equal."""
        piece = self._records(self._ranks[0])[0][field].get(name)
        return piece is not None and piece["values"] is not None and not piece["values"].is_floating_point()

    def _compare_gradient_norms(self, limit: float) -> None:
        squares = torch.zeros(2, dtype=torch.float64)
        for name in self._names("applied"):
            for rank, old, new in self._pairs("applied", name):
                squares += torch.tensor([norm(old), norm(new)], dtype=torch.float64).square()
                measure = self._measures[self._step, Quantity.APPLIED.value, name]
                if measure["error"] > measure["limit"]:  # Then it is no noise.
                    self._wrong_gradients.add(name)
                    continue
                noise = ((old - new) / old).abs().nan_to_num(0).clamp(max=1).bfloat16()
                self._noise[name, rank] = noise.maximum(self._noise.get((name, rank), noise))
        old_norm, new_norm = squares.sqrt()
        error = relative_error(old_norm, new_norm, float(old_norm))
        if self._names("applied"):
            self._add(Quantity.NORM, "", self._ranks[0], error, limit, _ratio(float(old_norm), float(new_norm)))

    def _compare_weights(self, tolerance: Tolerance) -> None:
        found = [
            (name, rank, change)
            for name in filter(self._first_steps.__contains__, self._names("weights"))
            for rank, old, new in self._pairs("weights", name)
            if (change := self._change(name, rank, old, new, tolerance.later))
        ]
        floor = FLOOR * typical([(change.old, change.size) for _, _, change in found])
        for name, rank, change in found:
            scale = max(change.old, floor * math.sqrt(change.size)) or change.new
            error, unexplained = (
                distance and distance / max(scale, change.rounding / limit, sys.float_info.min)
                for distance, limit in [(change.distance, tolerance.later), (change.unexplained, tolerance.update)]
            )
            detail = _ratio(change.old, change.new, "its update ")
            if change.distance > change.rounding and not (change.old and change.new):
                error, detail = max(error, 1.0), f"it never trains in the {'rewrite' if change.old else 'original'}"
            self._add(Quantity.WEIGHTS, name, rank, error, tolerance.later, detail)
            own_name, honest = name.rpartition(": ")[2], change.with_noise if error <= tolerance.later else 0.0
            self.distances[own_name] = max(self.distances.get(own_name, 0.0), honest)
            if error <= tolerance.later and unexplained > tolerance.update and name not in self._wrong_gradients:
                detail = "its gradients do not account for that, so look at its weight decay and learning rate"
                self._add(Quantity.UPDATE, name, rank, unexplained, tolerance.update, detail)

    def _change(self, name: str, rank: int, old: torch.Tensor, new: torch.Tensor, noise_limit: float) -> _Change | None:
        starts = [self._pieces(side, self._first_steps[name], "start", name, rank) for side in self._sides]
        if not all(starts):
            return None
        old_update, new_update = (now - assemble(start) for now, start in zip((old, new), starts))
        # Adam makes a full step of a gradient that is mere rounding error, so such an element's weight proves nothing.
        noise = self._noise.get((name, rank), self._noise.get((name, self._ranks[0]), torch.zeros(1)))
        settled = new.where((noise <= noise_limit) | ~new.isfinite(), old)
        allowance = (
            _NOISE_GAIN
            * noise
            * old_update.abs().maximum(new_update.abs()).clamp(min=typical([(norm(old_update), old.numel())]))
        )
        values = starts[0][0]["values"]
        precision = torch.finfo(values.dtype).eps if values is not None and values.is_floating_point() else 0
        return _Change(
            size=old.numel(),
            old=norm(old_update),
            new=norm(new_update),
            with_noise=relative_error(old, new, 1.0),
            distance=relative_error(old, settled, 1.0),
            unexplained=norm(((old - settled).abs() - allowance).clamp(min=0)),
            rounding=precision * norm(old) * math.sqrt(self._step),
        )

    def _compare_precision(self) -> None:
        for rank in self._ranks:
            old, new = (record["dtypes"] for record in self._records(rank))
            for name in filter(new.__contains__, old):
                if old[name] != new[name]:
                    was, now = (" and ".join(dtypes[name]).replace("torch.", "") for dtypes in (old, new))
                    self._add(Quantity.PRECISION, name, rank, math.inf, 0.0, f"{now} in place of {was}")

    def _compare_losses(self, limit: float) -> None:
        for rank in self._ranks:
            old, new = (torch.tensor(record["losses"], dtype=torch.float64) for record in self._records(rank))
            if not old[-1:].isfinite().all() and self._step not in self._skipped:  # Scaled, it may overflow too.
                self._obstacles[f"The original's loss is not finite at step {self._step}."] = None
            if len(old) != len(new):
                detail = f"the step has {len(new)} backward passes in place of {len(old)}"
                self._add(Quantity.LOSS, "", rank, math.inf, limit, detail)
            elif len(old):
                # A loss may cross zero.
                usual = typical(
                    [(abs(x), 1) for step in self._sides[0][rank] for x in step["losses"] if math.isfinite(x)]
                )
                error = relative_error(old, new, max(norm(old), usual * math.sqrt(len(old))))
                worst = int((old - new).abs().argmax())
                self._add(Quantity.LOSS, "", rank, error, limit, f"{new[worst]:.6g} in place of {old[worst]:.6g}")

    def _check_lengths(self) -> None:
        old, new = ({rank: len(records) for rank, records in side.items()} for side in self._sides)
        if old.keys() != new.keys():
            self._obstacles[f"The original trained on {len(old)} ranks, and the rewrite on {len(new)}."] = None
        for rank in self._ranks:
            if old[rank] != new[rank]:
                self._step = min(old[rank], new[rank]) + 1
                detail = f"the rewrite takes {new[rank]} steps in place of {old[rank]}"
                self._add(Quantity.LOSS, "", rank, math.inf, self.tolerance.loss, detail)
        if self._skipped and len(self._skipped) == min(old.values()):
            self._obstacles["The scaler skipped every step, since the gradients always overflowed."] = None
        elif old and not self.distances:
            self._obstacles["No parameter was found on both sides."] = None


def _ratio(old: float, new: float, what: str = "it ") -> str:
    if old and new:
        return f"{what}is {new / old:.3g} times the original's size" if abs(new / old - 1) > 0.01 else ""
    return f"{what}is zero in the {'rewrite' if old else 'original'}" if old or new else ""


def _dtypes(records: Records) -> Iterator[str]:
    for steps in records.values():
        for step in steps:
            for dtypes in step["dtypes"].values():
                yield from dtypes
            yield from (str(piece["values"].dtype) for piece in step["start"].values() if piece["values"] is not None)


def _mean_losses(records: Records) -> list[float | None]:
    steps = range(max(map(len, records.values()), default=0))
    losses = [[x for rank in records.values() for step in rank[at : at + 1] for x in step["losses"]] for at in steps]
    return [statistics.fmean(values) if values and all(map(math.isfinite, values)) else None for values in losses]
