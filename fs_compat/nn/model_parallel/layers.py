"""Layers whose weights are split among the model-parallel ranks, as plain tensors of fairscale's shapes."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from fs_compat._messages import warn_once
from fs_compat.nn.model_parallel.initialize import get_model_parallel_rank, get_model_parallel_world_size
from fs_compat.nn.model_parallel.mappings import (
    copy_to_model_parallel_region,
    gather_from_model_parallel_region,
    reduce_from_model_parallel_region,
    scatter_to_model_parallel_region,
)
from fs_compat.nn.model_parallel.utils import VocabUtility, divide_and_check_no_remainder

_Init = Callable[[torch.Tensor], torch.Tensor]


def _initialize_affine_weight(
    weight: torch.Tensor,
    out_features: int,
    in_features: int,
    per_partition_size: int,
    partition_dim: int,
    init_method: _Init,
    stride: int = 1,
    return_master_weight: bool = False,
) -> torch.Tensor | None:
    """Fill `weight` with this rank's part of a whole weight, so that the start is the same at any number of ranks.

    With a stride the whole is that many blocks, such as queries, keys and values, and each is split on its own.
    """
    ranks = get_model_parallel_world_size()
    whole = weight if ranks == 1 else torch.empty(out_features, in_features, dtype=weight.dtype)
    init_method(whole)
    if ranks > 1:
        blocks = whole.unflatten(partition_dim, (-1, ranks, divide_and_check_no_remainder(per_partition_size, stride)))
        weight.detach().copy_(blocks.select(partition_dim + 1, get_model_parallel_rank()).reshape(weight.shape))
    return whole if return_master_weight else None


def _share_of(size: int, name: str) -> int:
    ranks = get_model_parallel_world_size()
    if size % ranks:
        raise AssertionError(f"{name}: {size} is not divisible by {ranks}, the number of model-parallel ranks.")
    return size // ranks


def _new_parameter(*shape: int) -> nn.Parameter:
    # As in fairscale, this constructor follows the default tensor type and ignores the default device.
    return nn.Parameter(torch.Tensor(*shape))


class _Embedding(nn.Module):
    weight: nn.Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        sparse: bool,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse

    def _look_up(self, rows: torch.Tensor) -> torch.Tensor:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return functional.embedding(rows, self.weight, *options)


class VocabParallelEmbedding(_Embedding):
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
        init_method: _Init = nn.init.xavier_normal_,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        rows = self.num_embeddings_per_partition = _share_of(num_embeddings, "num_embeddings")
        self.vocab_start_index, self.vocab_end_index = VocabUtility.vocab_range_from_global_vocab_size(
            num_embeddings, get_model_parallel_rank(), get_model_parallel_world_size()
        )
        if padding_idx is not None and rows < num_embeddings:
            warn_once(
                "As on fairscale, VocabParallelEmbedding takes padding_idx as a row of each rank's own part, so one"
                " token per rank is never trained. To avoid that, leave it out and mask the padding yourself."
            )
        self.weight = _new_parameter(rows, embedding_dim)
        _initialize_affine_weight(self.weight, num_embeddings, embedding_dim, rows, 0, init_method)

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        elsewhere = (input_ < self.vocab_start_index) | (input_ >= self.vocab_end_index)
        vectors = self._look_up((input_ - self.vocab_start_index).masked_fill_(elsewhere, 0))
        return reduce_from_model_parallel_region(vectors.masked_fill_(elsewhere.unsqueeze(-1), 0))


class ParallelEmbedding(_Embedding):
    """`nn.Embedding` in which each rank holds a range of every token's features."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        init_method: _Init = nn.init.xavier_normal_,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        if max_norm is not None:
            warn_once(
                "ParallelEmbedding applies max_norm with norm_type. fairscale used scale_grad_by_freq in its place,"
                " so results will differ from a run there."
            )
        columns = self.embedding_dim_per_partition = _share_of(embedding_dim, "embedding_dim")
        self.weight = _new_parameter(num_embeddings, columns)
        _initialize_affine_weight(self.weight, num_embeddings, embedding_dim, columns, 1, init_method)

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        return gather_from_model_parallel_region(self._look_up(input_))


class _Linear(nn.Module):
    bias: nn.Parameter | None

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features

    def _create(self, shape: tuple[int, int], axis: int, bias: bool, init: _Init, stride: int, keep: bool) -> None:
        self.weight = _new_parameter(*shape)
        self.register_parameter("bias", _new_parameter(shape[0]) if bias else None)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        self.master_weight = _initialize_affine_weight(
            self.weight, self.out_features, self.in_features, shape[axis], axis, init, stride, keep
        )


class ColumnParallelLinear(_Linear):
    """`nn.Linear` in which each rank computes a range of the outputs. With `gather_output` every rank gets them all."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: _Init = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__(in_features, out_features)
        self.gather_output = gather_output
        rows = self.output_size_per_partition = _share_of(out_features, "out_features")
        self._create((rows, in_features), 0, bias, init_method, stride, keep_master_weight_for_test)

    def get_master_weight(self) -> torch.Tensor:
        """Gather the whole weight. Call it on every rank."""
        return gather_from_model_parallel_region(self.weight.detach().T).T

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        part = functional.linear(copy_to_model_parallel_region(input_), self.weight, self.bias)
        return gather_from_model_parallel_region(part) if self.gather_output else part


class RowParallelLinear(_Linear):
    """`nn.Linear` in which each rank reads a range of the inputs. With `input_is_parallel` it is given only those."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: _Init = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__(in_features, out_features)
        self.input_is_parallel = input_is_parallel
        columns = self.input_size_per_partition = _share_of(in_features, "in_features")
        self._create((out_features, columns), 1, bias, init_method, stride, keep_master_weight_for_test)

    def get_master_weight(self) -> torch.Tensor:
        """Gather the whole weight. Call it on every rank."""
        return gather_from_model_parallel_region(self.weight.detach())

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        part = input_ if self.input_is_parallel else scatter_to_model_parallel_region(input_)
        total = reduce_from_model_parallel_region(functional.linear(part, self.weight))
        return total if self.bias is None else total + self.bias
