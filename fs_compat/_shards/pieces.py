"""A tensor that lies in several others, so that it can be cut and written without ever being assembled."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Pieces:
    parts: tuple[torch.Tensor, ...]  # each 1-D
    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Pieces":
        flat = tensor if tensor.dim() == 1 and not tensor.requires_grad else tensor.detach().reshape(-1)
        return Pieces((flat,), tuple(tensor.shape), tensor.dtype)

    @staticmethod
    def chain(items: Sequence["Pieces"]) -> "Pieces":
        """One 1-D tensor of all the items' elements."""
        parts = tuple(part for item in items for part in item.parts)
        return Pieces(parts, (sum(item.numel for item in items),), items[0].dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def cut(self, start: int, shape: tuple[int, ...]) -> "Pieces":
        """The elements from `start` on that fill `shape`."""
        parts, stop = [], start + math.prod(shape)
        for part in self.parts:
            if stop <= 0:
                break
            length = part.numel()
            if start < length:
                parts.append(part if start <= 0 and length <= stop else part[max(start, 0) : stop])
            start, stop = start - length, stop - length
        return Pieces(tuple(parts), shape, self.dtype)

    def split(self, shapes: Iterable[tuple[int, ...]]) -> list["Pieces"]:
        items, start = [], 0
        for shape in shapes:
            items.append(self.cut(start, shape))
            start += items[-1].numel
        return items

    def assemble(self) -> torch.Tensor:
        """A new tensor with storage of its own."""
        return torch.cat(self.parts).view(self.shape) if self.parts else torch.empty(self.shape, dtype=self.dtype)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike `torch.equal`, true of NaNs too, and quick to say no."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    left, right = (tensor.detach().reshape(-1).contiguous().view(torch.uint8) for tensor in (first, second))
    block = 1 << 16
    return all(
        torch.equal(left[at : at + block], right[at : at + block].to(left.device)) for at in range(0, len(left), block)
    )


def same_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.numel() > 0 and first.data_ptr() == second.data_ptr() and first.shape == second.shape


def fingerprint(tensor: torch.Tensor) -> bytes:
    """Equal for tensors with the same bits, and seldom for others. It reads only a few elements."""
    flat = tensor.detach().reshape(-1)
    return bytes(torch.cat([flat[:16], flat[-16:]]).view(torch.uint8).tolist())


def looks_constant(tensor: torch.Tensor) -> bool:
    """Like a freshly made bias, which says nothing when it equals another tensor."""
    sample = tensor.detach().reshape(-1)[:4096]
    return bool((sample == sample[:1]).all())
