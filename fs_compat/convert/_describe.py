"""Make the report on what was read."""

import torch

from fs_compat._shards.pieces import Pieces
from fs_compat._tables.wrappers import without_wrappers
from fs_compat.convert._checkpoint import Checkpoint, ReadOptions
from fs_compat.convert._infer import STATISTICS
from fs_compat.convert._models import Model
from fs_compat.convert._parts import Parts
from fs_compat.convert._report import Report, some
from fs_compat.convert._tree import show


def describe(parts: Parts, options: ReadOptions, model_only: bool) -> Report:
    checkpoint = parts.merged()
    models = checkpoint.main_models
    kind, order = _kind_and_order(checkpoint, len(parts.checkpoints))
    notes, problems = _notes_and_problems(checkpoint, options.keep_rank, model_only)
    return Report(
        kind=kind,
        files=tuple(parts.files),
        order=order,
        models=tuple(show(model.path) for model in models),
        optimizers=tuple(map(show, checkpoint.optimizer_paths)),
        units=sum(model.count_units() for model in models),
        parameters=sum(model.count_parameters() for model in models),
        dtypes=_dtypes(models),
        bytes_read=sum(file.stat().st_size for file in parts.inputs),
        notes=tuple(dict.fromkeys(notes)),
        problems=tuple(dict.fromkeys(problems)),
    )


def _kind_and_order(checkpoint: Checkpoint, part_count: int) -> tuple[str, str]:
    shards = _kind_of_shards(checkpoint.main_models)
    if part_count > 1 and shards:
        order = f"parts by their names, and shards {checkpoint.order}"
        return f"{part_count} model-parallel parts, each of {shards}", order
    if part_count > 1:
        return f"{part_count} model-parallel parts", "by the files' names or as given"
    if shards:
        return shards, checkpoint.order
    if checkpoint.other_parts:
        return "one model-parallel part", checkpoint.order
    return "full state dict", checkpoint.order


def _kind_of_shards(models: list[Model]) -> str | None:
    are_flat = []
    for model in models:
        if model.shards:
            are_flat += [backing.is_flat for backing in model.shards.layout.backings]
    if not are_flat:
        return None
    if all(are_flat):
        return "fairscale shards, flattened"
    if any(are_flat):
        return "fairscale shards, partly flattened"
    return "fairscale shards, not flattened"


def _dtypes(models: list[Model]) -> tuple[str, ...]:
    names = set()
    for model in models:
        for key, value in model.state.items():
            if isinstance(value, Pieces) and not key.endswith(STATISTICS):
                names.add(str(value.dtype).removeprefix("torch."))
    return tuple(sorted(names))


def _notes_and_problems(checkpoint: Checkpoint, keep_rank: int | None, model_only: bool) -> tuple[list[str], list[str]]:
    notes = list(checkpoint.notes)
    problems: list[str] = []
    for model in checkpoint.models:
        _remark_on_ranks(model, keep_rank, notes, problems)
    for model in checkpoint.main_models:
        _remark_on_contents(model, checkpoint, notes, problems)
    problems += checkpoint.problems
    if checkpoint.other_parts:
        # A part's shards are merged on purpose, but a whole file is easily taken for the whole model.
        remarks = notes if checkpoint.main_models[0].shards else problems
        remarks.append(
            f"this is one model-parallel part, not the whole model. The others are in {some(checkpoint.other_parts)}"
        )
    if not model_only:
        notes += checkpoint.entry_notes
        for path, why in checkpoint.left_out.items():
            problems.append(f"{show(path)!r} is left out: {why}")
    return notes, problems


def _remark_on_ranks(model: Model, keep_rank: int | None, notes: list[str], problems: list[str]) -> None:
    rank = keep_rank or 0
    if model.shards and not all(unit.records_ties for unit in model.shards.layout.units):
        notes.append("fairscale before 0.3.9 did not record ties: a flattened tied weight has only its first name")
    if model.per_rank_buffers:
        notes.append(f"these buffers differ between ranks, and rank {rank}'s are kept: {some(model.per_rank_buffers)}")
    if model.per_rank_experts:
        lost = f"each rank has its own {some(model.per_rank_experts)}, and one model holds only rank {rank}'s"
        if keep_rank is None:
            problems.append(f"{lost}. Choose the rank with --keep-rank")
        else:
            notes.append(lost)


def _remark_on_contents(model: Model, checkpoint: Checkpoint, notes: list[str], problems: list[str]) -> None:
    changed = []
    for key, value in model.saved.items():
        if key in checkpoint.made_plain.keys and not isinstance(value, torch.Tensor):
            changed.append(without_wrappers(key))
    if changed:
        problems.append(
            f"the model's {some(changed)} changed type: objects of other classes are kept as plain data, since making "
            "them would run code. --trust-pickle keeps them as they are"
        )
    if suspects := model.possible_second_names():
        notes.append(
            f"there are no weights for {some(suspects)}, unlike other modules of that name. If that is one module in "
            "two places, fairscale did not record it: see 'A module in two places' in docs/checkpoints.md"
        )
