"""The insides of torch's `fully_shard`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from fs_compat._torch.support import require_attributes


class BackwardSteps(NamedTuple):
    """What torch does in a unit's backward, to be called at the right time."""

    # torch would trigger this by replacing the unit's inputs, which breaks code that changes them in place.
    reduce_and_reshard: Callable[[], None]
    # Waits for the reductions at the end of the pass. Asking again in one pass does nothing.
    queue_final_callback: Callable[[], None]


def backward_steps(module: nn.Module) -> BackwardSteps:
    require_attributes(fully_shard, ["state"])
    state = fully_shard.state(module)  # type: ignore[attr-defined]
    require_attributes(state, ["_fsdp_param_group", "_register_root_post_backward_final_callback"])
    require_attributes(state._fsdp_param_group, ["post_backward"])
    return BackwardSteps(state._fsdp_param_group.post_backward, state._register_root_post_backward_final_callback)


def distribute_like(template: Any, local: torch.Tensor) -> DTensor:
    """`DTensor.from_local` would move an offloaded shard to the mesh's device."""
    require_attributes(template, ["_spec"])
    return DTensor(local, template._spec, requires_grad=False)
