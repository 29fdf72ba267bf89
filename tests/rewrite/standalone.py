"""The helpers as a project gets them, in the place of a library."""

import functools
import sys
import tempfile
import types
from pathlib import Path

import fs_compat.nn
from codemods.analysis.to_helpers import FEATURES
from codemods.editing.helper_module import HelperModule
from fs_compat._tables import names

PUBLIC_NAMES = [name for feature, listed in names.DEFINED.values() if feature in FEATURES for name in listed.split()]


def helper_text(wanted):
    with tempfile.TemporaryDirectory() as folder:
        module = HelperModule(Path(folder))
        module.wanted.update(wanted)
        return module.contents()[1].decode()


@functools.cache
def helpers():
    """Call it before forking ranks, or in each of them."""
    module = sys.modules["all_helpers"] = types.ModuleType("all_helpers")  # Not a project's name for it.
    exec(helper_text([*PUBLIC_NAMES, "offload_to_cpu"]), vars(module))
    return module


class HelperLibrary:
    """Like `tests.support.libraries.Library`. Sharding comes from fs_compat, as it does when it is held back."""

    name = "helpers"
    FSDP = fs_compat.nn.FullyShardedDataParallel

    def module(self, path):
        return helpers()

    def __getattr__(self, name):
        return getattr(helpers(), name)
