"""What fairscale's FSDP did in one call, and torch's does in several."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import (
    FSDPModule,
    FullStateDictConfig,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._runtime_utils import _reshard
from torch.distributed.fsdp.wrap import wrap
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def shard(
    module: Any,
    flat: bool = True,
    state_dict_device: Any = None,
    state_dict_on_rank_0_only: bool = False,
    **options: Any,
) -> Any:
    """`fully_shard`, set up so that training gives the results that it did."""
    if torch.distributed.get_world_size() == 1:
        options["reshard_after_forward"] = True  # Keep no stale copy.
    for parameter in module.parameters():
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()
    _add_first_hook(module, _show_inputs)
    fully_shard(module, **options)
    _hide_inputs_if_root(module)
    # A root stays gathered after its forward. zero_grad must reach the shards.
    shards = list(module.parameters())
    module.parameters = lambda recurse=True: iter(shards)
    if flat:
        # Unused parameters get zero gradients, and autocast keeps no weights.
        module.set_reduce_scatter_unused_params(True, recurse=False)
        module.register_forward_hook(lambda *_: torch.clear_autocast_cache())
    _allow_unfreezing(module)
    _cast_root_inputs(module, options.get("mp_policy"))
    _cast_buffers_once(module, options.get("mp_policy"))
    if state_dict_device is not None:
        module._saves_to = state_dict_device
    if state_dict_on_rank_0_only:
        module._saves_nothing = torch.distributed.get_rank() > 0
    return module


def shard_fsdp1(
    module: Any,
    state_dict_device: Any = None,
    state_dict_on_rank_0_only: bool = False,
    **options: Any,
) -> Any:
    """torch's FSDP1, set up so that training gives the results that it did."""
    if not torch.cuda.is_available():
        options["device_id"] = torch.device("cpu")
    _add_first_hook(module, _show_inputs)
    unit: Any = FSDP(module, **options)
    _hide_inputs_if_root(unit)
    _cast_root_inputs(unit, options.get("mixed_precision"))
    _cast_buffers_once(unit, options.get("mixed_precision"))
    if state_dict_device is not None:
        unit._saves_to = state_dict_device
    if state_dict_on_rank_0_only:
        unit._saves_nothing = torch.distributed.get_rank() > 0
    return unit


def _add_first_hook(module: Any, hook: Any) -> Any:
    register = module.register_forward_pre_hook
    return register(hook, prepend=True, with_kwargs=True)


def _hide_inputs_if_root(unit: Any) -> None:
    """torch would move the root's inputs, and copy its lists and dicts."""
    for part in unit.modules():
        part._is_outermost = part is unit
    _add_first_hook(unit, _hide_inputs)


def _hide_inputs(unit: Any, args: Any, kwargs: Any) -> Any:
    if unit._is_outermost:
        return (), {"_inputs": lambda: (args, kwargs)}
    return None


def _show_inputs(module: Any, args: Any, kwargs: Any) -> Any:
    return kwargs["_inputs"]() if "_inputs" in kwargs else None


def _cast_root_inputs(unit: Any, policy: Any) -> None:
    """Only the root casts, only float32, and no gradient flows back."""

    def cast(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype is torch.float32:
            needs_grad = value.is_leaf and value.requires_grad
            rounded = value.detach().to(policy.param_dtype)
            return rounded.requires_grad_(needs_grad)
        if isinstance(value, dict):
            value = copy.copy(value)
            for key in value:
                value[key] = cast(value[key])
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(cast, value))
        elif isinstance(value, (list, tuple)):
            return type(value)(map(cast, value))
        return value

    def hook(module: Any, args: Any, kwargs: Any) -> Any:
        return cast((args, kwargs)) if module._is_outermost else None

    if policy and policy.param_dtype:
        _add_first_hook(unit, hook)


def _cast_buffers_once(unit: Any, policy: Any) -> None:
    """The root's first use casts float buffers to their unit's dtype."""

    def cast(module: Any, dtype: torch.dtype) -> None:
        dtype = vars(module).get("_buffer_dtype", dtype)
        for name, buffer in list(module._buffers.items()):
            if buffer is not None and buffer.is_floating_point():
                setattr(module, name, buffer.to(dtype))
        for child in module.children():
            cast(child, dtype)

    def cast_again(module: Any, *_: Any) -> None:
        if module._is_outermost:
            cast(module, torch.float32)

    def cast_first(module: Any, *_: Any) -> None:
        if not module._has_cast_buffers:
            module._has_cast_buffers = True
            cast_again(module)

    unit._buffer_dtype = (policy and policy.param_dtype) or torch.float32
    unit._has_cast_buffers = False
    _add_first_hook(unit, cast_first)
    unit.register_state_dict_pre_hook(cast_first)
    unit.register_load_state_dict_pre_hook(cast_first)
    if unit._buffer_dtype != torch.float32:
        unit.register_state_dict_post_hook(cast_again)


