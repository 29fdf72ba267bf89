"""Merge every rank's `local_state_dict()` into the state dict of the plain model."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fs_compat._shards.metadata import (
    Backing,
    Layout,
    ShardError,
    chunk_size,
    is_flat_key,
    modern_key,
    padding_of,
    parse_metadata,
)
from fs_compat._shards.pieces import Pieces, same_bits, same_memory


class MissingKeyError(ShardError, KeyError):
    """The metadata names a tensor that the weights lack."""

    __str__ = ValueError.__str__


def merge_weights(
    shard_weights: Sequence[Mapping[str, Any]],
    shard_metadata: Sequence[Mapping[str, Any]],
    with_module_buffers: bool = True,
    strict: bool = True,
) -> dict[str, Any]:
    """`consolidate_shard_weights`, with every tied name. Buffers and unsharded experts are rank 0's."""
    if len(shard_weights) != len(shard_metadata) or not shard_weights:
        raise ShardError(
            f"each shard needs its metadata, and there must be at least one: got {len(shard_weights)} shards "
            f"and metadata for {len(shard_metadata)}"
        )
    shards = Shards(shard_weights, list(map(parse_metadata, shard_metadata)), strict=strict)
    merged: dict[str, Any] = {}
    assembled: dict[Pieces, torch.Tensor] = {}  # Tied names get one tensor.
    for name, pieces in shards.parameters().items():
        if pieces not in assembled:
            assembled[pieces] = pieces.assemble()
        merged[name] = assembled[pieces]
    if not with_module_buffers:
        return merged
    for name in shards.layout.buffer_names:
        if strict and name not in shards.weights[0]:
            raise MissingKeyError(f"rank 0 lacks the buffer {name!r}. If it is not persistent, pass strict=False")
    return {**merged, **shards.unsharded()}


def odd_one_out(values: Sequence[Hashable]) -> tuple[int, int]:
    """Among ranks that disagree: the first that differs from most, and the first that is like most."""
    usual = values.index(Counter(values).most_common(1)[0][0])
    odd = next(rank for rank, value in enumerate(values) if value != values[usual])
    return odd, usual


def _with_modern_keys(shard: Mapping[str, Any]) -> Mapping[str, Any]:
    if all(modern_key(key) == key for key in shard):
        return shard  # It may make its tensors on demand, and a copy would hold them all.
    return {modern_key(key): value for key, value in shard.items()}


def _recorded_paddings(layouts: Sequence[Layout]) -> list[dict[str, int]]:
    by_layout: dict[int, dict[str, int]] = {}  # Most ranks share one.
    for layout in layouts:
        if id(layout) not in by_layout:
            by_layout[id(layout)] = {backing.key: backing.padding for backing in layout.backings}
    return [by_layout[id(layout)] for layout in layouts]


