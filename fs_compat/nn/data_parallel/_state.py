"""Save and load a unit's state, whole or as this rank's shards.

torch walks the module tree and hands each unit nothing but a prefix. So what the outermost call has decided reaches
the inner units in context variables.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fs_compat._shards.bundle import Bundle
from fs_compat._shards.metadata import Backing, Layout, UnitLayout, is_flat_key, join_key, write_metadata
from fs_compat._torch.modules import address_to_inner, new_state_dict, with_findable_versions
from fs_compat.nn.data_parallel._options import CPU
from fs_compat.nn.data_parallel._unit import (
    FSDPUnit,
    begin_writing,
    bundles_of,
    cast_buffers,
    end_writing,
    is_summoned,
    named_units_in,
    summoned,
    units_in,
)
from fs_compat.nn.misc.flatten_params_wrapper import clean_path, saving_flat

_T = TypeVar("_T")
StateDict = dict[str, Any]

# For each unit that a method of ours is saving or loading: whether as shards.
_is_local: ContextVar[Mapping[FSDPUnit, bool] | None] = ContextVar("is_local", default=None)
# The unit whose `load_state_dict` or `load_local_state_dict` was called.
_loading_root: ContextVar[FSDPUnit | None] = ContextVar("loading_root", default=None)
# The tensors that inner units have already copied during the present `state_dict()`, by id.
_copied: ContextVar[dict[int, torch.Tensor] | None] = ContextVar("copied", default=None)
_renames_keys = ContextVar("renames_keys", default=True)


@contextlib.contextmanager
def _setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def no_pre_load_state_dict_hook() -> Iterator[None]:
    """Load a state dict whose keys already name `_fsdp_wrapped_module`."""
    with _setting(_renames_keys, False):
        yield


@contextlib.contextmanager
def state_dict_type(root: FSDPUnit, local: bool) -> Iterator[None]:
    """Make every unit in `root` save and load its shards, or else its whole weights."""
    is_local = dict(_is_local.get() or {})
    with contextlib.ExitStack() as stack:
        for unit in units_in(root):
            is_local[unit] = local
            stack.enter_context(saving_flat(unit.module, local))
        with _setting(_is_local, is_local):
            yield


def _asked_for_shards(unit: FSDPUnit) -> bool | None:
    """None outside `state_dict_type`."""
    return (_is_local.get() or {}).get(unit)


def save(
    unit: FSDPUnit, write: Callable[..., StateDict], destination: StateDict | None, prefix: str, keep_vars: bool
) -> StateDict:
    """`write` is `nn.Module.state_dict`, which comes back here for the inner units."""
    state = new_state_dict() if destination is None else destination
    size_before = len(state)
    is_whole = not _asked_for_shards(unit)
    copied = _copied.get()
    if copied is None:
        copied = {}
    with _setting(_copied, copied), contextlib.ExitStack() as stack:
        if is_whole and not is_summoned(unit):
            stack.enter_context(summoned(unit, write_back=False))
        else:
            cast_buffers(unit)
        state = write(destination=state, prefix=prefix, keep_vars=keep_vars)
        # Counted from the end: a search by prefix would go through all the keys for every unit.
        new_keys = list(itertools.islice(reversed(state), max(len(state) - size_before, 0)))
        if is_whole and unit.state_dict_on_rank_0_only and dist.is_initialized() and dist.get_rank() != 0:
            for key in new_keys:
                del state[key]
            return state

        # As in fairscale, mixed precision saves its buffers in float32.
        cast_keys = set()
        if unit.mixed_precision:
            cast_keys = {prefix + clean_path(name) for name, _ in unit.named_buffers()}
        for key in new_keys:
            if isinstance(state[key], torch.Tensor):
                needs_copy = is_whole and id(state[key]) not in copied
                state[key] = _as_saved(unit, state[key], needs_copy, to_float32=key in cast_keys)
                copied[id(state[key])] = state[key]
    return state


def _as_saved(unit: FSDPUnit, tensor: torch.Tensor, needs_copy: bool, to_float32: bool) -> torch.Tensor:
    device = tensor.device
    if unit.move_params_to_cpu:
        device = CPU
    elif needs_copy:  # As in fairscale, state_dict_device applies neither to shards nor to inner units.
        device = unit.state_dict_device
    if tensor.is_meta or tensor.device.type == device.type:
        device = tensor.device
    dtype = torch.float32 if to_float32 and tensor.is_floating_point() else tensor.dtype
    return tensor.to(device, dtype, copy=needs_copy)


def load(root: FSDPUnit, read: Callable[..., _T], state: Mapping[str, Any], strict: bool, local: bool) -> _T:
    """`read` is `nn.Module.load_state_dict`, which calls `before_load` and `after_load` for each unit."""
    if local:
        for path, unit in named_units_in(root):  # All before any, so that a wrong file changes nothing.
            _check_shards(unit, state, prefix=join_key(clean_path(path), ""))
    try:
        with _setting(_loading_root, root), state_dict_type(root, local):
            return read(with_findable_versions(state, clean_path), strict)
    finally:
        for unit in reversed(units_in(root)):  # After an error, some are still summoned.
            end_writing(unit)


def before_load(unit: FSDPUnit, state: StateDict, prefix: str) -> None:
    """Summon the unit unless shards are being loaded. `after_load` follows once its descendants are loaded too."""
    if _loads_shards(unit, state, prefix):
        _check_shards(unit, state, prefix)
        if unit.move_params_to_cpu and unit.compute_device.type != "cpu":
            torch.accelerator.synchronize(unit.compute_device)  # The last forward may still be reading the shards.
        cast_buffers(unit)
    elif not is_summoned(unit):
        begin_writing(unit)
    if _renames_keys.get():
        address_to_inner(unit, state, prefix)


def after_load(unit: FSDPUnit, incompatible_keys: Sequence[list[str]]) -> None:
    """A hook on every unit, so pickled models record this function's name and module."""
    end_writing(unit)
    began_at_plain_module = _asked_for_shards(unit) is None
    if began_at_plain_module or unit is _loading_root.get():  # Once is enough.
        for keys in incompatible_keys:
            keys[:] = map(clean_path, keys)


