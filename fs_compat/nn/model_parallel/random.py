"""Named streams of random numbers, so that dropout can differ between model-parallel ranks and agree elsewhere.

They are streams of the current GPU's generator, or of the CPU's on a machine with no GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from fs_compat.nn._exports import lazy_exports
from fs_compat.nn.model_parallel.initialize import get_model_parallel_rank

__getattr__, __dir__ = lazy_exports(__name__)

_MODEL_PARALLEL_RNG_TRACKER_NAME = "model-parallel-rng"
_SEED_OFFSET = 2718  # With another, an old seed would give other masks.


def _current_generator() -> torch.Generator:
    if not torch.cuda.is_available():
        return torch.default_generator
    device = torch.cuda.current_device()  # This creates the generators.
    return torch.cuda.default_generators[device]


class CudaRNGStatesTracker:
    """Keeps the state of each named stream."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, torch.Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, torch.Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, torch.Tensor]) -> None:
        self.states_ = states

    def add(self, name: str, seed: int) -> None:
        """Start a stream. Its name and its seed must both be new."""
        if seed in self.seeds_:
            raise ValueError(f"A stream with the seed {seed} already exists.")
        if name in self.states_:
            raise ValueError(f"A stream named {name!r} already exists.")
        self.seeds_.add(seed)
        generator = torch.Generator(_current_generator().device)
        self.states_[name] = generator.manual_seed(seed).get_state()

    @contextmanager
    def fork(
        self,
        name: str = _MODEL_PARALLEL_RNG_TRACKER_NAME,
    ) -> Iterator[None]:
        """Draw from the named stream, and leave the usual one where it was."""
        if name not in self.states_:
            cure = "Call model_parallel_cuda_manual_seed or add first."
            raise ValueError(f"The stream {name!r} is not added. {cure}")
        generator = _current_generator()
        usual = generator.get_state()
        generator.set_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = generator.get_state()
            generator.set_state(usual)


_CUDA_RNG_STATE_TRACKER = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    return _CUDA_RNG_STATE_TRACKER


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the GPU alike on all ranks, and start the stream that differs.

    The CPU's own seed is left alone.
    """
    own_seed = seed + _SEED_OFFSET + get_model_parallel_rank()
    if torch.cuda.is_available():
        torch.cuda.manual_seed(seed)
    get_cuda_rng_tracker().reset()
    get_cuda_rng_tracker().add(_MODEL_PARALLEL_RNG_TRACKER_NAME, own_seed)


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """torch's reentrant checkpoint, which also replays the named streams."""
    tracker = get_cuda_rng_tracker()
    at_start, is_first = tracker.get_states(), True

    def run(*inputs: Any) -> Any:
        nonlocal is_first
        if is_first:
            is_first = False
            return function(*inputs)
        now = tracker.get_states()
        tracker.set_states(dict(at_start))
        try:
            return function(*inputs)
        finally:
            tracker.set_states(now)

    return torch_checkpoint(run, *args, use_reentrant=True)
