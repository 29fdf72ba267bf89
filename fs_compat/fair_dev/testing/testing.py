"""A stand-in for a process group."""

from fs_compat.nn._exports import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)


class DummyProcessGroup:
    """Knows its rank and size, and cannot communicate."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size