def _loads_shards(unit: FSDPUnit, state: Mapping[str, Any], prefix: str) -> bool:
    asked = _asked_for_shards(unit)
    stored = _stored_shards(unit, state, prefix)
    if asked is None:  # The load began at a plain module above the unit, so only the state can tell.
        return any(is_flat_key(key) or state[key].shape != bundle.whole_shape for key, bundle in stored)
    if asked and unit.flatten_parameters and not stored:
        # On one rank, fairscale's load_local_state_dict also took a whole state.
        return not _has_whole_weights(unit, state, prefix)
    return asked


def _has_whole_weights(unit: FSDPUnit, state: Mapping[str, Any], prefix: str) -> bool:
    for bundle in bundles_of(unit):
        for name in bundle.names:
            if prefix + clean_path(name) in state:
                return True
    return False


def _shard_key(unit: FSDPUnit, bundle: Bundle) -> str:
    """Its key in the unit's own `local_state_dict()`."""
    if bundle.flat:
        return unit.module.flat_param_names[0]
    return clean_path(bundle.names[0])


def _stored_shards(unit: FSDPUnit, state: Mapping[str, Any], prefix: str) -> list[tuple[str, Bundle]]:
    stored = []
    for bundle in bundles_of(unit):
        for name in (_shard_key(unit, bundle), "flat_param"):  # The second is the name up to 0.3.7.
            if isinstance(state.get(prefix + name), torch.Tensor):
                stored.append((prefix + name, bundle))
    return stored


def _check_shards(unit: FSDPUnit, state: Mapping[str, Any], prefix: str) -> None:
    for key, bundle in _stored_shards(unit, state, prefix):
        if state[key].shape != bundle.parameter.shape:
            raise RuntimeError(
                f"{key!r} has shape {tuple(state[key].shape)}, but at world size {unit.world_size} its shard has shape "
                f"{tuple(bundle.parameter.shape)}. The file was saved at another world size, or from another model. "
                "Merge the files with `fs-migrate convert` or consolidate_shard_weights, then use load_state_dict."
            )


def describe(root: FSDPUnit) -> dict[str, Any]:
    """`local_metadata_dict()`, in fairscale's format."""
    units = tuple(_layout_of(unit, clean_path(path)) for path, unit in named_units_in(root))
    buffer_names = tuple(clean_path(name) for name, _ in root.named_buffers())
    return write_metadata(Layout(units, buffer_names))


def _layout_of(unit: FSDPUnit, path: str) -> UnitLayout:
    backings, ties = [], []
    # Shared parameters come last and have no padding here, so they are left to their owners.
    for bundle, padding in zip(bundles_of(unit), unit.numel_padded_per_param, strict=False):
        names = tuple(join_key(path, clean_path(name)) for name in bundle.names)
        backings.append(Backing(join_key(path, _shard_key(unit, bundle)), names, tuple(bundle.shapes), padding))
        if not bundle.flat:  # Its shard is saved under each of its names.
            continue
        for name, slots in zip(names, bundle.slots, strict=True):
            for alias in slots[1:]:
                ties.append((name, join_key(path, clean_path(alias.path))))
    return UnitLayout(path, tuple(backings), tuple(ties), unit.no_broadcast_optim_state)
