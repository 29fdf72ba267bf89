"""Helpers for the keys of state dicts."""

from typing import Any

from torch import nn


def find_module_instances(module: nn.Module, search_class: type[nn.Module]) -> list[tuple[str, nn.Module]]:
    """List the modules of a class, each with the prefix of its state-dict keys."""
    found: list[tuple[str, nn.Module]] = [("", module)] if isinstance(module, search_class) else []
    for name, child in module.named_children():
        found += [(f"{name}.{path}", match) for path, match in find_module_instances(child, search_class)]
    return found


def replace_by_prefix_(state_dict: dict[str, Any], old_prefix: str, new_prefix: str) -> None:
    """Rename, in place, the keys that start with `old_prefix`. They move to the end."""
    if old_prefix == new_prefix:
        raise ValueError(f"The old and the new prefix are both {old_prefix!r}; they must be distinct.")
    moved = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(old_prefix)}
    state_dict.update((new_prefix + key.removeprefix(old_prefix), value) for key, value in moved.items())
