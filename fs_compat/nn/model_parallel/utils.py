"""Arithmetic for splitting sizes and tensors among ranks."""

import torch


def ensure_divisibility(numerator: int, denominator: int) -> None:
    """Raise AssertionError, as fairscale does, unless the division is exact."""
    if denominator < 1 or numerator % denominator:
        raise AssertionError(f"{numerator} is not divisible by {denominator}, so it cannot be split into equal parts.")


def divide_and_check_no_remainder(numerator: int, denominator: int) -> int:
    ensure_divisibility(numerator, denominator)
    return numerator // denominator


def split_tensor_along_last_dim(
    tensor: torch.Tensor, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[torch.Tensor, ...]:
    """Return equal parts: views, unless `contiguous_split_chunks`."""
    parts = tensor.split(divide_and_check_no_remainder(tensor.shape[-1], num_partitions), -1)
    return tuple(part.contiguous() if contiguous_split_chunks else part for part in parts)


class VocabUtility:
    """The token ids that a rank holds, as a half-open range."""

    @staticmethod
    def vocab_range_from_per_partition_vocab_size(
        per_partition_vocab_size: int, rank: int, world_size: int
    ) -> tuple[int, int]:
        return rank * per_partition_vocab_size, (rank + 1) * per_partition_vocab_size

    @staticmethod
    def vocab_range_from_global_vocab_size(global_vocab_size: int, rank: int, world_size: int) -> tuple[int, int]:
        share = divide_and_check_no_remainder(global_vocab_size, world_size)
        return VocabUtility.vocab_range_from_per_partition_vocab_size(share, rank, world_size)
