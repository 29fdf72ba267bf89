"""A unit on one rank, where there is nothing to gather or reduce and the process group may be a stand-in."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fs_compat._engines.protocol import Body, Root, Settings
from fs_compat._engines.swap import Swap
from fs_compat._shards.bundle import Bundle


class _CopyStreams(NamedTuple):
    upload: torch.Stream
    download: torch.Stream


@functools.cache
def _copy_streams(device: torch.device) -> _CopyStreams:
    """All units share them, because torch keeps free memory apart for each stream."""
    return _CopyStreams(torch.Stream(device), torch.Stream(device))


class Single:
    """Computes on the parameters as they are, or on copies if another dtype, device or scale is asked for."""

    def __init__(self, bundles: Sequence[Bundle], settings: Settings) -> None:
        self._settings = settings
        self._copies: dict[Swap, torch.Tensor] = {}
        if settings.compute_dtype or settings.offload or settings.divisor != 1:
            for bundle in bundles:
                copy = torch.empty_like(bundle.parameter, dtype=settings.compute_dtype, device=settings.device)
                self._copies[Swap(bundle.parameter, copy)] = copy
        # Until the pass is over, gradients in the shards' dtype and place wait here, out of autograd's way.
        self._gradients: dict[Swap, torch.Tensor] = {}
        self._downloads: list[tuple[Swap, torch.Tensor]] = []
        self._in_backward = False
        self._is_filled = False
        self.reshard()

    @staticmethod
    def root_of(engines: Sequence["Single"]) -> Root:
        return lambda body: body()

    def forward(self, body: Body) -> None:
        self._unshard()
        body()
        if self._in_backward:  # A checkpoint is recomputing the unit, whose backward goes on.
            return
        self._show_shards()
        if self._settings.reshard_after_forward:
            self.reshard()

    def set_sync(self, sync: bool) -> None:
        pass

    def begin_backward(self) -> None:
        if self._in_backward:
            return
        self._in_backward = True
        self._collect_gradients(divisor=1)  # Those of an earlier pass, which has divided them.
        self._unshard()

    def end_backward(self) -> None:
        self._in_backward = False
        self._show_shards()
        self.reshard()
        self._collect_gradients(self._settings.divisor)

    def finish(self) -> None:
        if self._downloads:
            _copy_streams(self._settings.device).download.synchronize()
        for swap, gradient in [*self._gradients.items(), *self._downloads]:
            swap.add_gradient(gradient)
        self._gradients.clear()
        self._downloads.clear()

    def reshard(self) -> None:
        for copy in self._copies.values():
            copy.untyped_storage().resize_(0)  # The graph may still refer to the tensor.
        self._is_filled = False

    def stop(self) -> None:
        self._show_shards()

    def _show_shards(self) -> None:
        for swap in self._copies:
            swap.show_shard()

    def _unshard(self) -> None:
        if not self._is_filled:
            self._is_filled = True
            if self._settings.offload:
                self._upload()
            else:
                self._fill()
        for swap in self._copies:
            swap.show_unsharded()

    def _fill(self) -> None:
        for swap, copy in self._copies.items():
            copy.untyped_storage().resize_(copy.nbytes)
            copy.copy_(swap.shard, non_blocking=True)

    def _upload(self) -> None:
        """On a stream of its own, so that it overlaps the work of the units before."""
        stream = _copy_streams(self._settings.device).upload
        with stream:
            self._fill()
        computing = torch.accelerator.current_stream(stream.device)
        computing.wait_stream(stream)
        for copy in self._copies.values():
            copy.record_stream(computing)  # Or the next upload could take its memory while it is in use.

    def _collect_gradients(self, divisor: float) -> None:
        for swap in self._copies:
            gradient = swap.take_gradient()
            if gradient is None:
                continue
            gradient = gradient.to(swap.shard.dtype)
            if divisor != 1:
                gradient = gradient / divisor
            if self._settings.offload:
                self._downloads.append((swap, self._download(gradient)))
            elif swap in self._gradients:
                self._gradients[swap].add_(gradient)
            else:
                self._gradients[swap] = gradient

    def _download(self, gradient: torch.Tensor) -> torch.Tensor:
        stream = _copy_streams(self._settings.device).download
        stream.wait_stream(torch.accelerator.current_stream(stream.device))
        gradient.record_stream(stream)
        with stream:
            return gradient.to("cpu", non_blocking=True)
