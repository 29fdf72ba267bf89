"""AdaScale's moving averages as fairscale stored them: numpy arrays by name, with an item for each parameter group."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[np.float64]
Estimates = dict[str, Array]
SQUARE, VARIANCE = "grad_sqr_avg", "grad_var_avg"  # The true gradient's squared norm, and the noise around it.


def initial(groups: int) -> Estimates:
    return {SQUARE: np.ones(groups), VARIANCE: np.zeros(groups)}


def add_group(estimates: Estimates) -> None:
    for name, values in estimates.items():
        if not name.endswith("_count"):  # One count serves all groups.
            estimates[name] = np.append(values, 1.0 if name == SQUARE else 0.0)


def read(estimates: Estimates, name: str, group: int | None) -> float:
    return float(estimates[name].sum() if group is None else estimates[name][group])


def add_debiased(estimates: Estimates, name: str, sample: Array, smoothing: float) -> None:
    """Divide the average by the weight that its samples have so far, as Adam does."""
    zeros = np.zeros_like(sample)
    biased = smoothing * estimates.get(f"{name}_biased", zeros) + (1 - smoothing) * sample
    weight = smoothing * estimates.get(f"{name}_unbias", zeros) + (1 - smoothing)
    estimates.update({f"{name}_biased": biased, f"{name}_unbias": weight, name: biased / weight})


def add_after_plain_mean(estimates: Estimates, name: str, sample: Array, smoothing: float) -> None:
    """Take the plain mean until there are as many samples as the moving average remembers."""
    count = estimates[f"{name}_count"] = estimates.get(f"{name}_count", np.zeros(1)) + 1
    if count[0] < 1 / (1 - smoothing):
        total = estimates[f"{name}_total"] = estimates.get(f"{name}_total", 0) + sample
        estimates[name] = total / count
    else:
        estimates[name] = smoothing * estimates[name] + (1 - smoothing) * sample


def rescale_variance(estimates: Estimates, ratio: float, debiased: bool) -> None:
    for name in (VARIANCE, f"{VARIANCE}_biased" if debiased else f"{VARIANCE}_total"):
        if name in estimates:
            estimates[name] = estimates[name] * ratio


class _SavedArray(np.ndarray[Any, Any]):
    """Is pickled as the call `numpy.float64([...])`, which gives a plain array.

    fairscale cannot resume from tensors or lists, and `torch.load` rightly refuses numpy's general way to rebuild an
    array, which can make any object.
    """

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return np.float64, (self.tolist(),)


def to_save(estimates: Estimates) -> Estimates:
    return {name: values.copy().view(_SavedArray) for name, values in estimates.items()}


def allow_loading() -> None:
    """Let a default `torch.load` read what `to_save` gave."""
    torch.serialization.add_safe_globals([np.float64])
