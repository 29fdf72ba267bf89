"""Give both runs the same random numbers, and keep any seeds that the script chooses."""

from __future__ import annotations

import os
import random
import sys
from typing import Any

import torch
import torch.distributed as dist

from .journal import Journal
from .patching import Function, around

_SEED = 20201


class Seeds:
    """Ranks are alike while the model is built, and apart once there is an optimizer, so that their batches differ."""

    def __init__(self, journal: Journal, shared_seeds: list[int]) -> None:
        self._journal = journal
        self._shared_seeds = shared_seeds
        self._manual_seed = torch.manual_seed
        self.start()
        around(torch, "manual_seed")(self._seed_for_script)
        around(torch.optim.Optimizer, "__init__")(self._note_optimizer)
        os.register_at_fork(after_in_child=lambda: random.seed(_SEED))  # Python reseeds it there.
        if numpy := sys.modules.get("numpy"):
            around(numpy.random, "default_rng")(
                lambda make, seed=None: make([numpy.random.randint(1 << 31), _rank()] if seed is None else seed)
            )

    def start(self) -> None:
        self._is_building = True
        self._asked: list[int] = []
        self._manual_seed(_SEED)
        random.seed(_SEED)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(_SEED)

    def _note_optimizer(self, init: Function, /, *args: Any, **kwargs: Any) -> None:
        init(*args, **kwargs)
        if not self._is_building:
            return
        self._is_building = False
        if not self._asked:
            self._manual_seed(_SEED + 1 + _rank())
        elif self._shared_seeds:
            self._manual_seed(self._asked[-1] + 1)

    def _seed_for_script(self, manual_seed: Function, seed: Any) -> Any:
        if self._is_building:
            self._asked.append(int(seed))
            self._journal.write("seeded", seeds=self._asked)
            if self._shared_seeds:
                seed = self._shared_seeds[min(len(self._asked), len(self._shared_seeds)) - 1]
        return manual_seed(seed)


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0
