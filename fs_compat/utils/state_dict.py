"""The older path of `internal.state_dict`."""

from fs_compat.internal.state_dict import find_module_instances, replace_by_prefix_

__all__ = ["find_module_instances", "replace_by_prefix_"]
