"""The training environment: one interpreter, started once, that runs every job."""

import contextlib
import functools
import importlib.util
import json
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from codemods.verify.probe.protocol import JOB_VARIABLE, PACKAGE, Comparison, Device, Exit, Installed, Isolation, Job
from codemods.verify.request import VerifyError

_OLD_PYTHON, _NO_TORCH, _OLD_TORCH = 3, 4, 5
_START = f"""
import sys
if sys.version_info < (3, 8): sys.exit({_OLD_PYTHON})
del sys.path[0]
import importlib.util
if not importlib.util.find_spec("torch"): sys.exit({_NO_TORCH})
import torch
if [int(number) for number in torch.__version__.split(".")[:2]] < [1, 12]: sys.exit({_OLD_TORCH})
from {PACKAGE}.host import serve
serve(sys.argv[1], int(sys.argv[2]))
"""
# Python would swallow an error here, and run the script against its real address.
_SITECUSTOMIZE = f"""
import importlib.machinery, os, sys
if "{JOB_VARIABLE}" in os.environ:
    try:
        from {PACKAGE}.child import join_job
        join_job()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
if hidden and hidden.loader:
    exec(hidden.loader.get_code("sitecustomize"), dict(__name__="sitecustomize", __file__=hidden.origin))
"""
_VARIABLES = {
    "GIT_OPTIONAL_LOCKS": "0",
    "MKL_NUM_THREADS": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "WANDB_MODE": "disabled",
}
_DEVICE_VARIABLES = {
    "cpu": {"CUDA_VISIBLE_DEVICES": ""},
    "cuda": {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},  # Or asking for GPUs starts CUDA, which forked ranks then cannot.
}
_FROM_A_LAUNCHER = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", JOB_VARIABLE}


class Environment:
    """A context that leaves no process and no file behind. The interpreter starts with the first job."""

    def __init__(
        self,
        python: str = sys.executable,
        outside: Path | None = None,
        device: Device = "cpu",
        option: str = "--python",
    ) -> None:
        """Scratch files are kept out of the folder `outside`. Errors name `option` as the way to choose another."""
        if sys.platform == "win32":
            raise VerifyError("verify forks its ranks, which Windows cannot do; run it under WSL")
        found = shutil.which(os.path.join(python, "bin", "python") if os.path.isdir(python) else python)
        if not found:
            raise VerifyError(f"{python} is not a program; {option} takes the path of a Python interpreter")
        self.python = os.path.abspath(found)
        self.device = device
        self._outside = outside
        self._option = option
        self._host: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Environment":
        places = [Path(place).resolve() for place in (tempfile.gettempdir(), "/tmp", "/var/tmp")]
        place = next((p for p in places if not (self._outside and p.is_relative_to(self._outside.resolve()))), None)
        self.scratch = Path(tempfile.mkdtemp(prefix="fs-verify-", dir=place)).resolve()
        return self

    def __exit__(self, *_: object) -> None:
        with _uninterrupted():
            if self._host:
                self._host.terminate()
                try:
                    self._host.communicate(timeout=20)
                except subprocess.TimeoutExpired:
                    self._host.kill()
                    self._host.wait()
                self._replies.close()
            remove(self.scratch)

    def install_command(self, *arguments: str) -> str:
        return shlex.join([self.python, "-m", "pip", "install", *arguments])

    @functools.cached_property
    def isolation(self) -> Isolation:
        reply: Isolation = self._ask({"isolation": None})
        return reply

    @functools.cached_property
    def installed(self) -> Installed:
        reply: Installed = self._ask({"installed": None})
        return reply

    def run(self, job: Job) -> Exit:
        reply: Exit = self._ask({"run": job})
        return reply

    def compare(self, original: Path, rewritten: Path, got_as_far: bool) -> Comparison:
        reply: Comparison = self._ask({"compare": [str(original), str(rewritten), got_as_far]})
        return reply

    def _ask(self, request: dict[str, Any]) -> Any:
        if not self._host:
            self._start()
        assert self._host and self._host.stdin
        self._host.stdin.write(json.dumps(request).encode() + b"\n")
        return self._reply()

    def _start(self) -> None:
        tools = self.scratch / "tools"
        (tools / "lent").mkdir(parents=True)
        (tools / PACKAGE).symlink_to(Path(__file__).with_name("probe"))
        (tools / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        if (runtime := importlib.util.find_spec("fs_compat")) and runtime.origin:
            (tools / "lent" / "fs_compat").symlink_to(Path(runtime.origin).parent)
        given = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        variables = {name: value for name, value in os.environ.items() if name not in _FROM_A_LAUNCHER}
        variables |= _VARIABLES | _DEVICE_VARIABLES[self.device]
        variables |= {"PYTHONPATH": os.pathsep.join([str(tools), *given]), "TMPDIR": str(self.scratch)}
        reading, writing = os.pipe()
        self._replies = open(reading, "rb")  # noqa: SIM115
        with open(self.scratch / "output", "wb") as output, open(writing, "wb"), _uninterrupted():
            self._host = subprocess.Popen(
                [self.python, "-c", _START, str(self.scratch), str(writing)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
                cwd=self.scratch,
                env=variables,
                start_new_session=True,  # Ctrl-C reaches this process alone, which then clears up in order.
            )
        self._reply()

    def _reply(self) -> Any:
        assert self._host
        if line := self._replies.readline():
            return json.loads(line)
        status = self._host.wait()
        if status == _OLD_PYTHON:
            raise VerifyError(f"{self.python} is older than Python 3.8, which verify needs")
        if status == _OLD_TORCH:
            raise VerifyError(f"{self.python} has a torch older than 1.12, which verify needs")
        if status == _NO_TORCH:
            raise VerifyError(
                f"{self.python} has no torch. Name your training environment with {self._option} PATH, or install it: "
                + self.install_command("torch", "numpy")
            )
        said = (self.scratch / "output").read_text(errors="replace").strip().splitlines()[-3:]
        raise VerifyError(f"{self.python} ended unexpectedly with status {status}: {' '.join(map(str.strip, said))}")


def remove(folder: Path) -> None:
    """Remove it even if the script has left folders that are read-only."""
    for parent, folders, _ in os.walk(folder):
        for path in (Path(parent, name) for name in folders):
            if not path.is_symlink():
                path.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and its kin until the end of the block."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for pending in received[:1]:
        signal.raise_signal(pending)
