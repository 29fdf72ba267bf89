"""One clear message for a torch that sharding cannot run on."""

import importlib
import re
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from fs_compat._torch.release import RELEASE

OLDEST, NEWEST_TESTED = (2, 8), (2, 16)
_CURE = "Install a torch from {}.{} to {}.{}, or a newer fs-compat.".format(*OLDEST, *NEWEST_TESTED)


class UnsupportedTorchError(RuntimeError):
    """Not an ImportError, which old code often swallows to carry on without sharding."""


def require_release(release: str = RELEASE) -> None:
    major_and_minor = tuple(map(int, re.findall(r"\d+", release)[:2]))
    if major_and_minor < OLDEST:
        raise UnsupportedTorchError(f"fs_compat cannot do this on torch {release}, which is too old. {_CURE}")


def require_distributed() -> None:
    if not dist.is_available():
        raise UnsupportedTorchError(
            f"fs_compat cannot shard on torch {RELEASE}, which was built without torch.distributed. Install a build "
            "that has it. In one process, FSDP also runs with process_group=DummyProcessGroup(rank=0, size=1)."
        )


def private(module: str, path: str) -> Any:
    """Fetch a name that torch does not promise to keep."""
    require_release()
    if module.startswith("torch.distributed"):
        require_distributed()
    try:
        found = importlib.import_module(module)
        for name in path.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError) as error:
        raise _moved(f"{module}.{path}") from error
    return found


def require_attributes(owner: object, names: Iterable[str]) -> None:
    """Check before writing: torch would silently ignore an attribute that it has renamed."""
    for name in names:
        if not hasattr(owner, name):
            raise _moved(f"{type(owner).__name__}.{name}")


def require_declared(owner: type, names: Iterable[str]) -> None:
    """The same for attributes that torch only makes later, and that their class annotates."""
    for name in names:
        if name not in owner.__annotations__:
            raise _moved(f"{owner.__name__}.{name}")


def _moved(name: str) -> UnsupportedTorchError:
    return UnsupportedTorchError(f"fs_compat needs {name}, which torch {RELEASE} does not have. {_CURE}")
