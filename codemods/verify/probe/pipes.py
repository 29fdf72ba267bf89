"""Fit `Pipe`, fairscale's or fs_compat's, to the recorder and to the CPU."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from .calls import Calls
from .generators import Generators
from .patching import Function, around


def hide_workers(calls: Calls) -> None:
    """fairscale runs partitions in threads of its own, where each would look like an outermost call."""
    around(importlib.import_module("fairscale.nn.pipe.worker").Task, "compute")(calls.nested)


def map_devices(module: Any, generators: Generators) -> None:
    """Put every partition on the CPU, for the Pipe in this module."""

    @around(module.Pipe, "__init__")
    def on_cpu(init: Function, pipe: Any, /, module: Any, balance: Sequence[int] | None = None, **options: Any) -> None:
        generators.are_joined = True  # A Pipe replays the generator of a tensor's device, which here is the CPU.
        if balance is not None:
            balance = list(balance)
            given = options.get("devices")
            options["devices"] = ["cpu" for _ in (balance if given is None else given)]
        init(pipe, module, balance, **options)
