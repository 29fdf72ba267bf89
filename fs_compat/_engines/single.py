"""A unit on one rank, where there is nothing to gather or reduce and the process group may be a stand-in."""

from collections.abc import Sequence

import torch
from torch import nn

from fs_compat._engines.protocol import Body, Settings


class Single:
    """Computes on the parameters themselves, or on copies if another dtype, device or scale is asked for."""

    def __init__(self, shards: Sequence[nn.Parameter], settings: Settings) -> None:
        self._shards, self._settings = shards, settings
        self._copies: list[nn.Parameter] = []
        if settings.compute_dtype or settings.offload or settings.divisor != 1:
            self._copies = [
                nn.Parameter(torch.empty_like(shard, dtype=settings.compute_dtype, device=settings.device))
                for shard in shards
            ]
        self._filled, self._in_backward = True, False
        self.free()

    def lead(self, inner: Sequence[object]) -> None:
        pass

    def forward(self, body: Body) -> None:
        self._fill()
        for copy, shard in zip(self._copies, self._shards, strict=False):
            copy.requires_grad_(shard.requires_grad)
        body(self._copies or self._shards)
        if self._settings.reshard and not self._in_backward:
            self.free()

    def set_sync(self, sync: bool) -> None:
        pass

    def begin_backward(self) -> None:
        self._in_backward = True
        self._fill()

    @torch.no_grad()
    def end_backward(self) -> None:
        for copy, shard in zip(self._copies, self._shards, strict=False):
            if copy.grad is not None:
                gradient, copy.grad = copy.grad.to(shard), None
                if self._settings.divisor != 1:
                    gradient /= self._settings.divisor
                shard.grad = gradient if shard.grad is None else shard.grad.add_(gradient)
        self._in_backward = False
        self.free()

    def finish(self) -> None:
        pass

    def _fill(self) -> None:
        if not self._filled:
            for copy, shard in zip(self._copies, self._shards, strict=False):
                copy.untyped_storage().resize_(copy.nbytes)
                copy.data.copy_(shard.data, non_blocking=True)  # Through `.data`, autograd sees no change.
            self._filled = True

    def free(self) -> None:
        if self._filled:
            for copy in self._copies:
                copy.untyped_storage().resize_(0)  # The graph still refers to the tensor.
            self._filled = False

    def stop(self) -> None:
        pass
