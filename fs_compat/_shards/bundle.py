"""Weights that are stored, and sharded, as one tensor."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from fs_compat._shards.metadata import chunk_size
from fs_compat._torch.modules import AbsentWeight, own_parameters


class Slot(NamedTuple):
    """An attribute of a module that holds a weight."""

    module: nn.Module
    attribute: str
    path: str


def slots_in(modules: Iterable[tuple[str, nn.Module]]) -> dict[nn.Parameter, list[Slot]]:
    """Each parameter of the named modules, in order, with every place where it is held."""
    found: dict[nn.Parameter, list[Slot]] = {}
    for path, module in modules:
        for attribute, parameter in own_parameters(module).items():
            if parameter is not None:
                found.setdefault(parameter, []).append(Slot(module, attribute, f"{path}.{attribute}".lstrip(".")))
    return found


def shard_of(tensor: torch.Tensor, rank: int, world_size: int) -> torch.Tensor:
    """A copy of this rank's piece of the flattened tensor, padded with zeros."""
    size = chunk_size(tensor.numel(), world_size)
    piece = tensor.detach().reshape(-1)[rank * size : (rank + 1) * size]
    return torch.cat([piece, piece.new_zeros(size - piece.numel())])


class Bundle:
    """A unit's flat parameter, or one parameter that is not flattened, with the slots that its weights fill.

    Flat weights are plain attributes of their modules. A single parameter stays registered.
    """

    _idle_weights: Sequence[torch.Tensor] | None = None  # Made at their first use, also in a copy.

    def __init__(
        self, parameter: nn.Parameter, shapes: Sequence[torch.Size], slots: Sequence[Sequence[Slot]], flat: bool
    ) -> None:
        self.parameter, self.shapes, self.slots, self.flat = parameter, list(shapes), list(slots), flat
        self.numels = [shape.numel() for shape in shapes]
        self.numel = sum(self.numels)
        self.is_split = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle_weights": None}

    @property
    def names(self) -> list[str]:
        return [slots[0].path for slots in self.slots]

    @property
    def whole_shape(self) -> torch.Size:
        return torch.Size([self.numel]) if self.flat else self.shapes[0]

    def split(self, rank: int, world_size: int) -> None:
        if world_size > 1 and self.numel:
            self.parameter.grad = None
            self.parameter.data = shard_of(self.parameter, rank, world_size)
            self.is_split = True
        self.refresh()

    def views(self, whole: torch.Tensor) -> Sequence[torch.Tensor]:
        """The weights, as views of the gathered tensor. It may be padded."""
        padding = whole.numel() - self.numel
        if not self.flat:
            if padding:
                whole = whole[: self.numel]
            return [whole.view(self.shapes[0])]
        # One split is one node of the graph. Slices would each make a gradient as large as `whole`.
        pieces = whole.split_with_sizes([*self.numels, padding] if padding else self.numels)
        weights = []
        for piece, shape in zip(pieces, self.shapes, strict=False):
            weights.append(piece if len(shape) == 1 else piece.view(shape))
        return weights

    def bind(self, weights: Sequence[torch.Tensor]) -> None:
        table_of: Any = vars if self.flat else own_parameters
        for weight, slots in zip(weights, self.slots, strict=True):
            for module, attribute, _ in slots:
                table_of(module)[attribute] = weight

    def unbind(self) -> None:
        """Fill the slots for the time between uses."""
        if self._idle_weights is None:
            self._idle_weights = self._make_idle_weights()
        self.bind(self._idle_weights)

    def refresh(self) -> None:
        """`unbind`, after the parameter's data has been replaced."""
        self._idle_weights = None
        self.unbind()

    def drop_views(self) -> None:
        """Leave nothing in the slots that is part of a graph, as that can be neither copied nor pickled."""
        self.bind(self._absent_weights() if self.flat else [self.parameter])

    def register(self, parameters: Sequence[nn.Parameter]) -> None:
        """Make flat weights parameters again. As in fairscale, second names of a weight come last."""
        for names in (slice(1), slice(1, None)):
            for parameter, slots in zip(parameters, self.slots, strict=True):
                for module, attribute, _ in slots[names]:
                    vars(module).pop(attribute, None)
                    own_parameters(module)[attribute] = parameter

    def unregister(self) -> None:
        for slots in self.slots:
            for module, attribute, _ in slots:
                own_parameters(module).pop(attribute, None)
        self.unbind()

    def _make_idle_weights(self) -> Sequence[torch.Tensor]:
        if not self.flat:
            return [self.parameter]
        if self.is_split:
            return self._absent_weights()
        weights, start = [], 0
        with torch.enable_grad():  # Unlike those of `split`, these views survive an optimizer's step.
            for shape, numel in zip(self.shapes, self.numels, strict=True):
                weights.append(self.parameter[start : start + numel].view(shape))
                start += numel
        return weights

    def _absent_weights(self) -> list[torch.Tensor]:
        return [AbsentWeight(shape, self.parameter.dtype, self.parameter.device) for shape in self.shapes]
