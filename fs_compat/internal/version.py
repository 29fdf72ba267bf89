"""torch's version as numbers."""

import re

from fs_compat._torch.release import RELEASE


def torch_version(version: str = RELEASE) -> tuple[int, ...]:
    """Return (major, minor, patch), or () if `version` does not start that way."""
    match = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()