class Shards:
    """The ranks' weights, checked against their metadata and against each other.

    `layouts` has one item for each rank, or a single one that was made at any number of ranks.
    `labels` name the ranks in errors.
    """

    def __init__(
        self,
        weights: Sequence[Mapping[str, Any]],
        layouts: Sequence[Layout],
        labels: Sequence[str] | None = None,
        strict: bool = True,
    ) -> None:
        self.weights = list(map(_with_modern_keys, weights))
        self.labels = labels or [f"rank {rank}" for rank in range(len(weights))]
        self.layout = layouts[0]
        self._require_alike(layouts, "has the metadata of another model than")

        self.backings: dict[str, Backing] = {}
        for backing in self.layout.backings:
            if strict or backing.key in self.weights[0]:
                self._check_tensors(backing.key)
                self.backings[backing.key] = backing

        # A layout that is not each rank's own says nothing of their padding.
        paddings = _recorded_paddings(layouts) if len(layouts) == len(weights) else []
        self.whole = self._find_whole(paddings)
        self._check_count()
        self._check_padding(paddings)
        self.aliases = self._find_aliases()

    def _join(self, key: str, rank: int) -> Pieces:
        """Join each rank's shard of a tensor, padding included. If it was never split, take `rank`'s."""
        if key in self.whole:
            return Pieces.of(self.weights[rank][key])
        return Pieces.across(lambda each: self.weights[each][key], len(self.weights))

    def parameters(self, rank: int = 0) -> dict[str, Pieces]:
        """Every parameter by its plain name. Tied names share one object."""
        found: dict[str, Pieces] = {}
        for key, backing in self.backings.items():
            found.update(zip(backing.names, self._join(key, rank).split(backing.shapes), strict=True))
        ties = []
        for unit in self.layout.units:
            ties += [(owner, alias) for owner, alias in unit.ties if owner in found]
        for owner, alias in ties:
            found[alias] = found[owner]
        for alias, key in self.aliases.items():
            backing = self.backings[key]
            if not backing.is_flat:
                found[alias] = found[key]
                continue
            # The model holds a whole unit under two names.
            first_prefix, second_prefix = key.rpartition("flat_param")[0], alias.rpartition("flat_param")[0]
            tied_names = [tied for owner, tied in ties if owner in backing.names]
            for name in [*backing.names, *tied_names]:
                found[second_prefix + name.removeprefix(first_prefix)] = found[name]
        return found

    def unsharded(self, rank: int = 0) -> dict[str, Any]:
        """Buffers and extra state, as `rank` holds them."""
        shard = self.weights[rank]
        return {key: value for key, value in shard.items() if key not in self.backings and key not in self.aliases}

    def _require_alike(self, values: Sequence[Hashable], complaint: str) -> None:
        if any(value != values[0] for value in values):
            odd, usual = odd_one_out(values)
            raise ShardError(f"{self.labels[odd]} {complaint} {self.labels[usual]}")

    def _check_tensors(self, key: str) -> None:
        for label, shard in zip(self.labels, self.weights, strict=True):
            if not isinstance(shard.get(key), torch.Tensor):
                raise MissingKeyError(f"{label} lacks the tensor {key!r}, which the metadata names")
        self._require_alike([shard[key].dtype for shard in self.weights], f"has {key!r} in another dtype than")
        self._require_alike(
            [shard[key].numel() for shard in self.weights],
            f"was saved at another number of ranks, or is damaged: its {key!r} differs in size from that of",
        )

    def _find_whole(self, paddings: Sequence[Mapping[str, int]]) -> set[str]:
        """The tensors that each rank holds entire, since their unit had a process group of one."""
        whole = set()
        for key, backing in self.backings.items():
            if self.weights[0][key].numel() != backing.numel:
                continue
            # A single element fills a shard at any number of ranks, so only the padding can tell.
            if backing.numel != 1 or (paddings and not any(padding[key] for padding in paddings)):
                whole.add(key)
        return whole

    def _check_count(self) -> None:
        """The sizes of the shards show how many ranks there were."""
        given = len(self.weights)
        key = self._first_misfit(given)
        if key is None:
            return
        needed = 0
        for each, shard_size in self._shard_sizes().items():
            needed = max(needed, chunk_size(self.backings[each].numel, max(shard_size, 1)))
        if self._first_misfit(needed) is not None:
            raise ShardError(
                f"{key!r} has {self.backings[key].numel} elements, which {given} shards of {self._shard_sizes()[key]} "
                "do not make, and no other number of ranks fits every unit. The metadata is another model's, or the "
                "units' process groups differed"
            )
        fault = "a shard is missing" if given < needed else "a shard is repeated or belongs to another checkpoint"
        raise ShardError(f"{fault}: the tensors were split across {needed} ranks, but there are shards of {given}")

    def _shard_sizes(self) -> dict[str, int]:
        return {key: self.weights[0][key].numel() for key in self.backings if key not in self.whole}

    def _first_misfit(self, ranks: int) -> str | None:
        """A tensor whose shards would have another size at this number of ranks."""
        for key, shard_size in self._shard_sizes().items():
            if chunk_size(self.backings[key].numel, ranks) != shard_size:
                return key
        return None

    def _check_padding(self, paddings: Sequence[Mapping[str, int]]) -> None:
        for key, backing in self.backings.items():
            for rank, padding in enumerate(paddings):
                expected = 0 if key in self.whole else padding_of(backing.numel, rank, len(paddings))
                if padding[key] != expected:
                    raise ShardError(
                        f"{self.labels[rank]} cannot be rank {rank} of {len(paddings)}: its {key!r} has "
                        f"{padding[key]} elements of padding, not {expected}. "
                        "A shard is out of order, repeated or missing"
                    )

    def _find_aliases(self) -> dict[str, str]:
        """Keys that the metadata omits because they are second names of a sharded tensor."""
        first = self.weights[0]
        buffers = [name for name in self.layout.buffer_names if isinstance(first.get(name), torch.Tensor)]
        described = dict.fromkeys([*buffers, *self.backings])  # Buffers come first: a tied buffer is no shard.
        aliases = {}
        for key in first:
            if key in described or not all(isinstance(shard.get(key), torch.Tensor) for shard in self.weights):
                continue
            owner = self._find_equal(key, described)
            if owner in self.backings:
                aliases[key] = owner
            elif is_flat_key(key):
                raise ShardError(f"the metadata does not describe {key!r}, so it is another model's")
        return aliases

    def _find_equal(self, key: str, others: Iterable[str]) -> str | None:
        """The first of `others` that holds the same tensor as `key`, on every rank."""
        candidates = [other for other in others if is_flat_key(other) == is_flat_key(key)]
        # Copying a state dict to the CPU unties it, and then only the values can tell.
        for is_same in (same_memory, same_bits):
            for other in candidates:
                if all(other in shard and is_same(shard[key], shard[other]) for shard in self.weights):
                    return other
        return None
