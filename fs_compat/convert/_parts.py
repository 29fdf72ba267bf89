"""A checkpoint's model-parallel parts, and any one part of another number of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from fs_compat._containers import children
from fs_compat._shards.metadata import Backing, Layout, UnitLayout
from fs_compat._shards.pieces import Pieces
from fs_compat.convert import _agreement, _entries
from fs_compat.convert._blueprint import Blueprint, Cut
from fs_compat.convert._checkpoint import Checkpoint
from fs_compat.convert._cutting import NewPart, cut_model, cut_optimizer
from fs_compat.convert._merge_optimizer import merge_optimizer
from fs_compat.convert._models import Model
from fs_compat.convert._optimizer import Optimizer, UnnamedError, is_elementwise, is_optimizer, parameter_keys
from fs_compat.convert._report import ConvertError, some
from fs_compat.convert._tree import ABSENT, KeyPath, all_same, find, get, same_value, show, without


@dataclass
class Parts:
    """Checked against each other. What is said of them all, or left out, is kept with the first."""

    checkpoints: list[Checkpoint]
    blueprint: Blueprint
    cuts: dict[KeyPath, dict[str, Cut]] = field(default_factory=dict)  # for each model and optimizer that is cut

    @property
    def labels(self) -> list[str]:
        return [checkpoint.labels[0] for checkpoint in self.checkpoints]

    @property
    def trees(self) -> list[Any]:
        return [checkpoint.trees[0] for checkpoint in self.checkpoints]

    @property
    def files(self) -> list[Path]:
        files = []
        for checkpoint in self.checkpoints:
            files += checkpoint.files
        return files

    @property
    def inputs(self) -> set[Path]:
        files = set(self.files)
        for checkpoint in self.checkpoints:
            files.update(checkpoint.other_files)
        return files

    def merged(self) -> Checkpoint:
        return self.take(NewPart(0, 1))

    def take(self, new: NewPart) -> Checkpoint:
        """A part, as if it had been read from files."""
        if new.count == len(self.checkpoints) == 1:
            return self.checkpoints[0]
        first = self.checkpoints[0]
        models = []
        for model in first.models:
            if model.path in self.cuts:
                records = self.blueprint.records if new.count == 1 else {}
                model = cut_model(_models_at(self, model.path), self.cuts[model.path], new, records)
            models.append(model)
        optimizers = []
        for optimizer in first.optimizers:
            if optimizer.path in self.cuts:
                optimizer = cut_optimizer(_optimizers_at(self, optimizer.path), self.cuts[optimizer.path], new)
            optimizers.append(optimizer)
        tree = _entries.renumbered(self.trees, self.cuts, new.index, new.count)
        return replace(first, trees=[tree, *first.trees[1:]], models=models, optimizers=optimizers)


def match_parts(
    checkpoints: list[Checkpoint], blueprint: Blueprint, new_count: int, param_order: Sequence[str] | None
) -> Parts:
    """Check that the parts make one model, and find how each of its tensors is cut."""
    parts, first = Parts(checkpoints, blueprint), checkpoints[0]
    main = first.largest_model
    for model in first.models:
        if model is main or model.layout or model.state.keys() & blueprint.cuts.keys():
            _match_model(parts, model.path, new_count)
    _entries.refuse_mixed(parts.trees, [checkpoint.files[0] for checkpoint in checkpoints], parts.cuts, are_parts=True)
    for checkpoint in checkpoints[1:]:
        first.left_out.update(checkpoint.left_out)
        first.problems += checkpoint.problems
    for path in find(first.trees[0], is_optimizer):
        if main.layout is None:  # A reason that assumed shards does not hold.
            first.left_out.pop(path, None)
        if path not in first.left_out:
            try:
                _match_optimizer(parts, path, main.path, param_order)
            except UnnamedError as error:
                first.left_out[path] = str(error)
    first.optimizers = [optimizer for optimizer in first.optimizers if optimizer.path not in first.left_out]
    _leave_out_other_cut_tensors(parts, main)
    first.note_entries(list(map(children, _other_entries(parts))), "part")
    if new_count != len(checkpoints):
        first.notes += blueprint.notes
    return parts


def _models_at(parts: Parts, path: KeyPath) -> list[Model]:
    models = []
    for checkpoint in parts.checkpoints:
        if path not in checkpoint.model_paths:
            raise ConvertError(
                f"{checkpoint.labels[0]} has no weights at {show(path)!r}, as {parts.labels[0]} has: it is another "
                "checkpoint"
            )
        models.append(checkpoint.models[checkpoint.model_paths.index(path)])
    return models


def _optimizers_at(parts: Parts, path: KeyPath) -> list[Optimizer]:
    optimizers = []
    for checkpoint in parts.checkpoints:
        for optimizer in checkpoint.optimizers:
            if optimizer.path == path:
                optimizers.append(optimizer)
    return optimizers


def _match_model(parts: Parts, path: KeyPath, new_count: int) -> None:
    models, blueprint = _models_at(parts, path), parts.blueprint
    for model, label in zip(models, parts.labels, strict=True):
        if model.per_rank_experts:
            raise ConvertError(
                f"the ranks of {label} each have their own {some(model.per_rank_experts)}. Experts cannot be merged or "
                "split as model-parallel parts. Convert each part's files alone, with --keep-rank"
            )
    cuts = parts.cuts[path] = _agreement.agreed_cuts([model.state for model in models], parts.labels, blueprint)
    if new_count == len(models):
        return
    unknown = _agreement.unknown_tensors(models[0].state, cuts, blueprint)
    if unknown and (len(models) == 1 or not cuts):
        raise ConvertError(f"nothing says whether or how {some(map(repr, unknown), 3)} is cut. {blueprint.advice}")
    if not cuts and new_count > 1:
        raise ConvertError(f"{blueprint.source} has no model-parallel layers, so there is nothing to split")
    if unknown:
        parts.checkpoints[0].notes.append(f"these are the same in every part, and are kept whole: {some(unknown)}")
    _agreement.check_new_count(cuts, new_count)


def _match_optimizer(parts: Parts, path: KeyPath, main: KeyPath, param_order: Sequence[str] | None) -> None:
    for checkpoint, model in zip(parts.checkpoints, _models_at(parts, main), strict=True):
        if path not in checkpoint.optimizer_paths:
            checkpoint.optimizers.append(_read_plain_optimizer(checkpoint, path, model, parts.blueprint, param_order))
    first, *others = _optimizers_at(parts, path)
    cuts, names = parts.cuts[main], list(_models_at(parts, main)[0].state)
    if unknown := first.state.keys() - set(names):
        raise UnnamedError(f"it is another model's, and nothing says how its {some(sorted(unknown), 2)} is cut")
    for other, label in zip(others, parts.labels[1:], strict=True):
        if other.state.keys() != first.state.keys():
            raise UnnamedError(f"it has state for other parameters in {label} than in {parts.labels[0]}")
        for name, entry in first.state.items():
            theirs = other.state[name]
            if entry.keys() != theirs.keys() or not same_value(entry.get("step"), theirs.get("step")):
                raise ConvertError(
                    f"{label} is from another checkpoint than {parts.labels[0]}, by its optimizer's step"
                )
            for key, value in entry.items():
                is_cut = name in cuts and isinstance(value, Pieces)
                if not is_cut and not _agreement.same(value, theirs[key]):
                    raise UnnamedError(f"each model-parallel part has its own {key!r} for {name!r}")
    parts.cuts[path] = cuts
    first.model_order = names  # The new parts are not sharded, and `optimizer.load_state_dict` goes by position.


def _read_plain_optimizer(
    checkpoint: Checkpoint, path: KeyPath, model: Model, blueprint: Blueprint, param_order: Sequence[str] | None
) -> Optimizer:
    """One that FSDP never sharded, so that it holds whole tensors of its part."""
    saved = get(checkpoint.trees[0], path)
    if not is_optimizer(saved):
        raise UnnamedError(f"{checkpoint.labels[0]} lacks its share")
    backings: dict[Pieces, Backing] = {}
    for name, tensor in model.state.items():
        if name in blueprint.parameters:
            backings.setdefault(tensor, Backing.of_parameter(name, tensor.shape))
    keys = parameter_keys(saved)
    if all(isinstance(key, str) for key in keys):
        param_order = keys
    described = replace(model, layout=Layout((UnitLayout("", tuple(backings.values())),)), shards=None)
    optimizer = merge_optimizer(path, [saved], [described], checkpoint.labels[:1], 0, param_order)
    optimizer.keeps_keys = True
    _check_shapes(optimizer)
    checkpoint.note_groups(optimizer, param_order)
    return optimizer


def _check_shapes(optimizer: Optimizer) -> None:
    """Positions were matched by counts of elements, which a column layer and a row layer often share."""
    for key, tensor in optimizer.keyed_tensors():
        for value in optimizer.saved["state"].get(key, {}).values():
            if is_elementwise(value) and value.shape != tensor.backing.shapes[0]:
                raise UnnamedError(
                    f"its state for {tensor.backing.key!r} has another shape. If it had its parameters in another "
                    "order than the model, pass --param-order"
                )


def _other_entries(parts: Parts) -> list[object]:
    """Each part's tree, without what has been dealt with."""
    first = parts.checkpoints[0]
    known_paths = [*parts.cuts, *first.left_out, *first.metadata_paths]
    trees = []
    for tree in parts.trees:
        trees.append(without(tree, [path for path in known_paths if get(tree, path) is not ABSENT]))
    return trees


def _leave_out_other_cut_tensors(parts: Parts, main: Model) -> None:
    """Weights under other names, as a moving average or master copies keep them, would be those of one old part."""
    first = parts.checkpoints[0]
    cut_shapes = {main.state[name].shape for name in parts.cuts[main.path]}
    flat_shape = (main.count_parameters(),)
    trees = _other_entries(parts)
    can_compare = len(trees) > 1  # A single part's matrices are judged by their shapes alone.

    def is_weight(value: object) -> bool:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return False
        if value.shape == flat_shape:
            return True
        return value.dim() > 1 and (can_compare or value.shape in cut_shapes)

    def holds_weights(value: object) -> bool:
        if is_weight(value):
            return True
        return value is not trees[0] and any(map(is_weight, children(value).values()))

    for path in find(trees[0], holds_weights):
        if not can_compare or not all_same([get(tree, path) for tree in trees]):
            first.left_out[path] = "it holds one model-parallel part's tensors, and nothing says how they were cut"
    first.models = [model for model in first.models if model.path not in first.left_out]
