"""Write one rank's records, with what each step or call has cost on a GPU."""

from __future__ import annotations

import contextlib
import time
import zlib
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

import torch

from . import torch_private
from .journal import Journal


class Records:
    def __init__(self, journal: Journal, device: str) -> None:
        self.steps = 0  # How many are written, skipped ones too.
        self._journal = journal
        self._on_gpu = device == "cuda"
        self._save = torch.save  # Before it is watched.
        self._own_seconds = 0.0

    def clock(self) -> float:
        """The seconds that the script has had: it stands still while records are made."""
        if self._has_gpu():
            torch.cuda.synchronize()
        return time.perf_counter() - self._own_seconds

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Within it, the GPU's work is done, so that offloaded gradients can be read."""
        start = self.clock()
        with torch_private.without_function_modes():
            yield
        self._own_seconds = time.perf_counter() - start

    def write(self, kind: str, record: object, **fields: Any) -> None:
        file = self._journal.folder / f"{uuid4().hex}.record"
        try:
            self._save(record, file)
        except (OSError, RuntimeError):  # torch's own writer raises the second.
            for written in self._journal.folder.glob("*.record"):  # Or there is no room to say so.
                written.unlink(missing_ok=True)
            self._journal.halt("no_room")
        peak = torch.cuda.max_memory_allocated() if self._has_gpu() else 0
        self._journal.write(kind, file=file.name, peak=peak, **fields)

    def random_state(self) -> int:
        """A checksum of the generators, which shows whether two runs have drawn alike."""
        state = torch.get_rng_state().tolist()
        if self._has_gpu() or not self._on_gpu:
            state += torch.cuda.get_rng_state().tolist()
        return zlib.crc32(bytes(state))

    def _has_gpu(self) -> bool:
        return self._on_gpu and torch.cuda.is_initialized()
