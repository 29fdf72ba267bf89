"""How far two honest runs may be apart. An error is the norm of the difference over that of the original."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

FLOOR = 0.01  # Nothing is measured against less than this share of the model's typical value.
_STEADY_STEPS = 5
_LOOSEST = 0.5


class Tolerance(NamedTuple):
    loss: float
    first: float  # Gradients, while both sides have the same weights.
    norm: float  # The norm of all gradients together, which is far steadier than any one of them.
    later: float  # Later gradients, weights relative to their update, buffers and saved data.
    update: float  # The part of the weights' error that the gradients' error does not account for.

    def at(self, step: int) -> Tolerance:
        """Rounding errors feed on each other, so long runs are allowed to drift."""
        growth = max(1.0, step / _STEADY_STEPS)
        loss, norm, later = (min(_LOOSEST, limit * growth) for limit in (self.loss, self.norm, self.later))
        return self._replace(loss=loss, norm=norm, later=later)


# From the most precise dtype to the least.
TOLERANCES = {
    "float32": Tolerance(loss=1e-4, first=1e-4, norm=1e-3, later=1e-2, update=1e-4),
    "float16": Tolerance(loss=5e-3, first=2e-2, norm=1e-2, later=1e-1, update=5e-3),
    "bfloat16": Tolerance(loss=2e-2, first=1e-1, norm=4e-2, later=2.5e-1, update=4e-2),
}


def least_precise(dtypes: Iterable[str]) -> str:
    """Of names such as "torch.float16", as a key of TOLERANCES."""
    seen = set(dtypes)
    return next((name for name in reversed(TOLERANCES) if f"torch.{name}" in seen), "float32")


def relative_error(original: torch.Tensor, rewritten: torch.Tensor, scale: float) -> float:
    """Infinities and NaNs count as equal where both sides have the same."""
    same = (original == rewritten) | (original.isnan() & rewritten.isnan())
    distance = float((original - rewritten).masked_fill(same, 0).norm())
    if distance == 0:
        return 0.0
    return distance / scale if scale and math.isfinite(distance) else math.inf


def norm(tensor: torch.Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).norm())


def typical(norms_and_sizes: list[tuple[float, int]]) -> float:
    """The root mean square over several tensors."""
    return math.sqrt(sum(value**2 for value, _ in norms_and_sizes) / max(1, sum(size for _, size in norms_and_sizes)))
