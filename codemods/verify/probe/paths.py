"""`Path.is_relative_to`, which Python 3.8 lacks."""

from __future__ import annotations

from pathlib import Path


def is_within(path: Path, *folders: str | Path) -> bool:
    for folder in folders:
        parts = Path(folder).parts
        if path.parts[: len(parts)] == parts:
            return True
    return False
