"""What a conversion tells its caller."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


class ConvertError(ValueError):
    """The checkpoint cannot be read or written as asked. Nothing was written."""


@dataclass(frozen=True, kw_only=True)
class Report:
    kind: str
    files: tuple[Path, ...]  # in the order of their ranks
    order: str  # what that order rests on
    models: tuple[str, ...]  # keys in the user's dict; "" is the whole file
    optimizers: tuple[str, ...]
    units: int  # 0 where the files do not say
    parameters: int
    dtypes: tuple[str, ...]
    bytes_read: int
    notes: tuple[str, ...]  # worth knowing
    problems: tuple[str, ...]  # training state that the output lacks
    tensors_written: int = 0
    bytes_written: int = 0


def some(names: Iterable[object], limit: int = 5) -> str:
    """A list for a message: "a, b and 3 more"."""
    items = list(map(str, names))
    text = ", ".join(items[:limit])
    if len(items) > limit:
        text += f" and {len(items) - limit} more"
    return text
