"""The units that a policy makes, and what they cost each rank."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from fs_compat._shards.metadata import chunk_size
from fs_compat.policies import Policy
from fs_compat.policies._policy import refused_by_ties, units_of
from fs_compat.policies._tree import ModuleTree, unit_around

# Rules of thumb: below these a collective costs mostly its latency.
_SMALLEST_UNIT, _SMALLEST_SHARD = 1 << 20, 16 << 10
_LARGEST_ROOT_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class Setup:
    ranks: int
    per_parameter: bool  # as `fully_shard` splits them, by rows; otherwise a unit is one flat tensor
    optimizer_slots: int  # tensors of state for each trained parameter
    in_half_precision: bool = False  # gathers and reductions
    reshard_after_forward: bool = True


@dataclass
class UnitCost:
    name: str
    kind: str
    parameters: int
    shard_bytes: int
    gradient_bytes: int
    gather_bytes: int
    reduce_bytes: int
    children: list["UnitCost"] = field(default_factory=list)

    def walk(self) -> Iterator["UnitCost"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def gathered_at_once(self) -> int:
        """A unit stays gathered while those inside it run."""
        return self.gather_bytes + max((child.gathered_at_once for child in self.children), default=0)


@dataclass(frozen=True)
class Row:
    """Units that are alike but for their numbers."""

    depth: int
    name: str
    count: int
    unit: UnitCost


@dataclass(frozen=True, kw_only=True)
class Plan:
    rows: list[Row]
    units: int
    parameters: int
    # Bytes, for one rank.
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    buffer_bytes: int
    largest_gather_bytes: int
    gathered_at_once_bytes: int
    gather_traffic: int
    reduce_traffic: int
    collectives: int
    flags: list[str]


def make_plan(model: nn.Module, policy: Policy, setup: Setup) -> Plan:
    tree = ModuleTree(model)
    root = _units(tree, units_of(policy, tree), setup)
    units = [unit for unit in root.walk() if unit.parameters]
    rows = list(_fold([root], 0))
    gradient_bytes = gathered_bytes = reduced_bytes = collectives = 0
    for unit in units:
        gathers = 2 if setup.reshard_after_forward and unit is not root else 1  # The second is for backward.
        gradient_bytes += unit.gradient_bytes
        gathered_bytes += unit.gather_bytes * gathers
        reduced_bytes += unit.reduce_bytes
        collectives += gathers + bool(unit.reduce_bytes)
    others = setup.ranks - 1  # A rank's own part does not travel.
    return Plan(
        rows=rows,
        units=sum(row.count for row in rows),
        parameters=tree.sizes[""],
        parameter_bytes=sum(unit.shard_bytes for unit in units),
        gradient_bytes=gradient_bytes,
        optimizer_bytes=gradient_bytes * setup.optimizer_slots,
        buffer_bytes=sum(buffer.numel() * buffer.element_size() for buffer in model.buffers()),
        largest_gather_bytes=max(unit.gather_bytes for unit in units),
        gathered_at_once_bytes=root.gathered_at_once,
        gather_traffic=gathered_bytes * others // setup.ranks,
        reduce_traffic=reduced_bytes * others // setup.ranks,
        collectives=collectives if others else 0,
        flags=[*_flags(rows, tree, setup), *refused_by_ties(policy, tree)],
    )


def _units(tree: ModuleTree, names: Sequence[str], setup: Setup) -> UnitCost:
    held: dict[str, list[nn.Parameter]] = {name: [] for name in ["", *names]}
    for home, parameters in tree.parameters.items():
        held[unit_around(home, held)] += parameters
    units = {}
    for name, parameters in held.items():
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        units[name] = UnitCost(
            name,
            type(tree.modules[name]).__name__,
            sum(map(torch.numel, parameters)),
            shard_bytes=_shard_bytes(parameters, setup),
            gradient_bytes=_shard_bytes(trained, setup),
            gather_bytes=_shard_bytes(parameters, setup, setup.in_half_precision) * setup.ranks,
            reduce_bytes=_shard_bytes(trained, setup, setup.in_half_precision) * setup.ranks,
        )
    for name in names:
        parent = name.rpartition(".")[0]
        units[unit_around(parent, units)].children.append(units[name])
    return units[""]


def _shard_bytes(parameters: Sequence[nn.Parameter], setup: Setup, halved: bool = False) -> int:
    """Padding included."""
    elements: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        if setup.per_parameter:
            rows, *row_shape = parameter.shape or (1,)
            elements[parameter.dtype] += chunk_size(rows, setup.ranks) * math.prod(row_shape)
        else:
            elements[parameter.dtype] += parameter.numel()
    total = 0
    for dtype, count in elements.items():
        if not setup.per_parameter:
            count = chunk_size(count, setup.ranks)
        total += count * (2 if halved else dtype.itemsize)
    return total


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", name)


def _shape(unit: UnitCost) -> object:
    return _without_numbers(unit.name), unit.kind, unit.parameters, unit.gradient_bytes, *map(_shape, unit.children)


def _fold(units: Sequence[UnitCost], depth: int) -> Iterator[Row]:
    groups: dict[object, list[UnitCost]] = {}
    for unit in units:
        groups.setdefault(_shape(unit), []).append(unit)
    for alike in groups.values():
        yield Row(depth, _common_name(alike), len(alike), alike[0])
        children = []
        for unit in alike:
            children += unit.children
        yield from _fold(children, depth + 1)


def _common_name(units: Sequence[UnitCost]) -> str:
    """With a star where they differ: "layers.*.mlp"."""
    words = units[0].name.split(".")
    for unit in units:
        for index, word in enumerate(unit.name.split(".")):
            if word != words[index]:
                words[index] = "*"
    return ".".join(words)


def _flags(rows: Sequence[Row], tree: ModuleTree, setup: Setup) -> Iterator[str]:
    root, *inner = rows
    floor = max(_SMALLEST_UNIT, _SMALLEST_SHARD * setup.ranks)
    for row in inner:
        if row.unit.gather_bytes < floor:
            yield (
                f"{row.name} is too small to be worth a collective at {setup.ranks} ranks "
                f"({row.unit.parameters:,} parameters): leave it to the unit around it"
            )
    share = root.unit.parameters / tree.sizes[""]
    if share > _LARGEST_ROOT_SHARE and all(root.unit.parameters > row.unit.parameters for row in inner):
        tied = sum(map(torch.numel, tree.parameters[""])) > root.unit.parameters / 2
        advice = "Most are its own or tied, so no policy can move them" if tied else "Make units of more of its modules"
        yield f"the root holds {share:.0%} of the parameters, and stays gathered for the whole step. {advice}"
