"""Keep the GPU's random numbers apart from the CPU's, so that code which restores only one of them is found out.

Every tensor is really on the CPU. Once the script has put anything on a GPU, a tensor is taken to be there unless it
is known to be the host's: it was made with no device and never moved, or is computed from such tensors alone. It is
this way round because a mark is lost wherever a library makes an alias, which happens to activations and not to data.
Parameters count as the host's, as they are initialised there; an activation is on the GPU because the inputs are.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from . import torch_private
from .patching import Function, around, caller, package_of

_DRAWS = re.compile(
    "rand|drop|bernoulli|multinomial|normal_?$|uniform|exponential|poisson|gumbel|attention|lstm|gru|rnn_"
)
_ON_HOST = "_fs_migrate_on_host"  # An attribute, since torch cannot swap a tensor that has a weak reference.
_OTHER_SEQUENCE = 0x5EED  # With one seed, a GPU and a CPU give other numbers.


class Generators:
    def __init__(self) -> None:
        self.uses_gpu = False
        self.is_default_device = False
        self.are_joined = False  # Then everything draws from the CPU's.
        self._gpu = torch.Generator()

    def install(self, gpus: int) -> None:
        functions = {
            "manual_seed": self._seed,
            "manual_seed_all": self._seed,
            "initial_seed": lambda: self._gpu.initial_seed() ^ _OTHER_SEQUENCE,
            "get_rng_state": lambda device=None: self._gpu.get_state(),
            "get_rng_state_all": lambda: [self._gpu.get_state()],
            "set_rng_state": self._set_state,
            "set_rng_state_all": lambda states: self._set_state(next(iter(states), torch.empty(0))),
        }
        vars(torch.cuda).update(functions, default_generators=(self._gpu,) * gpus)
        vars(torch.cuda.random).update(functions)
        around(torch, "get_rng_state")(self._get_state_for_checkpoint)
        around(torch, "set_rng_state")(self._set_state_for_checkpoint)
        around(torch.random, "fork_rng")(self._fork)

    def note_gpu(self) -> None:
        """Something is put on a GPU. fairscale does so by itself even in a script that is written for CPUs."""
        if not self.uses_gpu:
            self.uses_gpu = package_of(caller()) not in ("fairscale", "fs_compat")

    def move(self, tensor: torch.Tensor) -> None:
        vars(tensor).pop(_ON_HOST, None)

    def run(self, function: Function, name: str, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        """Call a function of torch's, for which the script has named `device`, or None."""
        if name == "__reduce_ex__" and _ON_HOST in vars(args[0]):  # No file may hold the mark.
            return function(args[0].detach().requires_grad_(args[0].requires_grad), *args[1:])
        if device is None:
            on_host = not self.is_default_device and self._are_on_host([args, kwargs])
        else:
            on_host = isinstance(device, str) and device == "cpu"  # A torch.device may be `tensor.device`.
        if self.uses_gpu and not self.are_joined and not on_host and _DRAWS.search(name):
            with self._drawing_on_gpu():
                return function(*args, **kwargs)
        result = function(*args, **kwargs)
        if not isinstance(result, (torch.Tensor, tuple)):
            return result
        for tensor in result if isinstance(result, tuple) else [result]:
            if type(tensor) is not torch.Tensor:
                continue
            if on_host and (name != "to" or self._are_on_host(args[0])):  # `to` returns what may stay on the GPU.
                vars(tensor)[_ON_HOST] = True
            elif device is not None:
                self.move(tensor)
        return result

    def _are_on_host(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return _ON_HOST in vars(value) or isinstance(value, torch.nn.Parameter)
        if isinstance(value, dict):
            value = list(value.values())
        return not isinstance(value, (list, tuple)) or all(map(self._are_on_host, value))

    @contextlib.contextmanager
    def _drawing_on_gpu(self) -> Iterator[None]:
        cpu = torch.default_generator
        own_state = cpu.get_state()
        cpu.set_state(self._gpu.get_state())
        try:
            yield
        finally:
            self._gpu.set_state(cpu.get_state())
            cpu.set_state(own_state)

    def _seed(self, seed: int) -> None:
        self._gpu.manual_seed(int(seed) ^ _OTHER_SEQUENCE)

    def _set_state(self, state: torch.Tensor, device: object = None) -> None:
        if state.shape == self._gpu.get_state().shape:  # A real GPU's, from an old checkpoint, is of no use here.
            self._gpu.set_state(state)

    def _get_state_for_checkpoint(self, get_state: Function) -> Any:
        """torch's checkpoint keeps a GPU's state only if a positional argument is there. Here it rides on the CPU's."""
        state = get_state()
        if not self._are_on_host(torch_private.checkpoint_arguments(caller())):
            state.of_gpu = self._gpu.get_state()
        return state

    def _set_state_for_checkpoint(self, set_state: Function, new_state: Any) -> None:
        set_state(new_state)
        if hasattr(new_state, "of_gpu"):
            self._gpu.set_state(new_state.of_gpu)

    @contextlib.contextmanager
    def _fork(self, fork_rng: Function, devices: Any = None, enabled: bool = True, *args: Any, **kwargs: Any) -> Any:
        state = self._gpu.get_state()
        try:
            with fork_rng([], enabled, *args, **kwargs):
                yield
        finally:
            if enabled:
                self._gpu.set_state(state)
