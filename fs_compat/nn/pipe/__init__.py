"""Pipeline parallelism in one process."""

from fs_compat.nn._exports import lazy_exports
from fs_compat.nn.pipe.checkpoint import is_checkpointing, is_recomputing
from fs_compat.nn.pipe.pipe import Pipe

__all__ = ["Pipe", "is_checkpointing", "is_recomputing"]
__getattr__, __dir__ = lazy_exports(__name__)