def _allow_unfreezing(unit: Any) -> None:
    """The gathered parameters keep the `requires_grad` that they first had."""

    def hook(module: Any, args: Any) -> None:
        gathered = torch.nn.Module.parameters(module)
        for own in module.parameters():
            next(gathered).requires_grad_(own.requires_grad)

    unit.register_forward_pre_hook(hook)


def auto_wrap(
    module: Any,
    policy: Any,
    wrap_root: bool = True,
    **options: Any,
) -> Any:
    """Wrap the submodules that the policy picks, children first."""

    def visit(part: Any) -> tuple[Any, int]:
        size, wrapped = sum(p.numel() for p in part.parameters()), 0
        if not policy(part, True, size):
            return part, 0
        for name, child in part.named_children():
            child, child_size = visit(child)
            setattr(part, name, child)
            wrapped += child_size
        is_picked = policy(part, False, size - wrapped)
        if is_picked and (wrap_root or part is not module):
            return wrap(part, **options), size
        return part, wrapped

    return visit(module)[0]


def auto_wrap_by_function(module: Any, policy: Any, **options: Any) -> Any:
    """The same, for a policy that is also told which module is the root."""

    def picks(part: Any, recurse: bool, size: int) -> Any:
        return policy(
            module=part,
            recurse=recurse,
            unwrapped_params=size,
            module_is_root=part is module,
        )

    return auto_wrap(module, picks, **options)


@contextmanager
def no_sync(model: Any) -> Iterator[None]:
    """Accumulate gradients on each rank, without reducing them."""
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        model.set_requires_gradient_sync(True)


@contextmanager
def summon_full_params(model: Any) -> Iterator[None]:
    """Show the whole parameters, to read. A change to them would be lost."""
    for part in model.modules():
        if isinstance(part, FSDPModule):
            part.unshard()
    try:
        yield
    finally:
        _free_gathered(model)


def _free_gathered(model: Any) -> None:
    for part in model.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def full_state_dict(model: Any) -> Any:
    """Call on every rank. A copy of the whole weights, not their shards."""
    state_dict = model.state_dict()
    shards = [t for t in state_dict.values() if isinstance(t, DTensor)]
    home = shards[0].device if shards else None  # The CPU, if offloaded.
    return _copy_sharded_entries(model, state_dict, home)


def full_state_dict_fsdp1(model: Any) -> Any:
    """Call on every rank. A copy of the whole weights, as they are now."""
    is_module = isinstance(model, torch.nn.Module)
    units = FSDP.fsdp_modules(model) if is_module else []
    for unit in units:
        is_sharded = unit._handle and unit._handle.uses_sharded_strategy
        if is_sharded and unit._is_root is not None:
            _reshard(unit, unit._handle, True)  # Or an old copy is saved.
    is_offloaded = any(unit.cpu_offload.offload_params for unit in units)
    if not is_offloaded and not hasattr(model, "_saves_to"):
        return _copy_sharded_entries(model, model.state_dict(), None)
    kind = StateDictType.FULL_STATE_DICT
    config = FullStateDictConfig(offload_to_cpu=torch.cuda.is_available())
    with FSDP.state_dict_type(model, kind, config):
        return _copy_sharded_entries(model, model.state_dict(), "cpu")


def _copy_sharded_entries(model: Any, state_dict: Any, device: Any) -> Any:
    if not isinstance(model, torch.nn.Module):
        return state_dict
    parts = model.named_modules()
    paths = [path for path, part in parts if "_is_outermost" in vars(part)]
    prefixes = tuple(f"{path}." if path else "" for path in paths)
    is_wanted = not getattr(model, "_saves_nothing", False)
    for name, value in list(state_dict.items()):
        if isinstance(value, DTensor):
            own: Any = value.to(value.device_mesh.device_type)
            value = own.full_tensor()
        if not is_wanted:
            del state_dict[name]
        elif name.startswith(prefixes) and isinstance(value, torch.Tensor):
            dtype = torch.float32 if value.is_floating_point() else None
            place = getattr(model, "_saves_to", device)
            state_dict[name] = value.to(place, dtype, copy=True)
    return state_dict


