"""The older path of `internal.version`."""

from fs_compat.internal.version import torch_version

__all__ = ["torch_version"]
