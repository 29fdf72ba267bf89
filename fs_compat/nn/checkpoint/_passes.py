"""Which pass of a checkpoint this thread is in."""

import contextlib
import threading
from collections.abc import Iterator

from torch import nn


class _Passes(threading.local):
    first = False
    second = False
    disabled = False
    questions = 0  # How often users' code has asked which pass it is in.
    calls: list[nn.Module] | None = None  # Within `recorded_calls`.


current = _Passes()


@contextlib.contextmanager
def _switched_on(flag: str) -> Iterator[None]:
    before = getattr(current, flag)
    setattr(current, flag, True)
    try:
        yield
    finally:
        setattr(current, flag, before)


@contextlib.contextmanager
def recorded_calls() -> Iterator[list[nn.Module]]:
    """Give a list that gains a module each time that one is checkpointed."""
    outside, current.calls = current.calls, []
    try:
        yield current.calls
    finally:
        current.calls = outside


def disable_checkpointing() -> contextlib.AbstractContextManager[None]:
    """Within this context, checkpointed modules keep their activations."""
    return _switched_on("disabled")


def enable_checkpointing() -> contextlib.AbstractContextManager[None]:
    """Within this context `is_checkpointing()` is true.

    It does not undo `disable_checkpointing`.
    """
    return _switched_on("first")


def enable_recomputing() -> contextlib.AbstractContextManager[None]:
    """Within this context `is_recomputing()` is true."""
    return _switched_on("second")


def is_checkpointing_disabled() -> bool:
    """Whether the caller is inside `disable_checkpointing`."""
    return current.disabled


def is_checkpointing() -> bool:
    """Whether the caller is in the first pass of a checkpointed forward."""
    _count_question()
    return current.first


def is_recomputing() -> bool:
    """Whether the caller is in the second pass, which runs during backward.

    Use it to guard side effects.
    """
    _count_question()
    return current.second


def _count_question() -> None:
    if current.first:
        current.questions += 1
