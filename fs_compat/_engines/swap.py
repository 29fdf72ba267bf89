"""Let the user's own parameter show the gathered weight while its unit runs, as fairscale and FSDP1 do.

Hooks and attributes on the parameter, and references to it that the module keeps, then work as they did.
"""

import torch
from torch import nn

# By parameter, since a unit may share one with a unit that it calls.
_showing: dict[int, list["Swap"]] = {}


class Swap:
    def __init__(self, parameter: nn.Parameter) -> None:
        self.parameter = parameter
        self.local = parameter.data
        self.whole: torch.Tensor | None = None
        self._shown = False

    def show(self) -> None:
        if self.whole is not None and not self._shown:
            self._shown = True
            _showing.setdefault(id(self.parameter), []).append(self)
            self.parameter.data = self.whole

    def hide(self) -> None:
        if self._shown:
            self._shown = False
            others = _showing[id(self.parameter)]
            others.remove(self)
            if not others:
                del _showing[id(self.parameter)]
            self.parameter.data = others[-1].whole if others else self.local  # type: ignore[assignment]

    def take_gradient(self) -> torch.Tensor | None:
        gradient, self.parameter.grad = self.parameter.grad, None
        return gradient

    def add_gradient(self, gradient: torch.Tensor) -> None:
        present = self.parameter.grad
        self.parameter.grad = gradient if present is None else present.add_(gradient)
