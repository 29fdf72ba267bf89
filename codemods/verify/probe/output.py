"""Put what a process prints where the command will look for it."""

from __future__ import annotations

import faulthandler
import os
import signal
import traceback

from .journal import Journal, flush_output
from .protocol import JOB_VARIABLE

STACK_SIGNAL = signal.SIGURG  # Cluster scripts take SIGUSR1 and SIGUSR2 for themselves.


def keep_output_apart(journal: Journal) -> None:
    """Give this process its own files for output and for its stack."""
    flush_output()
    output = os.open(journal.output_file(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(output)
    stack = os.open(journal.stack_file(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(STACK_SIGNAL, stack, all_threads=False)


def print_traceback(error: BaseException) -> None:
    """Print it where the command will look. Of the frames outside the project, the last few are enough."""
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not frame.filename.startswith((os.path.dirname(__file__), "<frozen "))]
    scratch = os.path.dirname(os.environ[JOB_VARIABLE])
    report.stack[:] = [frame for frame in frames[:-2] if frame.filename.startswith(scratch)] + frames[-2:]
    flush_output()
    os.write(2, "".join(report.format()).encode(errors="replace"))
