"""Save and load a unit's state, whole or as this rank's shards."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from fs_compat._shards.bundle import Bundle
from fs_compat._shards.metadata import Backing, Layout, UnitLayout, is_flat_key, join_key, write_metadata
from fs_compat._torch.modules import new_state_dict
from fs_compat.nn.data_parallel import _running
from fs_compat.nn.data_parallel._summon import summoned
from fs_compat.nn.misc.flatten_params_wrapper import clean_path

if TYPE_CHECKING:
    from fs_compat.nn.data_parallel._unit import Unit

# The tensors that inner units have already copied during the present `state_dict()`.
_copied: contextvars.ContextVar[dict[int, torch.Tensor] | None] = contextvars.ContextVar("copied", default=None)
_renames_keys = contextvars.ContextVar("renames_keys", default=True)


@contextlib.contextmanager
def no_pre_load_state_dict_hook() -> Iterator[None]:
    """Load a state dict whose keys already name `_fsdp_wrapped_module`."""
    token = _renames_keys.set(False)
    try:
        yield
    finally:
        _renames_keys.reset(token)


@contextlib.contextmanager
def in_form(root: "Unit", local: bool) -> Iterator[None]:
    """Make every unit under `root` save and load its shards, or else its whole weights."""
    before = [(unit, unit._local_form) for unit in root._units()]
    for unit, _ in before:
        unit._local_form = unit.module._saves_flat = local
    try:
        yield
    finally:
        for unit, form in before:
            unit._local_form, unit.module._saves_flat = form, bool(form)


def save(unit: "Unit", write: Callable[..., Any], destination: Any, prefix: str, keep_vars: bool) -> Any:
    state = new_state_dict() if destination is None else destination
    size_before, whole = len(state), not unit._local_form
    copied = {} if (outer := _copied.get()) is None else outer
    with contextlib.ExitStack() as stack:
        stack.callback(_copied.reset, _copied.set(copied))
        if whole and not unit._summoned:
            stack.enter_context(summoned(unit, write_back=False))
        else:
            _running.cast_buffers(unit, _running.buffer_tables(unit))
        state = write(destination=state, prefix=prefix, keep_vars=keep_vars)
        keys = list(itertools.islice(reversed(state), max(len(state) - size_before, 0)))
        if whole and unit.state_dict_on_rank_0_only and dist.is_initialized() and dist.get_rank() != 0:
            for key in keys:
                del state[key]
            return state
        device = torch.device("cpu") if unit.move_params_to_cpu else unit.state_dict_device
        to_float32 = {clean_path(name) for name, _ in unit.named_buffers()} if unit.mixed_precision else set()
        for key in keys:
            if isinstance(tensor := state[key], torch.Tensor):
                widen = tensor.is_floating_point() and key.removeprefix(prefix) in to_float32
                stays = tensor.is_meta or tensor.device.type == device.type
                # As in fairscale, state_dict_device does not apply to shards.
                moves = not stays and (unit.move_params_to_cpu or (whole and id(tensor) not in copied))
                state[key] = tensor = tensor.to(
                    device if moves else tensor.device,
                    torch.float32 if widen else tensor.dtype,
                    copy=whole and id(tensor) not in copied,
                )
                copied[id(tensor)] = tensor
    return state


def local_key(unit: "Unit", bundle: Bundle) -> str:
    return unit.module.flat_param_names[0] if bundle.flat else clean_path(bundle.names[0])


def _stored_shards(unit: "Unit", state: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Bundle, torch.Tensor]]:
    for bundle in unit._bundles:
        for key in (prefix + local_key(unit, bundle), f"{prefix}flat_param"):
            if isinstance(tensor := state.get(key), torch.Tensor):
                yield key, bundle, tensor


def check_shards(unit: "Unit", state: Mapping[str, Any], prefix: str) -> None:
    for key, bundle, tensor in _stored_shards(unit, state, prefix):
        if tensor.shape != bundle.parameter.shape:
            raise RuntimeError(
                f"{key!r} has shape {tuple(tensor.shape)}, but at world size {unit.world_size} its shard has shape "
                f"{tuple(bundle.parameter.shape)}. The file was saved at another world size, or from another model. "
                "Merge the files with `fs-migrate convert` or consolidate_shard_weights, then use load_state_dict."
            )


def begin_load(unit: "Unit", state: dict[str, Any], prefix: str) -> None:
    """Gather the unit unless shards are being loaded. `end_load` follows once its descendants are loaded too."""
    local = unit._local_form
    stored = list(_stored_shards(unit, state, prefix))
    if local is None:  # The load began at a plain module above the unit.
        local = any(is_flat_key(key) or tensor.shape != bundle.whole_shape for key, bundle, tensor in stored)
    elif local and unit.flatten_parameters and not stored:  # A full state dict, which fairscale took on one rank.
        local = not any(prefix + clean_path(name) in state for bundle in unit._bundles for name in bundle.names)
    if local:
        check_shards(unit, state, prefix)
        if unit.move_params_to_cpu and unit.compute_device.type != "cpu":
            torch.accelerator.synchronize(unit.compute_device)  # The last forward may still be reading the shards.
        _running.cast_buffers(unit, _running.buffer_tables(unit))
    elif not unit._summoned:
        unit._loading = contextlib.ExitStack()
        unit._loading.enter_context(summoned(unit, write_back=True))
    if _renames_keys.get():
        unit._address_to_inner(state, prefix)


def end_load(unit: "Unit") -> None:
    loading, unit._loading = unit._loading, None
    if loading is not None:
        loading.close()
    unit._free_full_params()


def after_load(unit: "Unit", incompatible_keys: Any) -> None:
    end_load(unit)
    if unit._reports_keys or unit._local_form is None:  # Once is enough, at the unit where the load began.
        for keys in incompatible_keys:
            keys[:] = map(clean_path, keys)


def describe(root: "Unit") -> dict[str, Any]:
    """`local_metadata_dict()`, in fairscale's format."""
    units = []
    for wrapped_path, unit in root._named_units():
        path = clean_path(wrapped_path)
        backings, ties = [], []
        for bundle, padding in zip(unit._bundles, unit.numel_padded_per_param, strict=False):  # Its own come first.
            names = tuple(join_key(path, clean_path(name)) for name in bundle.names)
            backings.append(Backing(join_key(path, local_key(unit, bundle)), names, tuple(bundle.shapes), padding))
            if bundle.flat:
                for name, (_, *aliases) in zip(names, bundle.slots, strict=True):
                    ties += [(name, join_key(path, clean_path(alias.path))) for alias in aliases]
        units.append(UnitLayout(path, tuple(backings), tuple(ties), unit.no_broadcast_optim_state))
    return write_metadata(Layout(tuple(units), tuple(clean_path(name) for name, _ in root.named_buffers())))
