"""Four `cuda` devices and an "nccl" backend for torch's CPU build. docs/simulated-gpu.md says what they model.

Importing this package changes nothing, and does not import torch. Tests reach it through `tests.gpu.harness`.
"""

import collections
import ctypes
import functools
import os
import sys
import traceback

from tests.gpu.simulator import build

_FOLDER = os.path.dirname(__file__)

# How often each was seen, by "what @ where". On real GPUs both stay empty.
races = collections.Counter()
host_waits = collections.Counter()


@functools.cache
def install():
    """Give this process its GPUs."""
    if "torch" in sys.modules:
        raise RuntimeError("the simulated GPU must be installed before torch is imported")
    _library().set_listener(_listener)

    from tests.gpu.simulator import cuda_api, nccl, storages

    cuda_api.install(_library())
    storages.install(_library())
    nccl.install(_library())


def modelled_time():
    """When all queued work ends. A matmul, a collective or a transfer of 1,000 elements or more takes 1."""
    sys.modules["torch"].cuda.synchronize()
    return _library().host_time()


@functools.cache
def _library():
    library = ctypes.CDLL(str(build.library()))
    library.allocated_bytes.restype = library.peak_bytes.restype = ctypes.c_int64
    library.host_time.restype = ctypes.c_double
    library.resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)
def _listener(kind, text):
    (races, host_waits)[kind][f"{text.decode()} @ {_calling_lines()}"] += 1


def _calling_lines():
    """The innermost line of Python, and the innermost one outside torch."""
    places = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = frame.f_code.co_filename
        if path.startswith(_FOLDER):
            continue
        in_torch = "/torch/" in path
        if not places or not in_torch:
            places.append(f"{os.path.basename(path)}:{line}")
        if not in_torch:
            break
    return " < ".join(places) or "autograd"
