"""Read, arrange and write."""

import json
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fs_compat._shards.pieces import Pieces
from fs_compat.convert import _formats, _names
from fs_compat.convert._checkpoint import RANK_KEYS, Checkpoint, ReadOptions
from fs_compat.convert._cutting import NewPart
from fs_compat.convert._dcp import plan_dcp
from fs_compat.convert._describe import describe
from fs_compat.convert._llama import PARAMS_FILE
from fs_compat.convert._models import Model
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
        return describe(read_parts(sources, options, None, keeps_count=True), options, model_only=False)
    format = choose_format(target, format, ranks, model_parallel)
    if model_only and ranks is not None:
        raise ConvertError("--model-only and --ranks cannot be combined")
    parts = read_parts(sources, options, model_parallel, keeps_count=ranks is not None)
    first = parts.checkpoints[0]
    model_only = model_only or format == "safetensors"
    try:
        if format == "folder":
            output = _plan_folder(parts, ranks, model_parallel, model_only)
        else:
            output = _plan_merged(parts.merged(), format, model_only)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConvertError(f"an entry cannot be saved again: {error}. --model-only leaves it out") from error
    check_target(output, target, sorted(parts.inputs), force)
    first.notes += clear_leftovers(target)
    report = describe(parts, options, model_only)
    if ranks is not None and options.keep_rank is None and any(model.per_rank_experts for model in first.models):
        raise ConvertError(f"{report.problems[0]}; --ranks would then give that one's experts to every rank")
    return replace(report, tensors_written=output.tensor_count, bytes_written=write_output(output, target, progress))


def _plan_folder(parts: Parts, ranks: int | None, model_parallel: int | None, model_only: bool) -> _formats.Output:
    """fairscale's own files, for another number of ranks or of model-parallel parts."""
    first = parts.checkpoints[0]
    if ranks and model_parallel is None and len(parts.checkpoints) == 1:
        return _formats.plan_folder(lambda: reshard(first, ranks))
    count = model_parallel or len(parts.checkpoints)
    return _formats.plan_folder(lambda: _part_files(parts, count, ranks, model_only), _companions(first))


def _part_files(parts: Parts, count: int, ranks: int | None, model_only: bool) -> Iterator[tuple[str, object]]:
    """Each new file's name and contents."""
    name_style = parts.files
    if parts.blueprint.source.endswith(PARAMS_FILE) and not _names.names_a_part(name_style[0]):
        name_style = [Path("consolidated.00.pth")]
    if ranks and not _are_fsdp_shards(parts):
        raise ConvertError("--ranks needs model-parallel parts whose weights and optimizer are FSDP's shards")
    for index in range(count):
        part = parts.take(NewPart(index, count))
        if ranks:
            for rank, (_, tree) in enumerate(reshard(part, ranks)):
                yield _names.part_name(name_style, index, rank), tree
        else:
            yield _names.part_name(name_style, index), _contents(part, model_only)


def _are_fsdp_shards(parts: Parts) -> bool:
    first = parts.checkpoints[0]
    for model in first.models:
        if model.path in parts.cuts and model.shards is None:
            return False
    for optimizer in first.optimizers:
        if optimizer.path in parts.cuts and (optimizer.was_gathered or optimizer.keeps_keys):
            return False
    return True


def _companions(checkpoint: Checkpoint) -> list[Path]:
    """What Llama's code reads from the folder of the parts."""
    folder = checkpoint.files[0].parent
    if (folder / "checklist.chk").exists():
        checkpoint.notes.append("checklist.chk is not copied, since its sums are those of the old files")
    return [file for file in [folder / PARAMS_FILE, *sorted(folder.glob("tokenizer*"))] if file.is_file()]


def _plan_merged(checkpoint: Checkpoint, format: str, model_only: bool) -> _formats.Output:
    if format == "safetensors":
        return _plan_safetensors(checkpoint)
    tree = _contents(checkpoint, model_only)
    if format == "pt":
        return _formats.plan_pt(tree)
    if not isinstance(tree, Mapping):
        raise ConvertError("torch.distributed.checkpoint holds a dict, and the files hold a list. Pass --model-only")
    return plan_dcp(tree)


def _contents(checkpoint: Checkpoint, model_only: bool) -> object:
    """Rank 0's file, with whole models and optimizers in place of its shards."""
    if model_only:
        return _only_model(checkpoint).state
    changes = dict.fromkeys([*checkpoint.metadata_paths, *checkpoint.left_out], ABSENT)
    for model in checkpoint.models:
        changes[model.path] = model.state
    for optimizer in checkpoint.optimizers:
        changes[optimizer.path] = optimizer.merged()
    return replaced(checkpoint.trees[0], changes)


def _only_model(checkpoint: Checkpoint, kept_entries: Collection[str] = ()) -> Model:
    """Return the one model, and note all that an output of just that and `kept_entries` lacks."""
    model, *other_models = checkpoint.main_models
    if other_models:
        keys = some(repr(show(each.path)) for each in checkpoint.main_models)
        raise ConvertError(f"this output holds one model, and the files have {keys}. Choose with --weights-key")
    paths = [*checkpoint.optimizer_paths, *checkpoint.model_paths, *checkpoint.left_out]
    paths.remove(model.path)
    lacking = list(map(show, paths))
    for key in checkpoint.user_entries():
        if key not in kept_entries:
            lacking.append(key)
    lacking = [key for key in lacking if key not in RANK_KEYS]
    if lacking:
        checkpoint.notes.append(f"the output holds just the model. Left out: {', '.join(lacking)}")
    return model


def _plan_safetensors(checkpoint: Checkpoint) -> _formats.Output:
    texts = {}
    for key, value in checkpoint.user_entries().items():
        if key == "format":  # Readers take that for the framework's name.
            continue
        if isinstance(value, str):
            texts[key] = value
        elif isinstance(value, int | float):
            texts[key] = json.dumps(value)
    state = _only_model(checkpoint, texts).state
    if texts:
        checkpoint.notes.append(f"kept as text in the file's metadata: {', '.join(texts)}")
    if unfit := [name for name, value in state.items() if not isinstance(value, Pieces)]:
        raise ConvertError(f"safetensors holds only dense tensors, and the model has {some(unfit)}. Write a .pt file")
    return _formats.plan_safetensors(state, texts)
