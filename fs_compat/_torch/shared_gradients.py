"""Tell whether autograd has handed one gradient to several branches."""

from typing import Any

import torch

_unshared: list[int] = []  # The count of a gradient that only one branch has, once it is known.


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> torch.Tensor:
        return torch.full_like(gradient, gradient._use_count())


def is_shared(gradient: Any) -> bool:
    """Ask in a custom function's backward. torch's own references vary by release, so a probe counts them."""
    if not _unshared:
        with torch.enable_grad():
            leaf = torch.zeros((), device="cpu", requires_grad=True)
            probe: Any = _Probe
            _unshared.append(int(torch.autograd.grad(probe.apply(leaf) * 2, leaf)[0]))
    return bool(gradient._use_count() > _unshared[0])
