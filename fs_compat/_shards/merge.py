"""Merge every rank's `local_state_dict()` into the state dict of the plain model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fs_compat._shards.metadata import (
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
    shards = Shards(shard_weights, [parse_metadata(metadata) for metadata in shard_metadata], strict=strict)
    parameters = shards.parameters()
    assembled = {pieces: pieces.assemble() for pieces in dict.fromkeys(parameters.values())}
    merged: dict[str, Any] = {name: assembled[pieces] for name, pieces in parameters.items()}
    if with_module_buffers:
        if strict and (missing := [name for name in shards.layout.buffer_names if name not in shards.weights[0]]):
            raise MissingKeyError(f"rank 0 lacks the buffer {missing[0]!r}. If it is not persistent, pass strict=False")
        merged.update(shards.unsharded())
    return merged


def _with_modern_keys(shard: Mapping[str, Any]) -> Mapping[str, Any]:
    if all(modern_key(key) == key for key in shard):
        return shard  # It may make its tensors on demand, and a copy would hold them all.
    return {modern_key(key): value for key, value in shard.items()}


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
        self.weights = [_with_modern_keys(shard) for shard in weights]
        self.labels = labels or [f"rank {rank}" for rank in range(len(weights))]
        self.layout = layouts[0]
        self._require_alike(layouts, "has the metadata of another model than")
        self.backings = {b.key: b for b in self.layout.backings if strict or b.key in self.weights[0]}
        for key in self.backings:
            self._check_tensors(key)
        distinct = {id(layout): layout for layout in layouts}  # Most ranks share one.
        paddings = {key: {b.key: b.padding for b in layout.backings} for key, layout in distinct.items()}
        recorded = [paddings[id(layout)] for layout in layouts]
        self.whole = self._find_whole(recorded)
        self._check_count()
        if len(recorded) == len(weights):
            self._check_padding(recorded)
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
        ties = [tie for unit in self.layout.units for tie in unit.ties if tie[0] in found]
        found.update({alias: found[owner] for owner, alias in ties})
        for alias, key in self.aliases.items():
            if (backing := self.backings[key]).is_flat:  # a whole unit that the model holds under two names
                old, new = key.rpartition("flat_param")[0], alias.rpartition("flat_param")[0]
                names = [*backing.names, *(tied for owner, tied in ties if owner in backing.names)]
                found.update({new + name.removeprefix(old): found[name] for name in names})
            else:
                found[alias] = found[key]
        return found

    def unsharded(self, rank: int = 0) -> dict[str, Any]:
        """Buffers and extra state, as `rank` holds them."""
        shard = self.weights[rank]
        return {key: value for key, value in shard.items() if key not in self.backings and key not in self.aliases}

    def _require_alike(self, values: Sequence[object], complaint: str) -> None:
        if any(value != values[0] for value in values):
            usual = values.index(Counter(values).most_common(1)[0][0])
            odd = next(rank for rank, value in enumerate(values) if value != values[usual])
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

    def _find_whole(self, recorded: Sequence[Mapping[str, int]]) -> set[str]:
        """The tensors that each rank holds entire, since their unit had a process group of one."""
        return {
            key
            for key, backing in self.backings.items()
            if self.weights[0][key].numel() == backing.numel
            # A single element fills a shard at any number of ranks, so only the padding can tell.
            and (backing.numel != 1 or (len(recorded) == len(self.weights) and not any(p[key] for p in recorded)))
        }

    def _check_count(self) -> None:
        given = len(self.weights)
        sizes = {
            key: (b.numel, self.weights[0][key].numel()) for key, b in self.backings.items() if key not in self.whole
        }
        wrong = [key for key, (numel, chunk) in sizes.items() if chunk_size(numel, given) != chunk]
        if not wrong:
            return
        needed = max(chunk_size(numel, max(chunk, 1)) for numel, chunk in sizes.values())
        if any(chunk_size(numel, needed) != chunk for numel, chunk in sizes.values()):
            numel, chunk = sizes[wrong[0]]
            raise ShardError(
                f"{wrong[0]!r} has {numel} elements, which {given} shards of {chunk} do not make, and no other number "
                "of ranks fits every unit. The metadata is another model's, or the units' process groups differed"
            )
        fault = "a shard is missing" if given < needed else "a shard is repeated or belongs to another checkpoint"
        raise ShardError(f"{fault}: the tensors were split across {needed} ranks, but there are shards of {given}")

    def _check_padding(self, recorded: Sequence[Mapping[str, int]]) -> None:
        for key, backing in self.backings.items():
            for rank, paddings in enumerate(recorded):
                expected = 0 if key in self.whole else padding_of(backing.numel, rank, len(recorded))
                if paddings[key] != expected:
                    raise ShardError(
                        f"{self.labels[rank]} cannot be rank {rank} of {len(recorded)}: its {key!r} has "
                        f"{paddings[key]} elements of padding, not {expected}. "
                        "A shard is out of order, repeated or missing"
                    )

    def _find_aliases(self) -> dict[str, str]:
        """Keys that the metadata omits because they are second names of a sharded tensor."""
        first, aliases = self.weights[0], {}
        buffers = [name for name in self.layout.buffer_names if isinstance(first.get(name), torch.Tensor)]
        for key in first.keys() - self.backings.keys() - set(buffers):
            if not all(isinstance(shard.get(key), torch.Tensor) for shard in self.weights):
                continue
            candidates = [other for other in [*buffers, *self.backings] if is_flat_key(other) == is_flat_key(key)]
            # Copying a state dict to the CPU unties it, and then only the values can tell.
            twins = (
                other
                for same in (same_memory, same_bits)
                for other in candidates
                if all(other in shard and same(shard[key], shard[other]) for shard in self.weights)
            )
            if (twin := next(twins, None)) in self.backings:
                aliases[key] = twin
            elif is_flat_key(key):
                raise ShardError(f"the metadata does not describe {key!r}, so it is another model's")
        return {key: aliases[key] for key in first if key in aliases}
