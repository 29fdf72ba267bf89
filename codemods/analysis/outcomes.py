"""Where a run may take code, and where it took it."""

import enum
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from fs_compat._tables.names import Feature


class Target(enum.Enum):
    FSDP2 = "fsdp2"
    FSDP1 = "fsdp1"
    COMPAT = "compat"


class Choices(NamedTuple):
    target: Target
    unsafe: bool
    accepted: Collection[Feature]  # They are not taken on to plain torch.


class Destination(enum.Enum):
    TORCH = "torch"
    COMPAT = "fs_compat"
    FAIRSCALE = "fairscale"  # Left as it is.


class Outcome(NamedTuple):
    feature: Feature
    destination: Destination
    paths: tuple[Path, ...]
