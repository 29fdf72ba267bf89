"""What a unit asks of an engine."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import nn

# Runs the user's module, and returns the outputs at which its backward starts.
Body = Callable[[], tuple[torch.Tensor, ...]]


@dataclasses.dataclass(frozen=True)
class Settings:
    engine: str
    group: Any
    world_size: int
    device: torch.device
    flat: bool
    reshard: bool
    offload: bool  # False when the device is the CPU.
    compute_dtype: torch.dtype | None  # None for the parameters' own.
    reduce_dtype: torch.dtype | None
    predivide: float
    postdivide: float

    @property
    def divisor(self) -> float:
        """fairscale ignores a factor below one."""
        return max(self.predivide, 1) * max(self.postdivide, 1)


class Engine(Protocol):
    """Built from a unit's bundles and its `Settings`.

    During a forward or a backward, each parameter's `.data` is the gathered tensor. In between it is the shard.
    """

    def lead(self, inner: Sequence["Engine"]) -> None:
        """Become the root of these engines, which are of the same class. Called once, or never on those led."""

    def forward(self, body: Body) -> None:
        """Gather, call `body`, and free if the settings say so."""

    def set_sync(self, sync: bool) -> None:
        """Say whether backward passes reduce gradients, or keep them whole."""

    def begin_backward(self) -> None:
        """An output's gradient is ready. May be repeated."""

    def end_backward(self) -> None:
        """The backward of one call is over: reduce and free. May be repeated."""

    def finish(self) -> None:
        """The whole pass, with torch's own last step, is over: leave the gradients on the shards."""

    def free(self) -> None:
        """Drop the gathered tensors."""

    def stop(self) -> None:
        """Leave the shards as they were found."""


class StandIn(nn.Module):
    """See [Note: the stand-in module]."""

    def __init__(self, shards: Sequence[torch.Tensor], world_size: int, device: torch.device | str) -> None:
        super().__init__()
        self.names = [f"whole_{index}" for index in range(len(shards))]
        for name, shard in zip(self.names, shards, strict=True):
            whole = torch.empty(shard.numel() * world_size, dtype=shard.dtype, device=device)
            self.register_parameter(name, nn.Parameter(whole))

    def forward(self, body: Body) -> tuple[torch.Tensor, ...]:
        return body()
