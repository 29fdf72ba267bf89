"""`Pipe`: an `nn.Sequential` cut into partitions on several devices, which work on different micro-batches at once."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import nn

from fs_compat.nn._exports import lazy_exports
from fs_compat.nn.pipe import _batches, _handover, _schedule
from fs_compat.nn.pipe._batches import Batch, TensorOrTensors
from fs_compat.nn.pipe.batchnorm import DeferredBatchNorm

__all__ = ["Pipe"]

Device = torch.device | int | str
Devices = Iterable[Device]
Tensors = _batches.Tensors

MOVING_DENIED = TypeError("A Pipe cannot be moved: each partition stays on the device that `devices` gave it.")


class BalanceError(ValueError):
    """A balance does not fit the module."""


class Pipe(nn.Module):
    """Run `module` as a pipeline. The input belongs on `devices[0]`, and the output is on `devices[-1]`.

    Args:
        module: Each layer takes and returns a tensor or a tuple of tensors.
        balance: How many layers each partition gets.
        devices: Where each partition goes. By default, one on each GPU.
        chunks: Into how many micro-batches a batch is cut, along its first dimension.
        checkpoint: Which micro-batches are recomputed during backward: "always", "except_last" or "never".
        deferred_batch_norm: Let BatchNorm's running statistics move once a batch, and not once a micro-batch.
    """

    balance: list[int] = []  # noqa: RUF012  fairscale's class has these, and `__init__` replaces them.
    devices: list[torch.device] = []  # noqa: RUF012
    chunks: int = 1
    checkpoint: str = "except_last"

    def __init__(
        self,
        module: nn.Sequential,
        balance: Iterable[int] | None = None,
        *,
        devices: Devices | None = None,
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.chunks, self.checkpoint = int(chunks), str(checkpoint)
        checkpoints = {"always": self.chunks, "except_last": self.chunks - 1, "never": 0}
        if balance is None:
            raise ValueError(recommend_auto_balance("Pipe needs `balance`, the number of layers in each partition."))
        if self.chunks < 1:
            raise ValueError(f"`chunks` must be at least 1, not {chunks}.")
        if self.checkpoint not in checkpoints:
            raise ValueError(f"`checkpoint` must be one of {list(checkpoints)}, not {checkpoint!r}.")
        self._checkpoints = checkpoints[self.checkpoint]
        verify_module(module)
        _refuse_skip_connections(module)

        if deferred_batch_norm:
            module = DeferredBatchNorm.convert_deferred_batch_norm(module, self.chunks)
        if devices is None:
            devices = range(torch.cuda.device_count())
        try:
            self.partitions, self.balance, self.devices = split_module(module, balance, [*map(torch.device, devices)])
        except BalanceError as error:
            raise ValueError(recommend_auto_balance(str(error))) from None
        verify_splitting(module, self.partitions, self.balance, self.devices)

    def forward(self, input: TensorOrTensors) -> TensorOrTensors:
        batch = Batch.of(input, "The input of a Pipe")
        if not self.partitions:
            return input
        batches = _batches.split(batch, self.chunks)
        _schedule.run(self.partitions, self.devices, batches, self._checkpoints if self.partitions[0].training else 0)
        output = _batches.join(batches)
        if len(batches) > 1 and len(self.partitions) > 1:
            # fairscale ordered its backward by the first output, so weight decay reached what only that depends on.
            output = _handover.tie_to_first(output)
        return output.value

    def __iter__(self) -> Iterator[nn.Module]:
        return itertools.chain.from_iterable(self.partitions)

    def __len__(self) -> int:
        return sum(map(len, self.partitions))

    def __getitem__(self, index: int) -> nn.Module:
        return list(itertools.chain.from_iterable(self.partitions))[index]

    def cuda(self, device: Device | None = None) -> NoReturn:
        _refuse_to_move()

    def cpu(self) -> NoReturn:
        _refuse_to_move()

    def to(self, *args: Any, **kwargs: Any) -> "Pipe":
        """Change the dtype or the memory format. A device, or a tensor that stands for one, is refused."""
        if kwargs.keys() & {"device", "tensor"} or (args and isinstance(args[0], Device | torch.Tensor)):
            _refuse_to_move()
        return super().to(*args, **kwargs)


def recommend_auto_balance(message: str) -> str:
    """Add to an error's text where to get a balance."""
    return f"{message} balance_by_time and balance_by_size, in fs_compat.nn.pipe.balance, can choose one."


def verify_module(module: nn.Sequential) -> None:
    """Raise unless `module` is an `nn.Sequential` of distinct layers."""
    if not isinstance(module, nn.Sequential):
        raise TypeError(f"Pipe can only cut an nn.Sequential into partitions, not {type(module).__name__}.")
    positions: dict[int, int] = {}
    for position, layer in enumerate(module):
        first = positions.setdefault(id(layer), position)
        if first != position:
            raise ValueError(f"Layers {first} and {position} are the same {type(layer).__name__}. Pipe needs two.")


def split_module(
    module: nn.Sequential, balance: Iterable[int], devices: list[torch.device]
) -> tuple[Sequence[nn.Sequential], list[int], list[torch.device]]:
    """Return an `nn.ModuleList` of partitions on their devices, the balance, and `devices` less the unused ones."""
    balance = list(balance)
    if sum(balance) != len(module):
        raise BalanceError(f"The balance {balance} adds up to {sum(balance)}, but the module has {len(module)} layers.")
    if min(balance, default=1) <= 0:
        raise BalanceError(f"The balance {balance} leaves a partition without layers.")
    if any(size != int(size) for size in balance):
        raise BalanceError(f"The balance {balance} must count whole layers.")
    if len(devices) < len(balance):
        raise IndexError(
            f"The balance {balance} needs {len(balance)} devices, but there are {len(devices)}. `devices` defaults to"
            " the GPUs, and may name a device more than once, 'cpu' included."
        )
    del devices[len(balance) :]
    layers = module.named_children()  # They keep their names, which are part of the state dict's keys.
    partitions = nn.ModuleList()
    for size, device in zip(balance, devices, strict=True):
        partitions.append(nn.Sequential(collections.OrderedDict(itertools.islice(layers, int(size)))).to(device))
    return cast(Sequence[nn.Sequential], partitions), balance, devices


def verify_splitting(
    module: nn.Sequential, partitions: Sequence[nn.Sequential], balance: Iterable[int], devices: list[torch.device]
) -> None:
    """Raise if partitions on different devices share a parameter."""
    first_uses: dict[int, tuple[str, torch.device]] = {}
    for partition, device in zip(partitions, devices, strict=False):
        for name, parameter in partition.named_parameters():
            first_name, first_device = first_uses.setdefault(id(parameter), (name, device))
            if first_device != device:
                raise ValueError(
                    f"{first_name} and {name} are one parameter, which cannot be on both {first_device} and {device}."
                    " Give their partitions the same device."
                )


def _refuse_skip_connections(module: nn.Sequential) -> None:
    for name, layer in module.named_modules():
        if hasattr(type(layer), "stashable_names"):  # What @skippable gives a class.
            raise NotImplementedError(
                f"Layer {name} ({type(layer).__name__}) is @skippable, which fs_compat's Pipe does not support. Pass"
                " the skipped tensor from layer to layer in a tuple, or keep importing Pipe from fairscale."
            )


def _refuse_to_move() -> NoReturn:
    raise TypeError(*MOVING_DENIED.args)  # One exception raised again and again would keep every caller's frame alive.


__getattr__, __dir__ = lazy_exports(__name__)
