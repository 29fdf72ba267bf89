"""Say which modules become FSDP units, or are checkpointed. See docs/wrapping.md."""

from fs_compat.policies._apply import apply_policy
from fs_compat.policies._choosing import any_of, by_class, by_name, by_size, default_policy
from fs_compat.policies._policy import Policy, PolicyError

__all__ = ["Policy", "PolicyError", "any_of", "apply_policy", "by_class", "by_name", "by_size", "default_policy"]
