"""Flat parameters, and the older home of `checkpoint_wrapper`."""

from typing import TYPE_CHECKING

from fs_compat.nn._exports import lazy_exports

if TYPE_CHECKING:
    from fs_compat.nn.checkpoint import checkpoint_wrapper
    from fs_compat.nn.misc.flatten_params_wrapper import FlattenParamsWrapper

__all__ = ["FlattenParamsWrapper", "checkpoint_wrapper"]
__getattr__, __dir__ = lazy_exports(__name__)
