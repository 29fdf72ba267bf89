"""Show one unit's whole parameters, in full precision, outside a forward."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from fs_compat._engines.runner import TrainingState
from fs_compat._messages import warn_once
from fs_compat._shards.bundle import Bundle, shard_of
from fs_compat._torch.modules import own_parameters
from fs_compat.nn.data_parallel import _options, _running
from fs_compat.nn.misc.flatten_params_wrapper import clean_path

if TYPE_CHECKING:
    from fs_compat.nn.data_parallel._unit import Unit

_shown: set[int] = set()  # Two units may share a parameter.


def gather(unit: "Unit", shards: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Join every rank's 1-D `shards`, padding included, in one collective."""
    if not shards or shards[0].is_meta:
        return [shard.new_empty(shard.numel() * unit.world_size) for shard in shards]
    mine = (shards[0] if len(shards) == 1 else torch.cat(list(shards))).to(unit.compute_device)
    rows = mine.new_empty(unit.world_size, mine.numel())
    dist.all_gather(list(rows), mine, group=_options.live_group(unit))
    return [columns.reshape(-1) for columns in rows.split([shard.numel() for shard in shards], dim=1)]


@contextlib.contextmanager
def summoned(unit: "Unit", write_back: bool) -> Iterator[None]:
    unit.assert_state(TrainingState.IDLE)
    _running.cast_buffers(unit, _running.buffer_tables(unit))
    bundles = [bundle for bundle in unit._bundles if id(bundle.parameter) not in _shown]
    shards = [bundle.parameter.data for bundle in bundles]
    gathered = iter(gather(unit, [shard for bundle, shard in zip(bundles, shards, strict=True) if bundle.is_split]))
    wholes = []
    for bundle, shard in zip(bundles, shards, strict=True):
        if bundle.is_split:
            wholes.append(next(gathered)[: bundle.numel].view(bundle.whole_shape))
        elif unit.move_params_to_cpu and not shard.is_meta:
            wholes.append(shard.to(unit.compute_device))
        else:
            wholes.append(shard)
    try:
        unit._summoned = True
        for bundle, whole in zip(bundles, wholes, strict=True):
            _shown.add(id(bundle.parameter))
            bundle.parameter.data = whole
        with unit.module.unflatten_params():
            try:
                yield
            finally:
                for bundle, whole in zip(bundles, wholes, strict=True) if write_back else ():
                    _keep_replacements(bundle, whole)
    finally:
        for bundle, shard, whole in zip(bundles, shards, wholes, strict=True):
            if write_back and bundle.is_split:
                shard.copy_(shard_of(whole, unit.rank, unit.world_size))
            elif write_back and whole is not shard:
                shard.copy_(whole)
            bundle.parameter.data = shard
            bundle.rest()
            _shown.discard(id(bundle.parameter))
        unit._summoned = False
        if write_back:
            unit._free_full_params()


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
