"""The command line: the only part that prints. Each command is imported when it is asked for."""

import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from codemods.cli.terminal import print_error
from codemods.report.faults import describe_fault

COMMANDS = {
    "verify": "show that the old and the new code give the same results",
    "convert": "merge or reshard the checkpoints that fairscale wrote",
    "plan": "show how a model would be sharded",
    "explain": "say what a finding's code means",
}
EXIT_DONE, EXIT_PENDING, EXIT_ERROR, EXIT_INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        _spare_the_collector()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # Any path prints in any locale.
    command = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "rewrite"
    if command in COMMANDS and os.path.isdir(command) and all(argument.startswith("-") for argument in arguments):
        print(f"fs-migrate: {command} is a command; to migrate the folder, write ./{command}", file=sys.stderr)
    try:
        code: int = importlib.import_module(f"{__name__}.{command}").main(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print_error("interrupted; run the same command again to finish")
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # The reader has left, as `head` does. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_ERROR
    except Exception as error:  # Left alone, Python would exit 1, which means "pending".
        print_error(str(error) if isinstance(error, OSError) else describe_fault(error))
        return EXIT_ERROR
    return code


def _spare_the_collector() -> None:
    """Syntax trees live to the end of the process, so searching them for garbage, then or earlier, is wasted time."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
