"""Check that model-parallel parts make one model, and find the cut of each of its tensors."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fs_compat._shards.pieces import Pieces, looks_constant
from fs_compat.convert import _names
from fs_compat.convert._blueprint import Blueprint, Cut
from fs_compat.convert._cutting import part_shape
from fs_compat.convert._report import ConvertError, some
from fs_compat.convert._tree import same_value

_EXPERT = re.compile(r"(^|[._])(experts?|moe)([._]|$)")
_INSIDE_EXPERT = re.compile(r"(^|[._])experts\.")
_QUANTISED = re.compile(r"\.(qweight|qzeros|scales?|weight_scale|SCB|absmax)$")
State = Mapping[str, Any]


def agreed_cuts(states: Sequence[State], labels: Sequence[str], blueprint: Blueprint) -> dict[str, Cut]:
    """The cuts of the tensors that have one. All the others are the same in every part."""
    for state, label in zip(states, labels, strict=True):
        _refuse_unsupported(state, label, blueprint)
        _require_same_tensors(state, label, states[0], labels[0])
    cuts = _cuts_with_ties(states[0], blueprint)
    check_count(states[0], labels, blueprint)
    for name in states[0]:
        if name not in cuts:
            _check_uncut(name, states, labels, blueprint)
    # Fresh biases are the same in every part, and prove nothing.
    distinctive = [name for name in cuts if not looks_constant(next(states[0][name].blocks()))]
    _refuse_repeats(states, labels, distinctive)
    for name in distinctive:
        # With no model to give its whole shape, a plain layer in a parallel one's place would be doubled.
        is_inferred = name not in blueprint.uncut and not cuts[name].heads
        if is_inferred and len(states) > 1 and all(same(states[0][name], state[name]) for state in states[1:]):
            raise ConvertError(f"{name!r} is the same in every part, though Llama cuts it. {blueprint.advice}")
    return cuts


def unknown_tensors(state: State, cuts: Mapping[str, Cut], blueprint: Blueprint) -> list[str]:
    unknown = []
    for name, value in state.items():
        if isinstance(value, Pieces) and value.numel > 1 and name not in cuts and name not in blueprint.uncut:
            unknown.append(name)
    return unknown


def check_new_count(cuts: Mapping[str, Cut], count: int) -> None:
    for name, cut in cuts.items():
        if cut.doubt:
            raise ConvertError(f"the layout of {name!r} is unknown: {cut.doubt}")
        for heads in cut.heads:
            if heads % count:
                raise ConvertError(f"{name!r} has {heads} heads, which {count} parts do not divide")
    for name, cut in cuts.items():
        for block in cut.blocks:
            if block % count:
                size = f"blocks of {block}" if len(cut.blocks) > 1 else block
                lines = ("rows", "columns")[cut.dim]
                raise ConvertError(f"{name!r} has {size} {lines}, which {count} parts do not divide")


def same(first: object, second: object) -> bool:
    if isinstance(first, Pieces) and isinstance(second, Pieces):
        return first.equals(second)
    return same_value(first, second)


def _refuse_unsupported(state: State, label: str, blueprint: Blueprint) -> None:
    for name, value in state.items():
        is_cut = name in blueprint.cuts
        is_wide_float = isinstance(value, Pieces) and value.dtype.is_floating_point and value.dtype.itemsize > 1
        belongs_to_parallel_layer = f"{name.rpartition('.')[0]}.weight" in blueprint.cuts
        is_scale = belongs_to_parallel_layer and name not in blueprint.uncut and _QUANTISED.search(name)
        is_weight = is_cut or name.endswith((".weight", ".qweight"))
        if (is_weight and not is_wide_float) or is_scale:
            raise ConvertError(
                f"{label} is quantised, as {name!r} shows, and such weights cannot be merged or split. Convert the "
                "unquantised checkpoint, and quantise the result"
            )
        # A router is known to be whole. A plain layer in an expert may be another one's on each rank.
        is_known = name in blueprint.uncut and (belongs_to_parallel_layer or not _INSIDE_EXPERT.search(name))
        if _EXPERT.search(name) and not is_cut and not is_known:
            raise ConvertError(
                f"{name!r} in {label} belongs to a mixture of experts. The files do not say whether parts hold "
                "different experts or slices of each, so they cannot be merged or split"
            )


def _require_same_tensors(state: State, label: str, first: State, first_label: str) -> None:
    def described(value: object) -> str:
        return f"{value.dtype} of shape {value.shape}" if isinstance(value, Pieces) else type(value).__name__

    foreign = f"{label} is not a model-parallel part of the same model as {first_label}"
    if odd := sorted(state.keys() ^ first.keys()):
        raise ConvertError(f"{foreign}: only one of them has {some(map(repr, odd), 3)}")
    for name in first:
        if described(state[name]) != described(first[name]):
            raise ConvertError(f"{foreign}: its {name!r} is {described(state[name])}, not {described(first[name])}")


def _cuts_with_ties(state: State, blueprint: Blueprint) -> dict[str, Cut]:
    """A plain layer that is tied to a parallel one is cut with it."""
    owners: dict[Pieces, str] = {}
    for name, tensor in state.items():
        if name in blueprint.cuts:
            owner = owners.setdefault(tensor, name)
            ours, theirs = blueprint.cuts[name], blueprint.cuts[owner]
            if (ours.dim, ours.blocks) != (theirs.dim, theirs.blocks):
                raise ConvertError(f"{name!r} is tied to {owner!r}, but by {blueprint.source} they are cut differently")
    cuts = {}
    for name, tensor in state.items():
        if isinstance(tensor, Pieces) and tensor in owners:
            cuts[name] = blueprint.cuts.get(name, blueprint.cuts[owners[tensor]])
    return cuts


def check_count(state: State, labels: Sequence[str], blueprint: Blueprint) -> None:
    """Every cut tensor's shape must make a whole from as many parts as there are `labels`."""
    counts = set()
    for name, cut in blueprint.cuts.items():
        if name not in state:
            continue
        shape = state[name].shape
        count = _count_of_parts(shape, cut)
        counts.add(count)
        whole = part_shape(shape, cut, count=1)
        if not count or len(counts) > 1 or whole != blueprint.uncut.get(name, whole):
            raise ConvertError(
                f"{name!r} has the shape {shape} in {labels[0]}, which does not fit the whole model's "
                f"{blueprint.uncut.get(name, whole)}, by {blueprint.source}. That is another model's"
            )
    if counts and (needed := counts.pop()) != len(labels):
        fault = "repeated, or belongs to another checkpoint"
        if len(labels) < needed:
            fault = f"missing, such as {_names.part_name(list(map(Path, labels)), len(labels))}"
        raise ConvertError(
            f"a model-parallel part is {fault}: by {blueprint.source} the tensors were cut in {needed}, "
            f"but the parts given are {some(labels, 9)}"
        )


