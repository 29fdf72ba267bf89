"""The one process that imports torch. It answers the command's requests, and every rank is forked from it."""

import gc
import importlib
import json
import os
import shutil
import signal
import sys

from . import comparison, isolation, supervisor, torch_private


def serve(scratch: str, replies: int) -> None:
    """Answer each line of standard input, until it is closed."""
    for name in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, lambda *_: sys.exit(1))
    for module in [torch_private.SLOW_IMPORT, "torch.distributed.checkpoint.state_dict", f"{__package__}.instruments"]:
        importlib.import_module(module)  # Once here, or else once in every rank.
    gc.freeze()  # Or each rank's collector would copy every page of this heap.
    supervisor.adopt_orphans()
    try:
        os.write(replies, b"null\n")
        for line in sys.stdin:
            request = json.loads(line)
            if "run" in request:
                reply: object = supervisor.run(request["run"], private_descriptor=replies)
            elif "isolation" in request:
                reply = isolation.best_available(scratch)
            else:
                reply = comparison.compare(*request["compare"])
            with open(replies, "w", closefd=False) as pipe:
                print(json.dumps(reply), file=pipe)
    except (BrokenPipeError, EOFError):
        pass
    shutil.rmtree(scratch, ignore_errors=True)  # The command may have been killed before it could.
    os._exit(0)
