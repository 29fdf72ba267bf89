"""Read, arrange and write."""

import json
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fs_compat._shards.pieces import Pieces
from fs_compat._tables.wrappers import without_wrappers
from fs_compat.convert import _formats, _infer, _names
from fs_compat.convert._checkpoint import (
    RANK_KEYS,
    Checkpoint,
    ReadOptions,
    count_parameters,
    main_models,
)
from fs_compat.convert._cutting import Share
from fs_compat.convert._llama import PARAMS_FILE
from fs_compat.convert._models import STATISTICS, Model
from fs_compat.convert._output import check_target, choose_format, clear_leftovers, write_output
from fs_compat.convert._parts import Parts
from fs_compat.convert._paths import Source
from fs_compat.convert._report import ConvertError, Report, some
from fs_compat.convert._reshard import reshard
from fs_compat.convert._sources import read_parts
from fs_compat.convert._tree import ABSENT, replaced, show


def run(
    sources: Source | Sequence[Source],
    target: Path | None,
    options: ReadOptions,
    *,
    format: str | None,
    ranks: int | None,
    model_parallel: int | None,
    model_only: bool,
    force: bool,
    progress: Callable[[int, int], None] | None,
) -> Report:
    if target is None:
        if format or ranks is not None or model_parallel is not None or model_only:
            raise ConvertError(
                "--format, --ranks, --model-parallel and --model-only say what to write, so they need -o"
            )
        return _describe(read_parts(sources, options, None, keeps_count=True), options, model_only=False)
    format = choose_format(target, format, ranks, model_parallel)
    if model_only and ranks is not None:
        raise ConvertError("--model-only and --ranks cannot be combined")
    parts = read_parts(sources, options, model_parallel, keeps_count=ranks is not None)
    first = parts.checkpoints[0]
    model_only = model_only or format == "safetensors"
    try:
        if format != "folder":
            output = _plan(parts.take(Share(0, 1)), format, model_only)
        elif ranks and model_parallel is None and len(parts.checkpoints) == 1:
            output = _formats.plan_folder(lambda: reshard(first, ranks))
        else:
            count = model_parallel or len(parts.checkpoints)
            output = _formats.plan_folder(lambda: _part_files(parts, count, ranks, model_only), _companions(first))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConvertError(f"an entry cannot be saved again: {error}. --model-only leaves it out") from error
    check_target(output, target, sorted(parts.inputs), force)
    first.notes += clear_leftovers(target)
    report = _describe(parts, options, model_only)
    if ranks is not None and options.keep_rank is None and any(model.unlike_experts for model in first.models):
        raise ConvertError(f"{report.problems[0]}; --ranks would then give that one's experts to every rank")
    return replace(report, tensors_written=output.tensor_count, bytes_written=write_output(output, target, progress))


def _part_files(parts: Parts, count: int, ranks: int | None, model_only: bool) -> Iterator[tuple[str, Any]]:
    first, style = parts.checkpoints[0], parts.files
    if parts.blueprint.source.endswith(PARAMS_FILE) and not _names.names_a_part(style[0]):
        style = [Path("consolidated.00.pth")]
    is_whole = [model.shards is None for model in first.models if model.path in parts.cuts]
    is_whole += [each.was_gathered or each.keeps_keys for each in first.optimizers if each.path in parts.cuts]
    if ranks and any(is_whole):
        raise ConvertError("--ranks needs model-parallel parts whose weights and optimizer are FSDP's shards")
    for index in range(count):
        part = parts.take(Share(index, count))
        if ranks:
            for rank, (_, tree) in enumerate(reshard(part, ranks)):
                yield _names.part_name(style, index, rank), tree
        else:
            yield _names.part_name(style, index), _only_model(part, {}).state if model_only else _merged_tree(part)


def _companions(checkpoint: Checkpoint) -> list[Path]:
    """What Llama's code reads from the folder of the parts."""
    folder = checkpoint.files[0].parent
    if (folder / "checklist.chk").exists():
        checkpoint.notes.append("checklist.chk is not copied, since its sums are those of the old files")
    return [file for file in [folder / PARAMS_FILE, *sorted(folder.glob("tokenizer*"))] if file.is_file()]


def _plan(checkpoint: Checkpoint, format: str, model_only: bool) -> _formats.Output:
    if format == "safetensors":
        return _plan_safetensors(checkpoint)
    tree = _only_model(checkpoint, {}).state if model_only else _merged_tree(checkpoint)
    if format == "pt":
        return _formats.plan_pt(tree)
    if not isinstance(tree, Mapping):
        raise ConvertError("torch.distributed.checkpoint holds a dict, and the files hold a list. Pass --model-only")
    return _formats.plan_dcp(tree)


