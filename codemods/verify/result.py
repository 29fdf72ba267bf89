"""What a verification found."""

import dataclasses
import enum
import itertools
import math
from typing import Any, Literal

from codemods.verify.probe.protocol import Comparison, Device, Measure, Quantity

_MOST_OF_A_KIND = 3
_LIMITS = {
    "cpu": "A CPU run cannot show GPU kernels, NCCL, memory use, offloading, a tensor on the wrong device, "
    "what torch.compile would do, or what happens after these steps. --device cuda shows all but the last two.",
    "cuda": "torch.compile was off. Recording waits for the GPU after each backward pass, which can hide a race.",
}
_EVIDENCE = {True: "ran", False: "did NOT run", None: "could not be watched"}


class Verdict(enum.Enum):
    IDENTICAL = "identical"
    EQUAL = "equal"
    DIFFERENT = "different"
    UNKNOWN = "could not tell"

    @property
    def passes(self) -> bool:
        return self in (Verdict.IDENTICAL, Verdict.EQUAL)


@dataclasses.dataclass(frozen=True)
class Excerpt:
    """The end of a rank's output, or its stack."""

    title: str
    lines: list[str]


@dataclasses.dataclass(frozen=True)
class Doubt:
    """One that --unsafe overruled, at a line of the original."""

    code: str
    file: str
    line: int
    message: str
    ran: bool | None = None  # None in the main script of an interpreter that the script starts.


@dataclasses.dataclass(frozen=True)
class Cost:
    peak_memory_bytes: int  # On the GPU that needed most.
    seconds: float | None


@dataclasses.dataclass(frozen=True)
class StepRow:
    """The errors are the step's worst, each relative to its own limit."""

    step: int
    losses: tuple[float | None, float | None]
    loss: Measure | None
    gradients: Measure | None
    weights: Measure | None
    skipped: bool


