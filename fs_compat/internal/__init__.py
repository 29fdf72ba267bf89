"""The small helpers that code imports beside fairscale's main features."""

from fs_compat.internal.version import torch_version
from fs_compat.nn._exports import lazy_exports

__all__ = ["torch_version"]
__getattr__, __dir__ = lazy_exports(__name__)