def _merged_tree(checkpoint: Checkpoint) -> Any:
    changes = dict.fromkeys([*checkpoint.metadata_paths, *checkpoint.left_out], ABSENT)
    changes.update({model.path: model.state for model in checkpoint.models})
    changes.update({optimizer.path: optimizer.merged() for optimizer in checkpoint.optimizers})
    return replaced(checkpoint.trees[0], changes)


def _only_model(checkpoint: Checkpoint, kept: Mapping[str, str]) -> Model:
    """Note all that an output of just the model, and the entries in `kept`, lacks."""
    model, *others = main_models(checkpoint)
    if others:
        keys = some(repr(show(each.path)) for each in [model, *others])
        raise ConvertError(f"this output holds one model, and the files have {keys}. Choose with --weights-key")
    paths = [*(o.path for o in checkpoint.optimizers), *(m.path for m in checkpoint.models if m is not model)]
    lacking = [*map(show, [*paths, *checkpoint.left_out]), *(key for key in checkpoint.others() if key not in kept)]
    if lacking := [key for key in lacking if key not in RANK_KEYS]:
        checkpoint.notes.append(f"the output holds just the model. Left out: {', '.join(lacking)}")
    return model


def _plan_safetensors(checkpoint: Checkpoint) -> _formats.Output:
    texts = {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in checkpoint.others().items()
        if isinstance(value, str | int | float) and key != "format"
    }
    state = _only_model(checkpoint, texts).state
    if texts:
        checkpoint.notes.append(f"kept as text in the file's metadata: {', '.join(texts)}")
    if lacking := [name for name, value in state.items() if not isinstance(value, Pieces)]:
        raise ConvertError(f"safetensors holds only dense tensors, and the model has {some(lacking)}. Write a .pt file")
    return _formats.plan_safetensors(state, texts)


def _remarks_on_model(checkpoint: Checkpoint, model: Model, notes: list[str], problems: list[str]) -> None:
    changed = [
        without_wrappers(key)
        for key, value in model.saved.items()
        if key in checkpoint.made_plain.keys and not isinstance(value, torch.Tensor)
    ]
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


def _describe(parts: Parts, options: ReadOptions, model_only: bool) -> Report:
    checkpoint = parts.take(Share(0, 1))
    models, rank = main_models(checkpoint), options.keep_rank or 0
    notes, problems = list(checkpoint.notes), []
    for model in checkpoint.models:
        if model.shards and not all(unit.records_ties for unit in model.shards.layout.units):
            notes.append("fairscale before 0.3.9 did not record ties: a flattened tied weight has only its first name")
        if model.unlike_buffers:
            notes.append(
                f"these buffers differ between ranks, and rank {rank}'s are kept: {some(model.unlike_buffers)}"
            )
        if model.unlike_experts:
            lost = f"each rank has its own {some(model.unlike_experts)}, and one model holds only rank {rank}'s"
            if options.keep_rank is None:
                problems.append(f"{lost}. Choose the rank with --keep-rank")
            else:
                notes.append(lost)
    for model in models:
        _remarks_on_model(checkpoint, model, notes, problems)
    problems += checkpoint.problems
    if checkpoint.other_parts:
        # A part's shards are merged on purpose, but a whole file is easily taken for the whole model.
        (notes if models[0].shards else problems).append(
            f"this is one model-parallel part, not the whole model. The others are in {some(checkpoint.other_parts)}"
        )
    if not model_only:
        notes += checkpoint.entry_notes
        problems += [f"{show(path)!r} is left out: {why}" for path, why in checkpoint.left_out.items()]
    flat = {backing.is_flat for model in models if model.shards for backing in model.shards.layout.backings}
    style = "partly flattened" if len(flat) > 1 else "flattened" if True in flat else "not flattened"
    whole = "one model-parallel part" if checkpoint.other_parts else "full state dict"
    tensors = [value for model in models for key, value in model.state.items() if not key.endswith(STATISTICS)]
    kind, order = f"fairscale shards, {style}" if flat else whole, checkpoint.order
    if (count := len(parts.checkpoints)) > 1:
        kind = f"{count} model-parallel parts, each of {kind}" if flat else f"{count} model-parallel parts"
        order = f"parts by their names, and shards {order}" if flat else "by the files' names or as given"
    return Report(
        kind=kind,
        files=tuple(parts.files),
        order=order,
        models=tuple(show(model.path) for model in models),
        optimizers=tuple(show(optimizer.path) for optimizer in checkpoint.optimizers),
        units=sum(len(model.layout.units) if model.layout else len(_infer.unit_paths(model.saved)) for model in models),
        parameters=sum(count_parameters(model) for model in models),
        dtypes=tuple(sorted({_formats.dtype_name(tensor.dtype) for tensor in tensors if isinstance(tensor, Pieces)})),
        bytes_read=sum(file.stat().st_size for file in parts.inputs),
        notes=tuple(dict.fromkeys(notes)),
        problems=tuple(dict.fromkeys(problems)),
    )