@dataclasses.dataclass
class Result:
    command: str
    subject: str  # What was compared with the original.
    diff: list[str]
    verdict: Verdict = Verdict.UNKNOWN
    summary: str = ""
    scope: str = ""  # What a passing verdict rests on.
    cause: Literal["migration", "upgrade", "random numbers"] | None = None  # Of a difference between environments.
    device: Device = "cpu"
    ranks: int = 0
    comparison: Comparison | None = None
    differences: list[Measure] = dataclasses.field(default_factory=list)  # In the first step that has any, cause first.
    fairscale_faults: list[str] = dataclasses.field(default_factory=list)
    excerpts: list[Excerpt] = dataclasses.field(default_factory=list)
    not_compared: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    doubts: list[Doubt] = dataclasses.field(default_factory=list)
    costs: tuple[Cost, Cost] | None = None

    @property
    def all_notes(self) -> list[str]:
        return [*self.notes, _LIMITS[self.device]]

    @property
    def measures(self) -> list[Measure]:
        return self.comparison["measures"] if self.comparison else []

    def rows(self) -> list[StepRow]:
        by_step: dict[int, list[Measure]] = {}
        for measure in self.measures:
            by_step.setdefault(measure["step"], []).append(measure)
        if not self.comparison:
            return []
        rows = []
        old_losses, new_losses = self.comparison["losses"]
        for step, pair in enumerate(zip(old_losses, new_losses, strict=False), 1):
            loss, gradients, weights = (worst(by_step.get(step, []), *kinds) for kinds in (LOSS, GRADIENTS, WEIGHTS))
            rows.append(StepRow(step, pair, loss, gradients, weights, step in self.comparison["skipped"]))
        return rows

    def evidence(self) -> tuple[str, list[str]]:
        """A title, and a line for each doubt. Those that are still open come first."""
        ran = sum(bool(doubt.ran) for doubt in self.doubts)
        title = f"The run went through {ran} of {count(len(self.doubts), 'doubt')} that --unsafe overruled"
        doubts = sorted(self.doubts, key=lambda doubt: bool(doubt.ran))
        return title, [f"{d.file}:{d.line} {_EVIDENCE[d.ran]}: {d.code} {d.message}" for d in doubts]

    def cost_rows(self) -> list[tuple[str, str, str]]:
        """What was measured, and each side's figure."""
        if not self.costs:
            return []
        old, new = self.costs
        rows = [("peak GPU memory", _memory(old.peak_memory_bytes), _memory(new.peak_memory_bytes))]
        if old.seconds is not None and new.seconds is not None:
            label = "time for a step" if self.rows() else "time for a call"
            rows.append((label, f"{1000 * old.seconds:.1f} ms", f"{1000 * new.seconds:.1f} ms"))
        return rows

    def differences_in_brief(self) -> list[str]:
        """A few of each kind, since one mistake often shows in every parameter."""
        lines: list[str] = []
        for _, group in itertools.groupby(self.differences, key=lambda measure: measure["quantity"]):
            found = list(group)
            shown = found if len(found) <= _MOST_OF_A_KIND else found[:1]
            lines += map(describe, shown)
            if len(shown) < len(found):
                lines[-1] += f" (and {len(found) - 1} more like it)"
        return lines

    def as_json(self) -> dict[str, Any]:
        def error(measure: Measure | None) -> float | None:
            return _finite(measure["error"]) if measure else None

        calls = self.comparison["calls"] if self.comparison else []
        costs = None
        if self.costs:
            costs = {"original": dataclasses.asdict(self.costs[0]), "rewritten": dataclasses.asdict(self.costs[1])}
        return {
            "verdict": self.verdict.value,
            "summary": self.summary,
            "scope": self.scope or None,
            "cause": self.cause,
            "ranks": self.ranks,
            "dtype": self.comparison["dtype"] if self.comparison else None,
            "tolerance": self.comparison["tolerance"] if self.comparison else None,
            "steps": [
                {
                    "step": row.step,
                    "original_loss": row.losses[0],
                    "rewritten_loss": row.losses[1],
                    "loss_error": error(row.loss),
                    "gradient_error": error(row.gradients),
                    "weight_error": error(row.weights),
                    "skipped": row.skipped,
                }
                for row in self.rows()
            ],
            "calls": [{**call, "error": _finite(call["error"])} for call in calls],
            "doubts": [dataclasses.asdict(doubt) for doubt in self.doubts],
            "costs": costs,
            "saved_entries": sum(measure["quantity"] == Quantity.SAVED for measure in self.measures),
            "differences": [{**measure, "error": error(measure)} for measure in self.differences],
            "fairscale_faults": self.fairscale_faults,
            "excerpts": [dataclasses.asdict(excerpt) for excerpt in self.excerpts],
            "not_compared": self.not_compared,
            "notes": self.all_notes,
        }


LOSS = (Quantity.LOSS,)
GRADIENTS = (Quantity.GRADIENT, Quantity.APPLIED, Quantity.NORM)
WEIGHTS = (Quantity.START, Quantity.WEIGHTS, Quantity.UPDATE, Quantity.BUFFER)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _memory(size: int) -> str:
    for unit, shift in [("GiB", 30), ("MiB", 20)]:
        if size >> shift:
            return f"{size / (1 << shift):.2f} {unit}"
    return f"{size / 1024:.2f} KiB"


def fails(measure: Measure) -> bool:
    return not measure["error"] <= measure["limit"]


def worst(measures: list[Measure], *quantities: Quantity) -> Measure | None:
    chosen = (measure for measure in measures if measure["quantity"] in quantities)
    return max(chosen, key=lambda measure: (fails(measure), measure["error"]), default=None)


def describe(measure: Measure) -> str:
    """Such as `head.bias, gradient after backward, rank 0: error 1 (limit 0.0001); it is 2 times the ...`."""
    what = ", ".join(filter(None, [measure["name"], measure["quantity"], f"rank {measure['rank']}"]))
    size = f"error {measure['error']:.2g} (limit {measure['limit']:.2g})" if math.isfinite(measure["error"]) else ""
    return f"{what}: {'; '.join(filter(None, [size, measure['detail']])) or 'it is not finite on one side'}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def tolerance_text(comparison: Comparison) -> str:
    limits = comparison["tolerance"]
    if not comparison["losses"][0]:
        return f"Limit for {comparison['dtype']}: outputs {limits['first']:g}."
    return (
        f"Limits for {comparison['dtype']}: loss {limits['loss']:g}, first gradients {limits['first']:g}, "
        f"later gradients {limits['later']:g}, weights {limits['later']:g} of their update."
    )
