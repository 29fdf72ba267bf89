"""The messages between the command and the probe. They travel as JSON."""

from __future__ import annotations

import enum
from typing import Literal, TypedDict

PACKAGE = "_fs_migrate_probe"  # This package's name in the training environment.
JOB_VARIABLE = "FS_MIGRATE_VERIFY_JOB"

Isolation = Literal["namespace", "landlock", "none"]
Device = Literal["cpu", "cuda"]
# What `import fairscale` gives. "real" is the same as "installed", even if the script calls fs_compat.install().
Fairscale = Literal["installed", "hidden", "real", "alias"]


class Installed(TypedDict):
    """What an environment holds."""

    torch: str
    fairscale: str  # Its version, or empty.
    fairscale_files: list[str]  # The package and its metadata.
    gpus: int


class Job(TypedDict):
    """One run of the script."""

    folder: str  # Holds all that the run writes, the copy included.
    copy: str
    project: str
    isolation: Isolation
    writable: list[str]  # Real folders that the user has opened to the script.
    twins: dict[str, str]  # For real paths, "/" among them, what stands for them in `folder`. Empty with no isolation.
    command: list[str]
    device: Device
    ranks: int
    steps: int
    calls: int  # The most that are recorded in a row, with no step between them.
    ends_at_calls: bool  # Whether that many end the loops of a script that has no optimizer yet.
    timeout: float
    torchrun: bool  # False if the script starts its own ranks.
    fairscale: Fairscale
    spare_packages: str  # A folder that comes last on the path, or empty.
    must_finish: bool  # Whether the code after the training loop gets the whole timeout.
    watched: dict[str, list[int]]  # The changed lines of each file.
    doubted: dict[str, list[int]]  # The lines of each file at which --unsafe overruled a doubt.
    seeds: list[int]  # Given to every rank in place of its own, until an optimizer exists.


# "stopped": at a backward pass after the last step. "cut" and "slow": in the code after a loop that was ended early.
# "starts_own_ranks" and "trains_later": the job has guessed wrong, and must be run again.
Ending = Literal["finished", "stopped", "cut", "slow", "crashed", "hung", "no_room", "starts_own_ranks", "trains_later"]


class Exit(TypedDict):
    ending: Ending
    pid: int  # The first process seen to fail, or 0.
    status: int


class Quantity(str, enum.Enum):
    """What is compared. Within a step, a fault in one tends to cause those below it."""

    START = "initial weights"
    PRECISION = "precision"
    OVERFLOW = "overflow"
    GRADIENT = "gradient after backward"
    APPLIED = "gradient given to the optimizer"
    NORM = "gradient norm"
    WEIGHTS = "weights"
    UPDATE = "update"
    BUFFER = "buffer"
    LOSS = "loss"
    OUTPUT = "output"
    SAVED = "saved data"


class Measure(TypedDict):
    """The relative error of one thing at one step, on the rank where it is worst."""

    step: int
    quantity: str
    name: str
    rank: int
    error: float
    limit: float
    detail: str


class Call(TypedDict):
    """A module call that was compared, with its worst error on any rank."""

    call: int  # Its number, from 1.
    step: int  # How many steps came before it.
    module: str
    place: str
    error: float


class Comparison(TypedDict):
    dtype: str
    tolerance: dict[str, float]
    losses: list[list[float | None]]  # Each side's, by step: the mean over ranks and backward passes.
    skipped: list[int]  # The steps that a scaler skipped in the original.
    calls: list[Call]
    drew_alike: bool  # Whether the generators were in the same state throughout, and called modules began alike.
    measures: list[Measure]
    obstacles: list[str]  # Each rules out a verdict of "equal".
    not_compared: list[str]
