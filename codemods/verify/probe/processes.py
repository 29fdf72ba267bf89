"""Follow the ranks that a script starts itself. They are forked, which costs a fraction of a spawn."""

import multiprocessing.context
import multiprocessing.process
import os
from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from . import child
from .journal import Journal
from .patching import Function, around
from .protocol import Job


class Processes:
    def __init__(self, job: Job, journal: Journal, on_new_rank: Callable[[], None]) -> None:
        self._job = job
        self._journal = journal
        self._on_new_rank = on_new_rank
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
            child.keep_output_apart(self._journal)
        earlier = sum(event["rank"] == rank and event["size"] == size for event in self._journal.events("joined"))
        self._journal.write("joined", rank=rank, size=size)
        return f"{size}-{earlier}"

    def _start_ranks(self, start: Function, fn: Function, *args: Any, **kwargs: Any) -> Any:
        if self._job["torchrun"] and not self._journal.events("joined"):
            self._journal.halt("starts_own_ranks")

        def run_rank(index: int, *arguments: Any) -> None:
            child.keep_output_apart(self._journal)
            self._journal.write("rank", rank=index)
            self._on_new_rank()
            try:
                fn(index, *arguments)
            except Exception as error:
                child.print_traceback(error)
                self._journal.write("exit", status=1)
                raise

        return start(run_rank, *args, **kwargs)

    def _report_exit(self, bootstrap: Function, *args: Any, **kwargs: Any) -> Any:
        status = bootstrap(*args, **kwargs)
        self._journal.write("exit", status=status)
        return status
