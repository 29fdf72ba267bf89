"""Fork the ranks of one run, watch them, and leave none behind."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import select
import signal
import sys
import time
from pathlib import Path

from . import child, isolation
from .journal import Journal
from .output import STACK_SIGNAL
from .protocol import Ending, Exit, Job

_SECONDS_AFTER_TRAINING = 60
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of whatever the script detaches, so that it can be found and ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def run(job: Job, private_descriptor: int) -> Exit:
    ranks = _Ranks(job, private_descriptor)
    try:
        return ranks.watch()
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        ranks.kill()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


class _Ranks:
    def __init__(self, job: Job, private_descriptor: int) -> None:
        self._job = job
        self._private_descriptor = private_descriptor
        self._journal = Journal(job["folder"])
        self._shared_before = isolation.in_shared_memory()  # Now, since ranks may share what rank 0 puts there.
        self._forked: list[int] = []
        self._statuses: dict[int, int] = {}

    def watch(self) -> Exit:
        # Rank 0 goes first: only running it shows whether the script wants other ranks, or starts them itself.
        self._fork(0)
        deadline, patience = time.monotonic() + self._job["timeout"], math.inf
        while time.monotonic() < deadline:
            if select.select([sys.stdin], [], [], 0.02)[0]:
                raise EOFError("the command has gone")
            self._reap()
            if failure := self._failure():
                return failure
            if ending := self._ending():
                return Exit(ending=ending, pid=0, status=0)
            if self._job["torchrun"] and (joined := self._journal.events("joined")):
                for rank in range(len(self._forked), max(event["size"] for event in joined)):
                    self._fork(rank)
            if not self._job["must_finish"] and self._journal.events("left_loop", "enough_calls"):
                patience = min(patience, time.monotonic() + _SECONDS_AFTER_TRAINING)
            if time.monotonic() > patience:
                if not all(map(_is_in_collective, self._stacks())):
                    return Exit(ending="slow", pid=0, status=0)
                patience = math.inf  # It looks like a deadlock, which no early end of a loop excuses.
        self._stacks()
        return Exit(ending="hung", pid=0, status=0)

    def _fork(self, rank: int) -> None:
        if (pid := os.fork()) == 0:
            try:
                os.close(self._private_descriptor)
                os.setpgid(0, 0)
                child.run_script(self._job, rank, self._shared_before)
            finally:
                os._exit(1)
        self._forked.append(pid)

    def _reap(self) -> None:
        for pid in self._forked:
            if pid not in self._statuses and (found := os.waitpid(pid, os.WNOHANG))[0]:
                status = found[1]
                self._statuses[pid] = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)

    def _failure(self) -> Exit | None:
        # A killed rank says nothing itself, while its peers complain of the lost connection.
        ranks = self._journal.ranks()
        failures = [(pid, status) for pid, status in self._statuses.items() if status < 0]
        failures += [(e["pid"], e["status"]) for e in self._journal.events("exit") if e["pid"] in ranks]
        failures += self._statuses.items()
        return next((Exit(ending="crashed", pid=pid, status=status) for pid, status in failures if status), None)

    def _ending(self) -> Ending | None:
        at_once: list[Ending] = ["starts_own_ranks", "trains_later", "no_room", "cut"]
        for ending in at_once:
            if self._journal.events(ending):
                return ending
        if stopped := self._journal.events("stopped"):
            idle = {event["pid"] for event in stopped + self._journal.events("exit")} | set(self._statuses)
            return "stopped" if idle >= set(self._journal.ranks()) else None
        return "finished" if len(self._statuses) == len(self._forked) else None

    def _stacks(self) -> list[str]:
        gone = {event["pid"] for event in self._journal.events("exit")} | set(self._statuses)
        files = []
        for pid in {*self._forked, *self._journal.ranks()} - gone:
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                os.truncate(self._journal.stack_file(pid), 0)
                os.kill(pid, STACK_SIGNAL)
                files.append(self._journal.stack_file(pid))
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline and not all(file.exists() and file.stat().st_size for file in files):
            time.sleep(0.05)
        time.sleep(0.2)  # A stack is written a word at a time.
        ranks = self._journal.ranks()
        return [file.read_text(errors="replace") for file in files if int(file.stem) in ranks]

    def kill(self) -> None:
        for pid in self._forked:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        children = [pid for pid in self._forked if pid not in self._statuses]
        while children := children or _adopted():
            for pid in children:
                os.kill(pid, signal.SIGKILL)
            while children:
                os.waitpid(children.pop(), 0)


def _is_in_collective(stack: str) -> bool:
    innermost = stack.partition("File ")[2].partition("\n")[0]
    return os.path.join("torch", "distributed") in innermost


def _adopted() -> list[int]:
    children = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(path.parent.name))
    return children
