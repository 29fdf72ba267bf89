"""The attributes under which wrappers hold a module. They show up in the names of its parameters."""

FSDP_CHILD = "_fsdp_wrapped_module"  # fairscale's FSDP, and torch's
FLATTEN_CHILD = "_fpw_module"  # fairscale's FlattenParamsWrapper
CHECKPOINT_CHILD = "_checkpoint_wrapped_module"  # torch's checkpoint_wrapper
COMPILE_CHILD = "_orig_mod"  # torch.compile

FAIRSCALE_WRAPPERS = frozenset({FSDP_CHILD, FLATTEN_CHILD})
TORCH_WRAPPERS = frozenset({FSDP_CHILD, CHECKPOINT_CHILD, COMPILE_CHILD})
ALL_WRAPPERS = FAIRSCALE_WRAPPERS | TORCH_WRAPPERS


def without_wrappers(path: str, wrappers: frozenset[str] = ALL_WRAPPERS) -> str:
    """A dotted path as it would be in the model without those wrappers."""
    return ".".join(part for part in path.split(".") if part not in wrappers)
