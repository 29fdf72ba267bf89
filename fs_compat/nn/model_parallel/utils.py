"""Arithmetic for splitting sizes and tensors among ranks."""

from __future__ import annotations

import torch


def ensure_divisibility(numerator: int, denominator: int) -> None:
    """Raise AssertionError unless the division is exact."""
    if denominator < 1 or numerator % denominator:
        raise AssertionError(f"{numerator} is not divisible by {denominator}.")


def divide_and_check_no_remainder(numerator: int, denominator: int) -> int:
    ensure_divisibility(numerator, denominator)
    return numerator // denominator


def split_tensor_along_last_dim(
    tensor: torch.Tensor,
    num_partitions: int,
    contiguous_split_chunks: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Return equal parts: views, unless `contiguous_split_chunks`."""
    width = divide_and_check_no_remainder(tensor.shape[-1], num_partitions)
    parts = torch.split(tensor, width, -1)
    if contiguous_split_chunks:
        return tuple(part.contiguous() for part in parts)
    return parts


class VocabUtility:
    """The token ids that a rank holds, as a half-open range."""

    @staticmethod
    def vocab_range_from_per_partition_vocab_size(
        per_partition_vocab_size: int,
        rank: int,
        world_size: int,
    ) -> tuple[int, int]:
        start = rank * per_partition_vocab_size
        return start, start + per_partition_vocab_size

    @staticmethod
    def vocab_range_from_global_vocab_size(
        global_vocab_size: int,
        rank: int,
        world_size: int,
    ) -> tuple[int, int]:
        share = divide_and_check_no_remainder(global_vocab_size, world_size)
        return rank * share, (rank + 1) * share
