"""Run the same job on real fairscale, the oracle, and on fs_compat."""

import importlib

import fairscale.nn  # noqa: F401  Imported before any fork, so that ranks need not.

from codemods.verify.probe import fairscale_on_cpu
from tests.support.ranks import on_ranks


class Library:
    """`lib.FSDP`, any name of `nn` such as `lib.wrap`, and `lib.module("optim.oss")` for the rest."""

    def __init__(self, name):
        self.name = name

    def module(self, path):
        return importlib.import_module(f"{self.name}.{path}")

    def __getattr__(self, name):
        return getattr(self.module("nn"), "FullyShardedDataParallel" if name == "FSDP" else name)


def on_fairscale(job, world_size, **options):
    """Return what `job(lib)` returns on each rank."""

    def with_stand_ins():
        fairscale_on_cpu.install()
        return job(Library("fairscale"))

    return on_ranks(with_stand_ins, world_size, **options)


def on_fs_compat(job, world_size, **options):
    """Return what `job(lib)` returns on each rank, with no stand-ins."""
    return on_ranks(lambda: job(Library("fs_compat")), world_size, **options)
