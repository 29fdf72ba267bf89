"""The insides of torch's `fully_shard`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fs_compat._torch.support import require_attributes


def _state_of(module: Any) -> Any:
    require_attributes(module, ["_get_fsdp_state"])
    state = module._get_fsdp_state()
    require_attributes(state, ["_lazy_init", "_fsdp_param_group", "_register_root_post_backward_final_callback"])
    return state


def distribute_like(template: DTensor, local: torch.Tensor) -> DTensor:
    """`DTensor.from_local` would move an offloaded shard to the mesh's device."""
    require_attributes(template, ["_spec"])
    return DTensor(local, template._spec, requires_grad=False)


def make_root(module: Any) -> None:
    """Do now what torch does in the root's first forward, so that it need not run first."""
    _state_of(module)._lazy_init()


def reducer(module: Any) -> Callable[[], None]:
    """Return the step that reduces the unit's gradients and frees its parameters.

    torch would trigger it by replacing the unit's inputs, which breaks code that changes them in place.
    """
    group = _state_of(module)._fsdp_param_group
    require_attributes(group, ["post_backward"])
    return group.post_backward  # type: ignore[no-any-return]


def final_callback_queuer(module: Any) -> Callable[[], None]:
    return _state_of(module)._register_root_post_backward_final_callback  # type: ignore[no-any-return]
