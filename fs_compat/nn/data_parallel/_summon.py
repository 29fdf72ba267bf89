"""Show one unit's whole parameters, in full precision, outside a forward. No engine takes part."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from fs_compat._messages import warn_once
from fs_compat._shards.bundle import Bundle, shard_of
from fs_compat._torch.modules import own_parameters
from fs_compat.nn.data_parallel._options import Options
from fs_compat.nn.data_parallel._process_groups import live_group
from fs_compat.nn.misc.flatten_params_wrapper import FlattenParamsWrapper, clean_path

_shown: set[int] = set()  # The ids of the parameters that are whole now. Two units may share one.


class _Unsharded(NamedTuple):
    bundle: Bundle
    shard: torch.Tensor
    whole: torch.Tensor  # The shard itself, if that is whole and in the right place.


def all_gather(unit: Options, shards: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Join every rank's 1-D `shards`, padding included, in one collective."""
    if not shards or shards[0].is_meta:
        return [shard.new_empty(shard.numel() * unit.world_size) for shard in shards]
    row = shards[0] if len(shards) == 1 else torch.cat(list(shards))  # `cat` would copy a single one.
    row = row.to(unit.compute_device)
    rows = row.new_empty(unit.world_size, row.numel())
    dist.all_gather(list(rows), row, group=live_group(unit))
    sizes = [shard.numel() for shard in shards]
    return [columns.reshape(-1) for columns in rows.split(sizes, dim=1)]


@contextlib.contextmanager
def whole_parameters(
    unit: Options, bundles: Sequence[Bundle], wrapper: FlattenParamsWrapper, write_back: bool
) -> Iterator[None]:
    """Inside the block, the modules have their parameters as before wrapping."""
    unsharded = _unshard(unit, [bundle for bundle in bundles if id(bundle.parameter) not in _shown])
    try:
        for bundle, _, whole in unsharded:
            _shown.add(id(bundle.parameter))
            bundle.parameter.data = whole
        with wrapper.unflatten_params():
            try:
                yield
            finally:
                if write_back:
                    for bundle, _, whole in unsharded:
                        _keep_replacements(bundle, whole)
    finally:
        for bundle, shard, whole in unsharded:
            if write_back and bundle.is_split:
                shard.copy_(shard_of(whole, unit.rank, unit.world_size))
            elif write_back and whole is not shard:
                shard.copy_(whole)
            bundle.parameter.data = shard
            bundle.unbind()
            _shown.discard(id(bundle.parameter))


def _unshard(unit: Options, bundles: Sequence[Bundle]) -> list[_Unsharded]:
    gathered = iter(all_gather(unit, [bundle.parameter.data for bundle in bundles if bundle.is_split]))
    unsharded = []
    for bundle in bundles:
        whole = shard = bundle.parameter.data
        if bundle.is_split:
            whole = next(gathered)[: bundle.numel].view(bundle.whole_shape)
        elif unit.move_params_to_cpu and not shard.is_meta:
            whole = shard.to(unit.compute_device)
        unsharded.append(_Unsharded(bundle, shard, whole))
    return unsharded


def _keep_replacements(bundle: Bundle, whole: torch.Tensor) -> None:
    """`weight.data = new` leaves the gathered tensor as it was."""
    for view, slots in zip(bundle.views(whole), bundle.slots, strict=True):
        module, attribute, path = slots[0]
        weight = own_parameters(module).get(attribute)
        if weight is None or weight.shape != view.shape:
            raise ValueError(f"{clean_path(path)!r} was removed or resized after wrapping, which FSDP cannot keep")
        if weight.data_ptr() != view.data_ptr():
            warn_once(
                "A parameter was replaced, not changed in place, while FSDP had it gathered. "
                "fairscale dropped such a change; fs_compat keeps it, so results will differ."
            )
            view.copy_(weight.detach())
