"""Which of torch's two FSDPs new units run on."""

import os

ENGINES = ("fsdp1", "fsdp2")
VARIABLE = "FS_COMPAT_ENGINE"

_chosen: str | None = None


def set_engine(name: str) -> None:
    """Run the units built from now on, in this process, on "fsdp1" or "fsdp2". Overrides FS_COMPAT_ENGINE."""
    global _chosen
    _chosen = _checked(name, "set_engine() got")


def chosen_engine() -> str:
    if _chosen is not None:
        return _chosen
    from_environment = os.environ.get(VARIABLE, "").strip()
    return _checked(from_environment or ENGINES[0], f"{VARIABLE} is")


def _checked(name: str, source: str) -> str:
    if not isinstance(name, str) or name.lower() not in ENGINES:
        raise ValueError(f"{source} {name!r}, but the engines are 'fsdp1' and 'fsdp2'")
    return name.lower()
