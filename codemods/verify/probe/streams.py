"""CUDA's streams, events and transfers. CPU work is done in order, so there is never anything to wait for or move."""

from __future__ import annotations

import contextlib
import functools
import time
from typing import Any

import torch


def do_nothing(*args: Any, **kwargs: Any) -> None: ...


def _unchanged(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


class Event:
    __init__ = wait = synchronize = do_nothing
    _recorded = 0.0

    def record(self, stream: object = None) -> None:
        self._recorded = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Event) -> float:
        return 1000 * (end._recorded - self._recorded)


class Stream(contextlib.nullcontext):  # type: ignore[type-arg]
    wait_stream = wait_event = synchronize = do_nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


_STREAM = Stream()  # One for all, since fairscale asserts which stream is current.


def current(device: object = None) -> Stream:
    return _STREAM


@functools.lru_cache(maxsize=None)  # A second call would undo what has since been put around these.
def install() -> None:
    replacements: list[tuple[object, str, object]] = [
        (torch.cuda, "current_stream", current),
        (torch.cuda, "stream", contextlib.nullcontext),
        (torch.cuda, "synchronize", do_nothing),
        (torch.Tensor, "record_stream", do_nothing),
        (torch.Tensor, "cuda", _unchanged),
        (torch.Tensor, "pin_memory", _unchanged),
        (torch.nn.Module, "cuda", _unchanged),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
