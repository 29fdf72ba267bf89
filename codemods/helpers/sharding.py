"""What fairscale's FSDP did in one call, and torch's does in several."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import wrap
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def shard(module: Any, **options: Any) -> Any:
    """Shard a module. Parameters that a step leaves out get zero gradients."""
    fully_shard(module, **options)
    module.set_reduce_scatter_unused_params(True, recurse=False)
    return module


def casting_inputs(mp_policy: Any = None, **options: Any) -> dict[str, Any]:
    """The options for the root, which alone casts its inputs."""
    if mp_policy is not None:
        options["mp_policy"] = replace(mp_policy, cast_forward_inputs=True)
    return options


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


def load_full_state_dict(
    model: torch.nn.Module,
    state_dict: dict[str, Any],
    strict: bool = True,
) -> Any:
    """Load whole tensors. set_model_state_dict would miss absent keys."""
    shards = dict(state_dict)
    for name, own in model.state_dict().items():
        whole = shards.get(name)
        is_whole = whole is not None and not isinstance(whole, DTensor)
        if is_whole and isinstance(own, DTensor):
            shards[name] = distribute_tensor(
                shards[name].data,
                own.device_mesh,
                own.placements,
                src_data_rank=None,
            )
    return model.load_state_dict(shards, strict=strict)


def clip_sharded_grad_norm_(
    model: Any,
    max_norm: float,
    norm_type: float = 2.0,
) -> Any:
    """Clip by the norm over all ranks, also with offloaded or empty shards."""
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    mesh = grads[0].device_mesh
    shards = [grad.to_local() for grad in grads if grad.to_local().numel()]
    own = torch.nn.utils.get_total_norm(shards, norm_type).to(mesh.device_type)
    norms = DTensor.from_local(own.reshape(1), mesh, [Shard(0)]).full_tensor()
    total = torch.linalg.vector_norm(norms, float(norm_type))
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for part in shards:
        part.mul_(scale.to(part.device))
    return total


def gather_optimizer_state(model: torch.nn.Module, optimizer: Any) -> Any:
    """Call on every rank. Rank 0 gets the whole state, and the others None."""
    if not optimizer.state:  # torch would fill it by taking a step.
        return optimizer.state_dict()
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
    elif any(isinstance(key, int) for key in state or ()):
        cure = "use `fs-migrate convert`"
        raise ValueError(f"Optimizer state in the old format: {cure}.")
    else:
        options = StateDictOptions(
            full_state_dict=True,
            broadcast_from_rank0=True,
        )
        whole = state_dict if state else {}
        set_optimizer_state_dict(model, optimizer, whole, options=options)
