"""Layers whose weights are split among the model-parallel ranks, as plain tensors of fairscale's shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fs_compat._messages import warn_once
from fs_compat.nn.model_parallel.initialize import get_model_parallel_rank, get_model_parallel_world_size
from fs_compat.nn.model_parallel.mappings import (
    copy_to_model_parallel_region,
    gather_from_model_parallel_region,
    reduce_from_model_parallel_region,
    scatter_to_model_parallel_region,
)
from fs_compat.nn.model_parallel.utils import VocabUtility as VocabUtility
from fs_compat.nn.model_parallel.utils import divide_and_check_no_remainder


def _initialize_affine_weight(
    weight: torch.Tensor,
    out_features: int,
    in_features: int,
    per_partition_size: int,
    partition_dim: int,
    init_method: Callable[[torch.Tensor], Any],
    stride: int = 1,
    return_master_weight: bool = False,
) -> torch.Tensor | None:
    """Fill `weight` with this rank's part of a whole weight.

    The start is then the same at any number of ranks. With a stride, the whole
    is that many blocks, such as queries, keys and values, each split alone.
    """
    ranks = get_model_parallel_world_size()
    if ranks == 1:
        init_method(weight)
        return weight if return_master_weight else None
    whole = torch.empty(out_features, in_features, dtype=weight.dtype)
    init_method(whole)
    block = divide_and_check_no_remainder(per_partition_size, stride)
    blocks = whole.unflatten(partition_dim, (-1, ranks, block))
    own = blocks.select(partition_dim + 1, get_model_parallel_rank())
    weight.detach().copy_(own.reshape(weight.shape))
    return whole if return_master_weight else None


def _share_of(size: int, name: str) -> int:
    ranks = get_model_parallel_world_size()
    if size % ranks:
        cause = f"{size} is not divisible by {ranks}"
        raise AssertionError(f"{name}: {cause}, the number of parallel ranks.")
    return size // ranks


def _new_parameter(*shape: int) -> nn.Parameter:
    # This constructor follows the default tensor type, not the default device.
    return nn.Parameter(torch.Tensor(*shape))


def _look_up(table: Any, rows: torch.Tensor) -> torch.Tensor:
    return nn.functional.embedding(
        rows,
        table.weight,
        table.padding_idx,
        table.max_norm,
        table.norm_type,
        table.scale_grad_by_freq,
        table.sparse,
    )


class VocabParallelEmbedding(nn.Module):
    """`nn.Embedding` in which each rank holds a range of the tokens."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        init_method: Callable[[torch.Tensor], Any] = nn.init.xavier_normal_,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.sparse = padding_idx, sparse
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq = scale_grad_by_freq
        rows = _share_of(num_embeddings, "num_embeddings")
        self.num_embeddings_per_partition = rows
        self.vocab_start_index = rows * get_model_parallel_rank()
        self.vocab_end_index = self.vocab_start_index + rows
        if padding_idx is not None and rows < num_embeddings:
            warn_once(
                "VocabParallelEmbedding takes padding_idx as a row of each"
                " rank's own part, so one token per rank is never trained. To"
                " avoid that, leave it out and mask the padding yourself."
            )
        self.weight = _new_parameter(rows, embedding_dim)
        whole = num_embeddings, embedding_dim
        _initialize_affine_weight(self.weight, *whole, rows, 0, init_method)

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        start, end = self.vocab_start_index, self.vocab_end_index
        elsewhere = (input_ < start) | (input_ >= end)
        vectors = _look_up(self, (input_ - start).masked_fill_(elsewhere, 0))
        vectors.masked_fill_(elsewhere.unsqueeze(-1), 0)
        return reduce_from_model_parallel_region(vectors)


class ParallelEmbedding(nn.Module):
    """`nn.Embedding` in which each rank holds a range of the features."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        init_method: Callable[[torch.Tensor], Any] = nn.init.xavier_normal_,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.sparse = padding_idx, sparse
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq = scale_grad_by_freq
        if max_norm is not None:
            warn_once(
                "ParallelEmbedding applies max_norm with norm_type. fairscale"
                " used scale_grad_by_freq in its place, so results will differ"
                " from a run there."
            )
        columns = _share_of(embedding_dim, "embedding_dim")
        self.embedding_dim_per_partition = columns
        self.weight = _new_parameter(num_embeddings, columns)
        whole = num_embeddings, embedding_dim
        _initialize_affine_weight(self.weight, *whole, columns, 1, init_method)

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        return gather_from_model_parallel_region(_look_up(self, input_))


class _ParallelLinear(nn.Module):
    """What the column and the row layer share."""

    in_features: int
    out_features: int
    bias: nn.Parameter | None

    def _create_weights(
        self,
        shape: tuple[int, int],
        partition_dim: int,
        bias: bool,
        init_method: Callable[[torch.Tensor], Any],
        stride: int,
        keep_master_weight: bool,
    ) -> None:
        self.weight = _new_parameter(*shape)
        self.register_parameter("bias", None)
        if bias:
            self.bias = _new_parameter(shape[0])
            nn.init.zeros_(self.bias)
        self.master_weight = _initialize_affine_weight(
            self.weight,
            self.out_features,
            self.in_features,
            shape[partition_dim],
            partition_dim,
            init_method,
            stride,
            keep_master_weight,
        )


class ColumnParallelLinear(_ParallelLinear):
    """`nn.Linear` in which each rank computes a range of the outputs.

    With `gather_output`, every rank gets them all.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: Callable[[torch.Tensor], Any] = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.gather_output = gather_output
        rows = _share_of(out_features, "out_features")
        self.output_size_per_partition = rows
        options = bias, init_method, stride, keep_master_weight_for_test
        self._create_weights((rows, in_features), 0, *options)

    def get_master_weight(self) -> torch.Tensor:
        """Gather the whole weight. Call it on every rank."""
        return gather_from_model_parallel_region(self.weight.detach().T).T

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        input_ = copy_to_model_parallel_region(input_)
        part = nn.functional.linear(input_, self.weight, self.bias)
        if self.gather_output:
            return gather_from_model_parallel_region(part)
        return part


class RowParallelLinear(_ParallelLinear):
    """`nn.Linear` in which each rank reads a range of the inputs.

    With `input_is_parallel`, it is given only those.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: Callable[[torch.Tensor], Any] = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.input_is_parallel = input_is_parallel
        columns = _share_of(in_features, "in_features")
        self.input_size_per_partition = columns
        options = bias, init_method, stride, keep_master_weight_for_test
        self._create_weights((out_features, columns), 1, *options)

    def get_master_weight(self) -> torch.Tensor:
        """Gather the whole weight. Call it on every rank."""
        return gather_from_model_parallel_region(self.weight.detach())

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        if not self.input_is_parallel:
            input_ = scatter_to_model_parallel_region(input_)
        part = nn.functional.linear(input_, self.weight)
        total = reduce_from_model_parallel_region(part)
        return total if self.bias is None else total + self.bias
