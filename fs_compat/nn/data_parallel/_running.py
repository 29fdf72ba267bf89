"""Get a model ready for a forward: its engines, its buffers and its inputs."""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from fs_compat._engines import differences
from fs_compat._engines.protocol import Settings
from fs_compat._engines.runner import Runner
from fs_compat._engines.tree import Tree
from fs_compat._messages import warn_once
from fs_compat._torch.modules import own_buffers, own_parameters
from fs_compat.internal.containers import apply_to_tensors
from fs_compat.nn.data_parallel import _options, _ownership
from fs_compat.nn.misc.flatten_params_wrapper import clean_path

if TYPE_CHECKING:
    from fs_compat.nn.data_parallel._unit import Unit


@dataclasses.dataclass
class Model:
    """The units that run together. The first is their root."""

    units: list["Unit"]
    tree: Tree
    buffers: list[tuple["Unit", list[dict[str, Any]]]]
    guests: list["Model"]  # Inner units that had run on their own, and still await that backward.
    everyone: list["Unit"]  # All the units under the root, whoever runs them.


def units_under(unit: "Unit") -> list["Unit"]:
    """For use at every step: a root that has run knows its units without a walk over all the modules."""
    model = unit._fsdp_model
    return model.everyone if model and model.units[0] is unit and not model.tree.stopped else unit._units()


def runner_for(unit: "Unit") -> Runner:
    """The unit's runner. Engines are built, or built again, only before the outermost forward."""
    model, runner = unit._fsdp_model, unit._fsdp_runner
    if model is None or runner is None or model.tree.stopped:
        # A unit that is called directly still runs under its root, as long as that is one.
        root = model.units[0] if model is not None and unit._is_root is False and model.units[0]._is_root else unit
        _start(root)
        if unit._fsdp_model is None or unit._fsdp_model.tree.stopped:
            _start(unit)
    elif model.tree.is_running:
        unit_is_inner = unit is not model.units[0]
        if unit_is_inner and unit._is_root is not False:
            unit._is_root = False
        return runner
    elif _is_outdated(unit, model, runner):
        model.tree.stop()
        return runner_for(unit)
    elif unit is model.units[0]:
        for owner, tables in model.buffers:
            cast_buffers(owner, tables)
    assert unit._fsdp_runner is not None
    return unit._fsdp_runner


def _is_outdated(unit: "Unit", model: Model, runner: Runner) -> bool:
    if unit._is_root is None:
        unit._lazy_init()
    if model.tree.was_interrupted:
        return True
    leads = unit is model.units[0]
    if any(map(Runner.is_stale, model.tree.runners if leads else [runner])):  # A cast would have stopped the tree.
        differences.replaced_shard()
        return True
    if not leads:
        return bool(unit._is_root)
    return bool(model.guests) and not any(other.tree.pending for other in [model, *model.guests])


@torch.inference_mode(False)
def _start(root: "Unit") -> None:
    if root._is_root is not False:
        root._reset_lazy_init()
        root._lazy_init()
    everyone = root._units()
    inside, units, guests = set(everyone), [], []
    for unit in everyone:
        other = unit._fsdp_model
        if other is not None and not other.tree.stopped:
            if other.units[0] not in inside and other.units[0]._is_root:
                continue  # It stays with another root that also holds it.
            if other.tree.pending:
                guests.append(other)
                continue
            other.tree.stop()
        units.append(unit)
    tree = Tree([(unit._bundles, _prepare(unit)) for unit in units])
    model = Model(units, tree, [(unit, buffer_tables(unit)) for unit in units], guests, everyone)
    for unit, runner in zip(units, tree.runners, strict=True):
        unit._fsdp_model, unit._fsdp_runner = model, runner
        runner.set_sync(unit._require_backward_grad_sync)
    for owner, tables in model.buffers:
        cast_buffers(owner, tables)


def _prepare(unit: "Unit") -> Settings:
    """Check the unit's parameters, and put them where its engine needs them."""
    _ownership.refuse_borrowed(unit.module.module, unit._bundles)
    unit._follow_parameters()
    settings = _options.settings_of(unit)
    for bundle in unit._bundles:
        shard = bundle.parameter
        for slot in (slot for slots in bundle.slots for slot in slots):
            if own_parameters(slot.module).get(slot.attribute) is not (None if bundle.flat else shard):
                raise RuntimeError(
                    f"{clean_path(slot.path)!r} was replaced after its module was wrapped in FSDP. "
                    "Tie or replace weights before wrapping."
                )
        if shard.is_meta:
            raise RuntimeError("The model is on the meta device. Call to_empty(device=...) and load weights first.")
        if settings.offload:
            shard.data = shard.data.cpu().pin_memory()
        elif shard.device != settings.device:
            shard.data = shard.data.to(settings.device)
        bundle.refresh()
    return settings


def buffer_tables(unit: "Unit") -> list[dict[str, Any]]:
    return [own_buffers(module) for _, module in _ownership.own_modules(unit.module.module)]


def cast_buffers(unit: "Unit", tables: list[dict[str, Any]]) -> None:
    """fairscale does this before every forward, so a buffer that the last one replaced is cast too."""
    for table in filter(None, tables):
        for name, buffer in table.items():
            if buffer is not None and not buffer.is_meta:
                dtype = unit.buffer_dtype if buffer.is_floating_point() else None
                if buffer.device.type != unit.compute_device.type or dtype not in (None, buffer.dtype):
                    with torch.inference_mode(False):
                        table[name] = buffer.to(unit.compute_device, dtype)


def cast_inputs(args: Any, kwargs: Any, source: torch.dtype, target: torch.dtype, detach: bool) -> tuple[Any, Any]:
    """Cast the tensors that are of dtype `source`. With `detach`, no gradient goes back through the cast."""

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != source:
            return tensor
        if not detach:
            return tensor.to(target)
        if source == torch.float32 and target != torch.float16 and torch.is_autocast_enabled(tensor.device.type):
            warn_once(
                f"fairscale rounded a mixed-precision model's inputs to float16 even with compute_dtype={target}. "
                "fs_compat casts them to compute_dtype, so results will differ slightly."
            )
        return tensor.detach().to(target).requires_grad_(tensor.is_leaf and tensor.requires_grad)

    return apply_to_tensors(cast, args), apply_to_tensors(cast, kwargs)
