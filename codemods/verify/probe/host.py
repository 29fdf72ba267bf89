"""The one process that imports torch. It answers the command's requests, and every rank is forked from it."""

from __future__ import annotations

import contextlib
import gc
import importlib.metadata
import importlib.util
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import torch

from . import comparison, isolation, patching, supervisor, torch_private
from .protocol import Installed


def serve(scratch: str, replies: int) -> None:
    """Answer each line of standard input, until it is closed."""
    for name in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, lambda *_: sys.exit(1))
    for module in [*torch_private.SLOW_IMPORTS, f"{__package__}.instruments"]:
        with contextlib.suppress(ModuleNotFoundError):  # An older torch lacks some.
            importlib.import_module(module)  # Once here, or else once in every rank.
    patching.index_modules()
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
            elif "installed" in request:
                reply = _installed()
            else:
                reply = comparison.compare(*request["compare"])
            with open(replies, "w", closefd=False) as pipe:
                print(json.dumps(reply), file=pipe)
    except (BrokenPipeError, EOFError):
        pass
    shutil.rmtree(scratch, ignore_errors=True)  # The command may have been killed before it could.
    os._exit(0)


def _installed() -> Installed:
    version, files = "", []
    if (spec := importlib.util.find_spec("fairscale")) and spec.origin:
        package = Path(spec.origin).parent
        version, files = "of unknown version", [str(path) for path in [package, *package.parent.glob("fairscale-*")]]
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version("fairscale")
    return Installed(torch=str(torch.__version__), fairscale=version, fairscale_files=files, gpus=_count_gpus())


def _count_gpus() -> int:
    """In a process of its own: once this one has started CUDA, no fork of it can."""
    if (pid := os.fork()) == 0:
        try:
            os._exit(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        finally:
            os._exit(0)
    return os.WEXITSTATUS(os.waitpid(pid, 0)[1])