def load_full_state_dict(
    model: Any,
    state_dict: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Load whole tensors. set_model_state_dict would miss absent keys."""
    shards = copy.copy(state_dict)
    is_module = isinstance(model, torch.nn.Module)
    for name, own in model.state_dict().items() if is_module else ():
        whole = shards.get(name)
        is_whole = whole is not None and not isinstance(whole, DTensor)
        if is_whole and isinstance(own, DTensor):
            shards[name] = distribute_tensor(
                shards[name].data,
                own.device_mesh,
                own.placements,
                src_data_rank=None,
            )
    return model.load_state_dict(shards, *args, **kwargs)


def clip_sharded_grad_norm_(
    model: Any,
    max_norm: float,
    norm_type: float = 2.0,
) -> Any:
    """Clip by the norm over all ranks, also with offloaded or empty shards."""
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    if not grads:
        return torch.tensor(0.0)
    mesh = grads[0].device_mesh
    shards = [grad.to_local() for grad in grads if grad.to_local().numel()]
    own = torch.nn.utils.get_total_norm(shards, norm_type).to(mesh.device_type)
    norms = DTensor.from_local(own.reshape(1), mesh, [Shard(0)]).full_tensor()
    total = torch.linalg.vector_norm(norms, float(norm_type))
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for part in shards:
        part.mul_(scale.to(part.device))
    return total


def clip_optimizer_grad_norm_(
    optimizer: Any,
    max_norm: float,
    norm_type: float = 2.0,
) -> Any:
    groups = optimizer.param_groups
    parameters = [p for group in groups for p in group["params"]]
    return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


def gather_optimizer_state(model: torch.nn.Module, optimizer: Any) -> Any:
    """Call on every rank. Rank 0 gets the whole state, and the others None."""
    if not optimizer.state:  # torch would fill it by taking a step.
        return optimizer.state_dict()
    _free_gathered(model)  # Or torch finds no names for the shards.
    on_gpu = torch.distributed.get_backend() != "gloo"
    options = StateDictOptions(full_state_dict=True, cpu_offload=on_gpu)
    state_dict = get_optimizer_state_dict(model, optimizer, options=options)
    return state_dict if torch.distributed.get_rank() == 0 else None


def own_optimizer_state(model: torch.nn.Module, optimizer: Any) -> Any:
    """For one file per rank: rank 0 gets it all, the others the settings."""
    settings = {"param_groups": optimizer.state_dict()["param_groups"]}
    return gather_optimizer_state(model, optimizer) or settings


def load_optimizer_state(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    state_dict: Any,
) -> None:
    """Give each rank its shard of the optimizer state that rank 0 holds."""
    state = (state_dict or {}).get("state")
    if state == {}:
        optimizer.load_state_dict(state_dict)
        return
    if any(isinstance(key, int) for key in state or ()):
        cure = "use `fs-migrate convert`"
        raise ValueError(f"Optimizer state in the old format: {cure}.")
    saved: list[Any] = [None, None]
    if state:
        saved = [list(state), state_dict["param_groups"]]
    torch.distributed.broadcast_object_list(saved)
    names, groups = saved
    _free_gathered(model)
    own = dict(model.named_parameters())
    if isinstance(model, FSDPModule) and not own.keys() >= set(names):
        raise ValueError("The saved optimizer state is another model's.")
    # torch fills in what to load by a step, which needs the saved settings,
    # and parameters that train and have no gradients.
    _copy_settings(groups, optimizer)
    before = {p: (p.grad, p.requires_grad) for p in model.parameters()}
    for parameter in before:
        parameter.grad, parameter.requires_grad = None, True
    optimizer.state.clear()
    options = StateDictOptions(
        full_state_dict=True,
        broadcast_from_rank0=True,
        strict=False,
    )
    whole = copy.copy(state_dict) if state else {}
    set_optimizer_state_dict(model, optimizer, whole, options=options)
    _copy_settings(groups, optimizer)  # Only rank 0 may have got them all.
    for name, parameter in own.items():
        parameter.grad, parameter.requires_grad = before[parameter]
        if isinstance(parameter, DTensor) and name not in names:
            optimizer.state.pop(parameter, None)  # It has not trained yet.


def _copy_settings(groups: Any, optimizer: Any) -> None:
    if len(groups) != len(optimizer.param_groups):
        raise ValueError("The saved optimizer has another number of groups.")
    for index, group in enumerate(optimizer.param_groups):
        group.update(groups[index], params=group["params"])
