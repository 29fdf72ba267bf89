"""Tell whether autograd has handed one gradient to several branches."""

import functools
from typing import Any

import torch


class _Probe(torch.autograd.Function):
    """The gradient that it passes on holds the number of references to the one that it got."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> torch.Tensor:
        return torch.full_like(gradient, gradient._use_count())


@functools.cache
def _references_to_unshared_gradient() -> int:
    """torch's own references vary by release, so a probe counts them."""
    probe: Any = _Probe
    with torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        (count,) = torch.autograd.grad(probe.apply(leaf) * 2, leaf)
    return int(count)


def is_shared(gradient: Any) -> bool:
    """Ask in a custom function's backward."""
    unshared = _references_to_unshared_gradient()
    return bool(gradient._use_count() > unshared)
