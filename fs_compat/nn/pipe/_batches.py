"""What flows through a Pipe: one tensor or a tuple of them, cut into micro-batches and joined again."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

Tensors = tuple[torch.Tensor, ...]
TensorOrTensors = torch.Tensor | Tensors


class Batch(NamedTuple):
    tensors: Tensors
    is_tuple: bool

    @classmethod
    def of(cls, value: object, role: str) -> "Batch":
        """`role` names the value in an error."""
        if isinstance(value, torch.Tensor):
            return cls((value,), is_tuple=False)
        rule = f"{role} must be a tensor or a flat tuple of tensors"
        if not isinstance(value, tuple):
            raise TypeError(f"{rule}, not {type(value).__name__}.")
        for position, item in enumerate(value):
            if not isinstance(item, torch.Tensor):
                raise TypeError(f"{rule}, but item {position} is {type(item).__name__}.")
        return cls(tuple(value), is_tuple=True)

    @property
    def value(self) -> TensorOrTensors:
        return self.tensors if self.is_tuple else self.tensors[0]

    def holding(self, tensors: Sequence[torch.Tensor]) -> "Batch":
        return Batch(tuple(tensors), self.is_tuple)

    def detached(self) -> "Batch":
        """The same values, as the leaves of a new graph."""
        return self.holding([tensor.detach().requires_grad_(tensor.requires_grad) for tensor in self.tensors])

    def through(self, module: nn.Module) -> "Batch":
        output = module(self.value)
        if isinstance(output, list):  # fairscale took one from a layer, though not from the caller.
            output = tuple(output)
        last = module[-1] if isinstance(module, nn.Sequential) and len(module) else module
        return Batch.of(output, f"The output of {type(last).__name__}, where a partition ends,")


def split(batch: Batch, chunks: int) -> list[Batch]:
    """`chunks` micro-batches, or fewer where `Tensor.chunk` gives fewer."""
    pieces = [tensor.chunk(chunks) for tensor in batch.tensors]
    if len({len(piece) for piece in pieces}) != 1:
        sizes = [len(tensor) for tensor in batch.tensors]
        raise ValueError(
            f"Pipe cuts each input along its first dimension, and the sizes {sizes} do not give one number of"
            f" micro-batches with chunks={chunks}. (fairscale dropped the rows that were left over.)"
        )
    return [batch.holding(tensors) for tensors in zip(*pieces, strict=True)]


def join(batches: Sequence[Batch]) -> Batch:
    columns = zip(*(batch.tensors for batch in batches), strict=True)
    return batches[0].holding([torch.cat(column) for column in columns])
