"""Data-parallel wrappers."""

from typing import TYPE_CHECKING

from fs_compat.nn._exports import lazy_exports

if TYPE_CHECKING:
    from fs_compat.nn.data_parallel.fully_sharded_data_parallel import (
        FullyShardedDataParallel,
        TrainingState,
        auto_wrap_bn,
        get_fsdp_instances,
        no_pre_load_state_dict_hook,
    )
    from fs_compat.nn.data_parallel.sharded_ddp import ShardedDataParallel

__all__ = [
    "FullyShardedDataParallel",
    "ShardedDataParallel",
    "TrainingState",
    "auto_wrap_bn",
    "get_fsdp_instances",
    "no_pre_load_state_dict_hook",
]
__getattr__, __dir__ = lazy_exports(__name__)
