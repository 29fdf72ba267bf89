"""A tensor that lies in several others, so that it can be cut and written without ever being assembled."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

BLOCK_BYTES = 1 << 20  # small enough to stay in the processor's cache


@dataclass(frozen=True)
class _Deferred:
    """A run of elements in blocks of one length, each of which is made only when it is read."""

    make_block: Callable[[int], torch.Tensor]
    block_length: int
    span: range

    def numel(self) -> int:
        return len(self.span)

    def __getitem__(self, window: slice) -> "_Deferred":
        return replace(self, span=self.span[window])

    def blocks(self) -> Iterator[torch.Tensor]:
        start = self.span.start
        while start < self.span.stop:
            index, skipped = divmod(start, self.block_length)
            yield self.make_block(index).detach().reshape(-1)[skipped : skipped + self.span.stop - start]
            start += self.block_length - skipped


@dataclass(frozen=True, eq=False)
class Pieces:
    """Two are equal, and hash alike, only if they are one object. That is how tied names are known."""

    parts: tuple[torch.Tensor | _Deferred, ...]  # each 1-D
    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Pieces":
        if tensor.dim() > 1 and not tensor.is_contiguous():  # Flattening it would copy it whole.
            return Pieces.by_rows(lambda start, stop: tensor[start:stop], tuple(tensor.shape), tensor.dtype)
        flat = tensor
        if tensor.dim() != 1 or tensor.requires_grad:  # Otherwise spare the memory of one more tensor object.
            flat = tensor.detach().reshape(-1)
        return Pieces((flat,), tuple(tensor.shape), tensor.dtype)

    @staticmethod
    def by_rows(read: Callable[[int, int], torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> "Pieces":
        """A tensor whose rows `read(start, stop)` makes, a few at a time."""
        width = math.prod(shape[1:])
        step = max(1, BLOCK_BYTES // max(1, width * dtype.itemsize))

        def make_block(index: int) -> torch.Tensor:
            return read(index * step, min((index + 1) * step, shape[0]))

        return Pieces((_Deferred(make_block, step * width, range(math.prod(shape))),), shape, dtype)

    @staticmethod
    def across(shard_of: Callable[[int], torch.Tensor], ranks: int) -> "Pieces":
        """One 1-D tensor of every rank's shard. They are of one size, and none is held."""
        first = shard_of(0)
        numel = first.numel() * ranks
        return Pieces((_Deferred(shard_of, first.numel(), range(numel)),), (numel,), first.dtype)

    @staticmethod
    def chain(items: Sequence["Pieces"]) -> "Pieces":
        """One 1-D tensor of all the items' elements."""
        parts: list[torch.Tensor | _Deferred] = []
        numel = 0
        for item in items:
            parts += item.parts
            numel += item.numel
        return Pieces(tuple(parts), (numel,), items[0].dtype)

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
                is_covered = start <= 0 and length <= stop
                parts.append(part if is_covered else part[max(start, 0) : stop])
            start, stop = start - length, stop - length
        return Pieces(tuple(parts), shape, self.dtype)

    def split(self, shapes: Iterable[tuple[int, ...]]) -> list["Pieces"]:
        items, start = [], 0
        for shape in shapes:
            items.append(self.cut(start, shape))
            start += items[-1].numel
        return items

    def blocks(self) -> Iterator[torch.Tensor]:
        """The elements in order, as 1-D tensors."""
        for part in self.parts:
            if isinstance(part, _Deferred):
                yield from part.blocks()
            else:
                yield part

    def assemble(self) -> torch.Tensor:
        """A new tensor with storage of its own."""
        blocks = list(self.blocks())
        if not blocks:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.cat(blocks).view(self.shape)

    def rows(self, start: int, stop: int) -> torch.Tensor:
        """A view where they lie together, and otherwise a copy."""
        shape = (stop - start, *self.shape[1:])
        blocks = list(self.cut(start * math.prod(shape[1:]), shape).blocks())
        if len(blocks) == 1:
            return blocks[0].reshape(shape)
        return torch.cat(blocks).reshape(shape)

    def equals(self, other: "Pieces") -> bool:
        """Bit for bit."""
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        step = BLOCK_BYTES // self.dtype.itemsize
        for start in range(0, self.numel, step):
            shape = (min(step, self.numel - start),)
            if not same_bits(self.cut(start, shape).assemble(), other.cut(start, shape).assemble()):
                return False
        return True


def as_pieces(value: object) -> object:
    """`Pieces` for a tensor whose bytes can be written as they lie. Anything else stays as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_quantized or value.is_meta:
        return value
    return Pieces.of(value)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike `torch.equal`, true of NaNs too, and quick to say no."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    left, right = _bytes_of(first), _bytes_of(second)
    step = 1 << 16
    for start in range(0, len(left), step):
        if not torch.equal(left[start : start + step], right[start : start + step].to(left.device)):
            return False
    return True


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8)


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
