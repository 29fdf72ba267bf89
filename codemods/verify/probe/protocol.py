"""The messages between the command and the probe. They travel as JSON."""

import enum
from typing import Literal, TypedDict

PACKAGE = "_fs_migrate_probe"  # This package's name in the training environment.
JOB_VARIABLE = "FS_MIGRATE_VERIFY_JOB"

Isolation = Literal["namespace", "landlock", "none"]


class Job(TypedDict):
    """One run of the script."""

    folder: str  # Holds all that the run writes, the copy included.
    copy: str
    project: str
    isolation: Isolation
    writable: list[str]  # Real folders that the user has opened to the script.
    twins: dict[str, str]  # For real paths, "/" among them, what stands for them in `folder`. Empty with no isolation.
    command: list[str]
    ranks: int
    steps: int
    timeout: float
    torchrun: bool  # False if the script starts its own ranks.
    hide_fairscale: bool
    must_finish: bool  # Whether the code after the training loop gets the whole timeout.
    watched: dict[str, list[int]]  # The changed lines of each file.
    seeds: list[int]  # Given to every rank in place of its own, until an optimizer exists.


# "stopped": at a backward pass after the last step. "cut" and "slow": in the code after a loop that was ended early.
Ending = Literal["finished", "stopped", "cut", "slow", "crashed", "hung", "starts_own_ranks"]


class Exit(TypedDict):
    ending: Ending
    pid: int  # The first process seen to fail, or 0.
    status: int


class Quantity(str, enum.Enum):
    """What is compared. Within a step, a fault in one tends to cause those below it."""

    START = "initial weights"
    PRECISION = "precision"
    GRADIENT = "gradient after backward"
    APPLIED = "gradient given to the optimizer"
    NORM = "gradient norm"
    WEIGHTS = "weights"
    UPDATE = "update"
    BUFFER = "buffer"
    LOSS = "loss"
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


class Comparison(TypedDict):
    dtype: str
    tolerance: dict[str, float]
    losses: list[list[float | None]]  # Each side's, by step: the mean over ranks and backward passes.
    measures: list[Measure]
    obstacles: list[str]  # Each rules out a verdict of "equal".
    not_compared: list[str]
