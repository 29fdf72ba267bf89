"""What a unit asks of an engine."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

# Runs the user's module, and returns the outputs at which its backward starts.
Body = Callable[[], tuple[torch.Tensor, ...]]
# See [Note: torch's root].
Root = Callable[[Body], object]


@dataclasses.dataclass(frozen=True)
class Settings:
    engine: str
    group: dist.ProcessGroup | None  # None on one rank.
    world_size: int
    device: torch.device
    flat: bool
    reshard_after_forward: bool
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

    During a forward or a backward, each parameter's `.data` is the unsharded tensor. In between it is the shard.
    """

    @staticmethod
    def root_of(engines: Sequence[Any]) -> Root:
        """Put these engines, which are of this class and on one device, under a root. Called once for each engine."""

    def forward(self, body: Body) -> None:
        """Unshard, call `body`, and reshard if the settings say so."""

    def set_sync(self, sync: bool) -> None:
        """Say whether backward passes reduce gradients, or keep them whole."""

    def begin_backward(self) -> None:
        """An output's gradient is ready. May be repeated."""

    def end_backward(self) -> None:
        """The backward of one call is over: reduce and reshard. May be repeated."""

    def finish(self) -> None:
        """The whole pass, with torch's own last step, is over: leave the gradients on the shards."""

    def reshard(self) -> None:
        """Free the unsharded tensors."""

    def stop(self) -> None:
        """Leave the shards as they were found."""


class StandIn(nn.Module):
    """See [Note: the stand-in module]."""

    def __init__(self, wholes: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.names = [f"whole_{index}" for index in range(len(wholes))]
        for name, whole in zip(self.names, wholes, strict=True):
            self.register_parameter(name, nn.Parameter(whole))

    def forward(self, body: Body) -> tuple[torch.Tensor, ...]:
        return body()
