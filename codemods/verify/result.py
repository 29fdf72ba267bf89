"""What a verification found."""

import dataclasses
import enum
import itertools
import math
from typing import Any

from codemods.verify.probe.protocol import Comparison, Measure, Quantity

_MOST_OF_A_KIND = 3
CPU_LIMITS = (
    "A CPU run cannot show GPU kernels, NCCL, memory use, offloading, a tensor on the wrong device, "
    "what torch.compile would do, or what happens after these steps."
)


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
class StepRow:
    """The errors are the step's worst, each relative to its own limit."""

    step: int
    losses: tuple[float | None, float | None]
    loss: Measure | None
    gradients: Measure | None
    weights: Measure | None


@dataclasses.dataclass
class Result:
    command: str
    subject: str  # What was compared with the original.
    diff: list[str]
    verdict: Verdict = Verdict.UNKNOWN
    summary: str = ""
    ranks: int = 0
    comparison: Comparison | None = None
    differences: list[Measure] = dataclasses.field(default_factory=list)  # In the first step that has any, cause first.
    fairscale_faults: list[str] = dataclasses.field(default_factory=list)
    excerpts: list[Excerpt] = dataclasses.field(default_factory=list)
    not_compared: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def measures(self) -> list[Measure]:
        return self.comparison["measures"] if self.comparison else []

    def rows(self) -> list[StepRow]:
        by_step: dict[int, list[Measure]] = {}
        for measure in self.measures:
            by_step.setdefault(measure["step"], []).append(measure)
        losses = self.comparison["losses"] if self.comparison else [[], []]
        return [
            StepRow(step, pair, *(worst(by_step.get(step, []), *kinds) for kinds in (LOSS, GRADIENTS, WEIGHTS)))
            for step, pair in enumerate(zip(losses[0], losses[1], strict=False), 1)
        ]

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
            return measure["error"] if measure and math.isfinite(measure["error"]) else None

        return {
            "verdict": self.verdict.value,
            "summary": self.summary,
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
                }
                for row in self.rows()
            ],
            "saved_entries": sum(measure["quantity"] == Quantity.SAVED for measure in self.measures),
            "differences": [{**measure, "error": error(measure)} for measure in self.differences],
            "fairscale_faults": self.fairscale_faults,
            "excerpts": [dataclasses.asdict(excerpt) for excerpt in self.excerpts],
            "not_compared": self.not_compared,
            "notes": [*self.notes, CPU_LIMITS],
        }


LOSS = (Quantity.LOSS,)
GRADIENTS = (Quantity.GRADIENT, Quantity.APPLIED, Quantity.NORM)
WEIGHTS = (Quantity.START, Quantity.WEIGHTS, Quantity.UPDATE, Quantity.BUFFER)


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
    return (
        f"Limits for {comparison['dtype']}: loss {limits['loss']:g}, first gradients {limits['first']:g}, "
        f"later gradients {limits['later']:g}, weights {limits['later']:g} of their update."
    )
