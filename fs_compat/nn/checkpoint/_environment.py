"""The state around a forward, for code that builds its own checkpointing from fairscale's helpers."""

import contextlib
from typing import Any

import torch


def get_rng_state() -> dict[str, Any]:
    """The random state of the CPU, and of the current GPU if there is one."""
    state = {"torch_rng_state": torch.get_rng_state()}
    if torch.cuda.is_available():
        state.update(cuda_rng_state=torch.cuda.get_rng_state())
    return state


def set_rng_state(state: dict[str, Any]) -> None:
    """Go back to what `get_rng_state` gave."""
    if "cuda_rng_state" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda_rng_state"])
    torch.set_rng_state(state["torch_rng_state"])


def is_autocast_enabled() -> bool:
    """Whether autocast is on for GPUs."""
    return torch.is_autocast_enabled()


def autocast(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Turn autocast on for GPUs, in float16. False leaves it as it is."""
    if not enabled:
        return contextlib.nullcontext()
    return torch.autocast("cuda", torch.float16)
