"""A unit on one rank, where there is nothing to gather or reduce and the process group may be a stand-in."""

from collections.abc import Sequence

import torch

from fs_compat._engines.protocol import Body, Settings
from fs_compat._engines.swap import Swap
from fs_compat._shards.bundle import Bundle


class Single:
    """Computes on the parameters as they are, or on copies if another dtype, device or scale is asked for."""

    def __init__(self, bundles: Sequence[Bundle], settings: Settings) -> None:
        self._settings = settings
        needs_copies = settings.compute_dtype or settings.offload or settings.divisor != 1
        self._copies = {
            Swap(bundle.parameter): torch.empty_like(
                bundle.parameter, dtype=settings.compute_dtype, device=settings.device
            )
            for bundle in (bundles if needs_copies else ())
        }
        for swap, copy in self._copies.items():
            swap.whole = copy
        self._gradients: dict[Swap, torch.Tensor] = {}
        self._filled, self._in_backward = True, False
        self.free()

    def lead(self, inner: Sequence[object]) -> None:
        pass

    def forward(self, body: Body) -> None:
        self._show()
        body()
        if not self._in_backward:
            self.stop()
            if self._settings.reshard:
                self.free()

    def set_sync(self, sync: bool) -> None:
        pass

    def begin_backward(self) -> None:
        if not self._in_backward:
            self._in_backward = True
            self._collect(1)
            self._show()

    def end_backward(self) -> None:
        self._collect(self._settings.divisor)
        self._in_backward = False
        self.stop()
        self.free()

    def finish(self) -> None:
        while self._gradients:
            swap, gradient = self._gradients.popitem()
            swap.add_gradient(gradient)

    def _collect(self, divisor: float) -> None:
        for swap in self._copies:
            if (gradient := swap.take_gradient()) is not None:
                gradient = gradient.to(swap.local) if divisor == 1 else gradient.to(swap.local) / divisor
                self._gradients[swap] = self._gradients[swap].add_(gradient) if swap in self._gradients else gradient

    def _show(self) -> None:
        for swap, copy in self._copies.items():
            if not self._filled:
                copy.untyped_storage().resize_(copy.nbytes)
                copy.copy_(swap.local, non_blocking=True)
            swap.show()
        self._filled = True

    def free(self) -> None:
        for copy in self._copies.values():
            copy.untyped_storage().resize_(0)  # The graph may still refer to the tensor.
        self._filled = False

    def stop(self) -> None:
        for swap in self._copies:
            swap.hide()
