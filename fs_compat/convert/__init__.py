"""Open the checkpoints that fairscale left behind, with no GPU, process group or fairscale.

`_run` drives a conversion. No tensor is assembled on the way: each stays `Pieces` of the mapped files until written.

1. `_sources` sorts the files into model-parallel parts. Most checkpoints have one.
2. `_reading` makes a `Checkpoint` of each part: it loads the ranks (`_ranks`), finds the state dicts (`_find_models`),
   and merges them (`_merge_model`, `_merge_optimizer`).
3. `_parts` checks the parts against each other and a `Blueprint`, which `_llama` or `_factory` gives.
4. `_cutting` makes another number of parts, and `_reshard` another number of ranks.
5. `_formats` plans the output, `_output` puts it in place, and `_describe` reports.
"""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from fs_compat._messages import CompatibilityWarning
from fs_compat.convert._checkpoint import ReadOptions
from fs_compat.convert._factory import Factory
from fs_compat.convert._report import ConvertError, Report
from fs_compat.convert._run import run

__all__ = ["ConvertError", "Report", "convert"]

_Path = str | os.PathLike[str]


def convert(
    shards: _Path | Sequence[_Path],
    output: _Path | None = None,
    *,
    format: Literal["pt", "safetensors", "dcp"] | None = None,
    ranks: int | None = None,
    model_parallel: int | None = None,
    model: Factory | None = None,
    model_only: bool = False,
    force: bool = False,
    weights_key: str | None = None,
    metadata_key: str | None = None,
    metadata: _Path | None = None,
    optimizer_files: _Path | Sequence[_Path] | None = None,
    param_order: Sequence[str] | None = None,
    keep_rank: int | None = None,
    trust_pickle: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Merge `shards` (files, a pattern or a folder) into `output`, or with no `output` only describe them.

    The options are those of `fs-migrate convert`, in docs/checkpoints.md. `progress` is called with the bytes
    written so far and in all. Training state that the output lacks is in `Report.problems`, and is warned of.
    `model` is a function that builds the model, or its name as "package.module:factory". That code is run.
    """
    options = ReadOptions(
        weights_key=weights_key,
        metadata_key=metadata_key,
        metadata=metadata,
        optimizer_files=optimizer_files,
        param_order=param_order,
        keep_rank=keep_rank,
        trust_pickle=trust_pickle,
        model=model,
    )
    target = None if output is None else Path(output)
    report = run(
        shards,
        target,
        options,
        format=format,
        ranks=ranks,
        model_parallel=model_parallel,
        model_only=model_only,
        force=force,
        progress=progress,
    )
    if target is not None:
        for problem in report.problems:
            warnings.warn(problem, CompatibilityWarning, stacklevel=2)
    return report
