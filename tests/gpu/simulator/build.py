"""Compile csrc/ on first use, into build/ of the repository. Nothing here may import torch."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
CACHE = Path(__file__).parents[3] / "build" / "simulated-gpu"
TORCH = Path(importlib.util.find_spec("torch").origin).resolve().parent
COMPILER = os.environ.get("CXX", "g++")


def torch_has_cuda():
    return any((TORCH / "lib").glob("*c10_cuda.*")) or any((TORCH / "lib").glob("*c10_hip.*"))


def obstacle():
    """Why the simulator cannot run here, or ""."""
    if torch_has_cuda():
        return "the simulated GPU needs torch's CPU build, and this one has CUDA"
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if not shutil.which(COMPILER):
        return f"the simulated GPU needs a C++20 compiler, and there is no {COMPILER} (set CXX to name another)"
    return ""


def library():
    """The path of the library for these sources and this installation of torch."""
    digest = hashlib.sha256(bytes(TORCH))
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    built = CACHE / f"torch-{importlib.metadata.version('torch')}-{digest.hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several test processes may arrive at once.
        if not built.exists():
            _compile(built)
    return built


def _compile(built):
    unfinished = built.with_suffix(".unfinished")
    command = [COMPILER, "-std=c++20", "-O1", "-fPIC", "-shared", SOURCES / "simulator.cpp", "-o", unfinished]
    command += ["-isystem", TORCH / "include", "-isystem", TORCH / "include/torch/csrc/api/include"]
    command += [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run(command, check=True)
    unfinished.rename(built)
