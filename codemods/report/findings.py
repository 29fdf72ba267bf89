"""What a run tells the user about one place in one file."""

import dataclasses
import enum
from pathlib import Path


class Severity(enum.Enum):
    NOTE = "note"  # Worth knowing; exit 0.
    ACTION = "action"  # Left for a person; exit 1.
    ERROR = "error"  # The run could not do its job here; exit 2.


@dataclasses.dataclass(frozen=True)
class Kind:
    """One stable finding code. `fs-migrate explain`, the docs and the tests all read these fields."""

    code: str
    name: str
    severity: Severity
    reason: str
    advice: str
    before: str = ""
    after: str = ""


@dataclasses.dataclass(frozen=True)
class Location:
    """Lines and columns count from 1, in characters; line 0 means the whole file. Notebooks count within a cell."""

    path: Path
    line: int = 0
    column: int = 0
    source_line: str = ""
    cell: int | None = None


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: Kind
    location: Location
    message: str
    holds_back: str = ""  # The feature that is on fs_compat for this reason.
