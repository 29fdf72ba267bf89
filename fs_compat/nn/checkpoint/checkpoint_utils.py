"""An aid for code that calls torch's reentrant checkpoint itself."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fs_compat._torch.recomputation import BatchNorm
from fs_compat.nn.checkpoint._passes import current

_PAUSED = "_fs_compat_statistics_paused"


def patch_batchnorm(module: nn.Module) -> list[RemovableHandle]:
    """Stop the BatchNorm layers in `module` from updating their statistics under `no_grad`. Return the hooks."""
    handles = []
    for layer in module.modules():
        if isinstance(layer, BatchNorm) and not hasattr(layer, "disable_patch_batchnorm"):
            handles.append(layer.register_forward_pre_hook(_pause))
            handles.append(layer.register_forward_hook(_resume, always_call=True))
    return handles


def _pause(layer: Any, inputs: Any) -> None:
    # Under `checkpoint_wrapper` the first pass is the one that updates them.
    if layer.track_running_stats and not torch.is_grad_enabled() and not current.first:
        layer.track_running_stats = False
        setattr(layer, _PAUSED, True)


def _resume(layer: Any, inputs: Any, output: Any) -> None:
    if vars(layer).pop(_PAUSED, False):
        layer.track_running_stats = True
