"""Let the user's own parameter show the unsharded weight while its unit runs, as fairscale and FSDP1 do.

Hooks and attributes on the parameter, and references to it that the module keeps, then work as they did.
"""

import torch
from torch import nn

# For each parameter, a stack of what it shows. A unit may share a parameter with a unit that it calls.
_showing: dict[int, dict["Swap", torch.Tensor]] = {}


class Swap:
    """Switches a parameter's `.data` between its shard and an unsharded tensor."""

    def __init__(self, parameter: nn.Parameter, unsharded: torch.Tensor | None = None) -> None:
        self.parameter = parameter
        self.shard = parameter.data
        self.unsharded = unsharded
        self._is_shown = False

    def show_unsharded(self) -> None:
        if self.unsharded is None or self._is_shown:
            return
        self._is_shown = True
        _showing.setdefault(id(self.parameter), {})[self] = self.unsharded
        self.parameter.data = self.unsharded

    def show_shard(self) -> None:
        """If another unit is still using the parameter, it shows that unit's tensor instead."""
        if not self._is_shown:
            return
        self._is_shown = False
        stack = _showing[id(self.parameter)]
        del stack[self]
        if stack:
            self.parameter.data = next(reversed(stack.values()))
        else:
            del _showing[id(self.parameter)]
            self.parameter.data = self.shard

    def take_gradient(self) -> torch.Tensor | None:
        gradient = self.parameter.grad
        self.parameter.grad = None
        return gradient

    def add_gradient(self, gradient: torch.Tensor) -> None:
        if self.parameter.grad is None:
            self.parameter.grad = gradient
        else:
            self.parameter.grad.add_(gradient)
