"""The rules for sharding and for the sharded optimizer. Each file in a folder here is one, and is found by itself.

A rule claims the uses that it knows to be safe or can rewrite. Every use that no rule claims holds its feature back.
A rule may also check the program as a whole. Its `EXAMPLES` are run before and after the rewrite, and must reach each
of its verdicts: see tests/rules.
"""

import functools
import importlib
import pkgutil
from types import ModuleType


@functools.cache
def load() -> list[ModuleType]:
    found = []
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        if not module.ispkg and module.name.count(".") > __name__.count(".") + 1:
            found.append(importlib.import_module(module.name))
    return found
