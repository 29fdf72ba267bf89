"""A unit on one rank, where there is nothing to gather or reduce and the process group may be a stand-in."""

import functools
from collections.abc import Sequence

import torch

from fs_compat._engines.protocol import Body, Root, Settings
from fs_compat._engines.swap import Swap
from fs_compat._shards.bundle import Bundle


@functools.cache
def _copy_streams(device: torch.device) -> tuple[torch.Stream, torch.Stream]:
    """To the GPU and back. All units share them, because torch keeps free memory apart for each stream."""
    return torch.Stream(device), torch.Stream(device)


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
        self._downloads: list[tuple[Swap, torch.Tensor]] = []
        self._filled, self._in_backward = True, False
        self.free()

    @staticmethod
    def root_of(engines: Sequence["Single"]) -> Root:
        return lambda body: body()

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
        self._in_backward = False
        self.stop()
        self.free()
        self._collect(self._settings.divisor)

    def finish(self) -> None:
        if self._downloads:
            _copy_streams(self._settings.device)[1].synchronize()
        for swap, gradient in [*self._gradients.items(), *self._downloads]:
            swap.add_gradient(gradient)
        self._gradients, self._downloads = {}, []

    def _collect(self, divisor: float) -> None:
        for swap in self._copies:
            if (gradient := swap.take_gradient()) is None:
                continue
            gradient = gradient.to(swap.local.dtype)
            if divisor != 1:
                gradient = gradient / divisor
            if self._settings.offload:
                self._downloads.append((swap, self._download(gradient)))
            elif swap in self._gradients:
                self._gradients[swap].add_(gradient)
            else:
                self._gradients[swap] = gradient

    def _download(self, gradient: torch.Tensor) -> torch.Tensor:
        stream = _copy_streams(self._settings.device)[1]
        stream.wait_stream(torch.accelerator.current_stream(stream.device))
        gradient.record_stream(stream)
        with stream:
            return gradient.to("cpu", non_blocking=True)

    def _show(self) -> None:
        if not self._filled:
            self._filled = True
            if self._settings.offload:
                self._upload()
            else:
                self._fill()
        for swap in self._copies:
            swap.show()

    def _fill(self) -> None:
        for swap, copy in self._copies.items():
            copy.untyped_storage().resize_(copy.nbytes)
            copy.copy_(swap.local, non_blocking=True)

    def _upload(self) -> None:
        """On a stream of its own, so that it overlaps the work of the units before."""
        stream = _copy_streams(self._settings.device)[0]
        with stream:
            self._fill()
        computing = torch.accelerator.current_stream(stream.device)
        computing.wait_stream(stream)
        for copy in self._copies.values():
            copy.record_stream(computing)

    def free(self) -> None:
        for copy in self._copies.values():
            copy.untyped_storage().resize_(0)  # The graph may still refer to the tensor.
        self._filled = False

    def stop(self) -> None:
        for swap in self._copies:
            swap.hide()
