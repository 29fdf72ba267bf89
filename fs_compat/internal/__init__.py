"""The small helpers that code imports beside fairscale's main features."""

from fs_compat.internal.version import torch_version

__all__ = ["torch_version"]
