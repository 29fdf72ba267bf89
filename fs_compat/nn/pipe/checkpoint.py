"""Which pass of a Pipe's checkpoint this thread is in. As on fairscale, `checkpoint_wrapper` has flags of its own."""

import contextlib
import contextvars
from collections.abc import Iterator

from fs_compat.nn._exports import lazy_exports

__all__ = ["is_checkpointing", "is_recomputing"]

_checkpointing = contextvars.ContextVar("checkpointing", default=False)
_recomputing = contextvars.ContextVar("recomputing", default=False)


def is_checkpointing() -> bool:
    """Whether the caller is in the first pass of a micro-batch that Pipe checkpoints."""
    return _checkpointing.get()


def is_recomputing() -> bool:
    """Whether Pipe is running the caller a second time, during backward. Use it to guard side effects."""
    return _recomputing.get()


def enable_checkpointing() -> contextlib.AbstractContextManager[None]:
    """Within this context `is_checkpointing()` is true."""
    return _raised(_checkpointing)


def enable_recomputing() -> contextlib.AbstractContextManager[None]:
    """Within this context `is_recomputing()` is true."""
    return _raised(_recomputing)


@contextlib.contextmanager
def _raised(flag: contextvars.ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


__getattr__, __dir__ = lazy_exports(__name__)
