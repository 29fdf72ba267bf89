"""The helpers, at the paths that they had in fairscale 0.4.6."""

from fs_compat.internal.version import torch_version

__all__ = ["torch_version"]
