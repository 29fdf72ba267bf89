"""Compare one value of what was saved or put out: a tensor, a number or a text."""

from __future__ import annotations

import math
from typing import Any

import torch

from .tolerances import norm, relative_error


def compare_leaf(old: Any, new: Any, limit: float, floor: float = 0.0) -> tuple[float, float, str]:
    """The error, its limit and a detail. Only floating point values may differ at all."""
    if isinstance(old, float) and isinstance(new, float):
        error = relative_error(*torch.tensor([old, new], dtype=torch.float64), abs(old))  # type: ignore[call-arg]
        return error, limit, f"{new:.6g} in place of {old:.6g}"
    if _describe(old) != _describe(new):
        return math.inf, 0.0, f"{_describe(new)[:100]} in place of {_describe(old)[:100]}"
    if not isinstance(old, torch.Tensor):
        return 0.0, 0.0, ""
    if old.is_complex():
        old, new = torch.view_as_real(old), torch.view_as_real(new)
    if old.is_floating_point():
        return relative_error(old.double(), new.double(), scale_of(old, floor)), limit, ""
    if old.equal(new):
        return 0.0, 0.0, ""
    return math.inf, 0.0, "its values differ"


def scale_of(tensor: torch.Tensor, floor: float) -> float:
    """What an error is relative to. The lowest number of a dtype is a mask, and would drown the other values."""
    unmasked = tensor.double().masked_fill(tensor.double() == torch.finfo(tensor.dtype).min, 0)
    return max(norm(unmasked), floor * math.sqrt(tensor.numel()))


def _describe(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return f"a {str(leaf.dtype).replace('torch.', '')} tensor of shape {list(leaf.shape)}"
    return repr(leaf)
