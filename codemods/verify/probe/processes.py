"""Follow the ranks that a script starts itself. On the CPU they are forked, which costs a fraction of a spawn."""

from __future__ import annotations

import functools
import multiprocessing.context
import multiprocessing.process
import os
from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from .journal import Journal
from .output import keep_output_apart, print_traceback
from .patching import Function, around
from .protocol import Job


class Processes:
    def __init__(self, job: Job, journal: Journal, after_fork: Callable[[], None]) -> None:
        self._job = job
        self._journal = journal
        self._after_fork = after_fork
        if job["device"] == "cpu":  # CUDA does not survive a fork.
            contexts = vars(multiprocessing.context)["_concrete_contexts"]
            contexts["spawn"] = contexts["forkserver"] = contexts["fork"]
            multiprocessing.set_start_method("fork", force=True)
            around(multiprocessing, "set_start_method")(lambda *args, **kwargs: None)
        around(torch.multiprocessing, "start_processes")(self._start_ranks)
        around(multiprocessing.process.BaseProcess, "_bootstrap")(self._report_exit)

    def join(self, rank: int, size: int) -> str:
        """Note that this process joins a default group, and return a name that its peers will arrive at too."""
        is_known = os.getpid() in self._journal.ranks()
        if self._job["torchrun"] and not is_known:
            self._journal.halt("starts_own_ranks")
        if self._job["torchrun"] and size not in (1, self._job["ranks"]):
            raise SystemExit(f"fs-migrate verify: the script asks for {size} ranks, so pass --ranks {size}")
        if not is_known:
            keep_output_apart(self._journal)
        earlier = sum(event["rank"] == rank and event["size"] == size for event in self._journal.events("joined"))
        self._journal.write("joined", rank=rank, size=size)
        return f"{size}-{earlier}"

    def _start_ranks(self, start: Function, fn: Function, *args: Any, **kwargs: Any) -> Any:
        if self._job["torchrun"] and not self._journal.events("joined"):
            self._journal.halt("starts_own_ranks")
        after_fork = self._after_fork if self._job["device"] == "cpu" else None
        return start(functools.partial(_run_rank, self._job["folder"], after_fork, fn), *args, **kwargs)

    def _report_exit(self, bootstrap: Function, *args: Any, **kwargs: Any) -> Any:
        status = bootstrap(*args, **kwargs)
        self._journal.write("exit", status=status)
        return status


def _run_rank(folder: str, after_fork: Callable[[], None] | None, train: Function, index: int, *args: Any) -> None:
    journal = Journal(folder)
    keep_output_apart(journal)
    journal.write("rank", rank=index)
    if after_fork:
        after_fork()
    try:
        train(index, *args)
    except Exception as error:
        print_traceback(error)
        journal.write("exit", status=1)
        raise
