"""What a forward changes besides its result, which matters when it runs twice."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from fs_compat._containers import last_values
from fs_compat._torch.recomputation import NormWithStatistics, is_derived_weight

_EVERY_MODULES_ATTRIBUTES = frozenset([*vars(nn.Module()), "forward"])
_MAY_HOLD_TENSORS = (torch.Tensor, list, tuple, dict)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Attributes:
    """A look at the modules' own attributes: their switches, their caches, and the tensors that carry a graph."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.switches: dict[tuple[int, str], bool] = {}
        self.caches: set[tuple[int, str]] = set()
        self.tensors: dict[int, tuple[nn.Module, str, torch.Tensor]] = {}
        for module in modules:
            attributes = vars(module)
            for name in attributes.keys() - _EVERY_MODULES_ATTRIBUTES:
                value = attributes[name]
                kind = type(value)  # Quicker than isinstance, for which Tensor has a metaclass.
                if kind is bool:
                    self.switches[id(module), name] = value
                elif not issubclass(kind, _MAY_HOLD_TENSORS):
                    continue
                elif issubclass(kind, torch.Tensor) and not value.requires_grad:
                    self.caches.add((id(module), name))
                else:
                    self._add_tensors_with_graphs(module, name, value)

    def _add_tensors_with_graphs(self, module: nn.Module, name: str, value: object) -> None:
        for item in last_values(value, 8):  # It may be as long as a vocabulary.
            if not (issubclass(type(item), torch.Tensor) and item.requires_grad):
                continue
            # Weights first: grad_fn raises for a view of a flat parameter from before the last step.
            if is_derived_weight(module, name, item) or item.grad_fn is not None:
                self.tensors[id(item)] = module, name, item

    def flipped_since(self, before: "Attributes") -> bool:
        if not self.caches <= before.caches:  # The second pass will find filled what the first had to compute.
            return True
        return not before.switches.items() <= self.switches.items()  # A new switch is no flip.

    def stored_since(self, before: "Attributes") -> list[str]:
        names = []
        for key, (module, name, tensor) in self.tensors.items():
            if key not in before.tensors and not is_derived_weight(module, name, tensor):
                names.append(f"{type(module).__name__}.{name}")
        return sorted(names)


def norms_with_statistics(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The layers that will update running statistics. fairscale's opt-out attribute is honoured."""
    norms: list[nn.Module] = []
    for module in modules:
        if not isinstance(module, NormWithStatistics) or hasattr(module, "disable_patch_batchnorm"):
            continue
        if module.training and module.track_running_stats:
            norms.append(module)
    return norms


@contextlib.contextmanager
def statistics_kept(norms: Sequence[nn.Module]) -> Iterator[None]:
    """Let the layers update copies. Switching tracking off would change what they save for backward."""
    kept = []
    for norm in norms:
        for name in _STATISTICS:
            value = getattr(norm, name)
            if value is not None:
                kept.append((norm, name, value))
                setattr(norm, name, value.clone())
    try:
        yield
    finally:
        for norm, name, value in kept:
            setattr(norm, name, value)


class RandomState:
    """The state of the CPU's generator, the current GPU's, and those of the tensors' devices."""

    def __init__(self, devices: set[torch.device]) -> None:
        self.devices = devices
        self._cpu = torch.get_rng_state()
        self._others = [(device, torch.get_device_module(device).get_rng_state(device)) for device in devices]

    @classmethod
    def around(cls, tensors: Sequence[torch.Tensor]) -> "RandomState":
        devices = {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}
        if torch.cuda.is_initialized():  # torch would miss it when no input is there, as with token ids on the CPU.
            devices.add(torch.device("cuda", torch.cuda.current_device()))
        return cls(devices)

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._others:
            torch.get_device_module(device).set_rng_state(state, device)
