"""fairscale's `nn`: sharding, wrapping, checkpointing, pipelines and experts."""

from typing import TYPE_CHECKING

from fs_compat.nn._exports import lazy_exports

# Not lazy: the function `wrap` must replace the submodule of the same name.
from fs_compat.nn.wrap import auto_wrap, config_auto_wrap_policy, default_auto_wrap_policy, enable_wrap, wrap

if TYPE_CHECKING:
    from fs_compat.nn.checkpoint import checkpoint_wrapper
    from fs_compat.nn.data_parallel import FullyShardedDataParallel, ShardedDataParallel
    from fs_compat.nn.misc import FlattenParamsWrapper
    from fs_compat.nn.moe import MOELayer, Top2Gate
    from fs_compat.nn.pipe import Pipe

__all__ = [
    "FlattenParamsWrapper",
    "FullyShardedDataParallel",
    "MOELayer",
    "Pipe",
    "ShardedDataParallel",
    "Top2Gate",
    "auto_wrap",
    "checkpoint_wrapper",
    "config_auto_wrap_policy",
    "default_auto_wrap_policy",
    "enable_wrap",
    "wrap",
]
__getattr__, __dir__ = lazy_exports(__name__)