def _count_of_parts(shape: tuple[int, ...], cut: Cut) -> int:
    """How many tensors of this shape make the whole, or 0 if no number does."""
    if len(shape) <= cut.dim or not shape[cut.dim]:
        return 0
    count, remainder = divmod(cut.length, shape[cut.dim])
    if remainder or not count or any(block % count for block in cut.blocks):
        return 0
    return count


def _check_uncut(name: str, states: Sequence[State], labels: Sequence[str], blueprint: Blueprint) -> None:
    first = states[0][name]
    if isinstance(first, Pieces) and first.shape != blueprint.uncut.get(name, first.shape):
        raise ConvertError(
            f"{name!r} has the shape {first.shape} in {labels[0]}, but {blueprint.uncut[name]} by {blueprint.source}, "
            "where no parallel layer cuts it. It is another model's, or was cut by other code"
        )
    for state, label in zip(states[1:], labels[1:], strict=True):
        if same(first, state[name]):
            continue
        if name in blueprint.uncut:
            raise ConvertError(
                f"{name!r} should be the same in every model-parallel part, but {label} disagrees with {labels[0]}. "
                "One is from another checkpoint, or the ranks drifted apart in training"
            )
        raise ConvertError(
            f"{name!r} differs between the model-parallel parts {labels[0]} and {label}, and nothing says how it was "
            f"cut or fused. {blueprint.advice}"
        )


def _refuse_repeats(states: Sequence[State], labels: Sequence[str], distinctive: Sequence[str]) -> None:
    for earlier, later in itertools.combinations(range(len(states)), 2):
        if distinctive and all(states[earlier][name].equals(states[later][name]) for name in distinctive):
            raise ConvertError(f"{labels[later]} repeats {labels[earlier]}: they hold the same weights")
