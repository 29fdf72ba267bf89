"""Turn a fresh process into one that runs the user's script under watch."""

from __future__ import annotations

import atexit
import importlib.machinery
import json
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import threading
import types
from pathlib import Path
from typing import Any

from . import detours, imports, isolation, loops, writes
from .journal import Journal, flush_output
from .output import keep_output_apart, print_traceback
from .protocol import JOB_VARIABLE, Job


def run_script(job: Job, rank: int, shared_before: list[str]) -> None:
    """Run the job's command in this forked process, and exit as Python would."""
    journal = Journal(job["folder"])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    keep_output_apart(journal)
    tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp(dir=job["folder"], prefix="")
    for cache in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):  # Elsewhere they are read-only.
        os.environ[cache] = os.path.join(tempfile.tempdir, cache)
    os.environ[JOB_VARIABLE] = str(journal.folder / "job")
    if rank == 0:
        (journal.folder / "job").write_text(json.dumps(job))
    if job["torchrun"]:
        os.environ.update(_torchrun_variables(rank, job["ranks"]))
        journal.write("rank", rank=rank)
    status = 0
    try:
        writable = [*job["writable"], job["folder"]]
        if job["device"] == "cuda":
            writable.append("/proc")  # The driver names its threads there.
        isolation.confine(job["isolation"], writable, shared_before)
        os.chdir(job["copy"])
        _watch(job, journal)
        _execute(job)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if not isinstance(stop.code, (int, type(None))):
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        print_traceback(error)
        status = 1
    if status == 0:
        _wait_for_background_work()
    flush_output()
    journal.write("exit", status=status)
    os._exit(status)  # A gloo group can hang in its destructor.


def join_job() -> None:
    """Watch an interpreter that the script has started, which may turn out to be a rank."""
    job = json.loads(Path(os.environ[JOB_VARIABLE]).read_text())
    journal = Journal(job["folder"])
    _watch(job, journal)
    script = os.path.relpath(sys.argv[0] or ".", job["copy"])
    journal.write("unwatched", file=script)  # Python compiles its main script past every hook.
    if script in job["watched"]:
        journal.write("loaded", file=script, lines=[])
    atexit.register(journal.write, "exit", status=0)

    def report(kind: type[BaseException], error: BaseException, _: object) -> None:
        print_traceback(error)
        journal.write("exit", status=1)

    sys.excepthook = report


def _torchrun_variables(rank: int, size: int) -> dict[str, str]:
    return {
        **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], str(size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "verify",
    }


def _watch(job: Job, journal: Journal) -> None:
    finders = imports.Finders(job, journal)
    training = loops.Training(job, journal)
    guard = writes.Guard(job, journal, training)
    if job["twins"]:
        detours.install(guard)

    def instrument_torch() -> None:
        from . import instruments

        instruments.install(job, journal, finders, training, guard)

    finders.after_import("torch", instrument_torch)
    if job["fairscale"] == "alias":
        importlib.import_module("fs_compat").install()
    elif job["fairscale"] == "real":
        alias = "fs_compat._install"
        finders.after_import(alias, lambda: setattr(sys.modules[alias], "install", lambda: None))


def _execute(job: Job) -> None:
    copy = Path(job["copy"])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if job["command"][0] == "-m":
        _, module, *arguments = job["command"]
        sys.argv = [module, *arguments]
        sys.path[:0] = map(str, [copy, copy.parent] if (copy / "__init__.py").exists() else [copy])
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(job["command"])
        main.__file__ = str(copy / sys.argv[0])
        sys.path.insert(0, os.path.dirname(main.__file__))
        loader = importlib.machinery.SourceFileLoader("__main__", main.__file__)
        exec(loader.source_to_code(Path(main.__file__).read_bytes(), main.__file__), vars(main))


def _wait_for_background_work() -> None:
    workers: list[Any] = [*multiprocessing.active_children(), *threading.enumerate()]
    for worker in workers:
        if not worker.daemon and worker is not threading.current_thread() and _holds_up_exit(worker):
            worker.join()


def _holds_up_exit(worker: object) -> bool:
    """Idle pool workers are not daemons, yet only the interpreter's own shutdown would end them."""
    target = getattr(worker, "_target", None) or worker
    return not getattr(target, "__module__", "").startswith("concurrent.futures")
