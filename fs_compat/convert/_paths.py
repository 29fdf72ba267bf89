"""Find one checkpoint's files, and put them in the order of their ranks."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fs_compat.convert._report import ConvertError, some

Source = str | os.PathLike[str]
_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".torch", ".th", ".tar"}
_NUMBER = re.compile(r"([0-9]+)")


def find_files(sources: Source | Sequence[Source], notes: list[str]) -> list[Path]:
    """Names that differ only in their numbers are sorted, since a shell puts rank10 before rank2."""
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    files = [file for source in listed for file in _expand(Path(source), notes)]
    if not files:
        raise ConvertError("no checkpoint was named")
    seen: dict[Path, Path] = {}
    for file in files:
        if (first := seen.setdefault(file.resolve(), file)) is not file:
            raise ConvertError(f"{file} is given twice" if first == file else f"{file} is the same file as {first}")
    return sorted(files, key=_natural) if len({_family(file) for file in files}) == 1 else files


def name_of_rank(files: Sequence[Path], rank: int) -> Path | None:
    """What a rank's file is called, if the names differ in one number."""
    if (numbered := _numbering(files)) is None:
        return None
    before, numbers, after = numbered
    width = min(len(number) for number in numbers) if numbers[0].startswith("0") else 1
    return Path(f"{before}{rank:0{width}}{after}")


def gaps(files: Sequence[Path]) -> list[Path]:
    """Files that the numbering skips."""
    if (numbered := _numbering(files)) is None:
        return []
    present = {int(number) for number in numbered[1]}
    skipped = [rank for rank in range(min(max(present), 2 * len(files))) if rank not in present]
    return [name for rank in skipped if (name := name_of_rank(files, rank))]


def _numbering(files: Sequence[Path]) -> tuple[str, Sequence[str], str] | None:
    if len({_family(file) for file in files}) != 1:
        return None
    columns = list(zip(*(_NUMBER.split(str(file)) for file in files), strict=True))
    varying = [index for index, column in enumerate(columns) if len(set(column)) > 1]
    if len(varying) != 1:
        return None
    parts, at = [column[0] for column in columns], varying[0]
    return "".join(parts[:at]), columns[at], "".join(parts[at + 1 :])


def _family(file: Path) -> tuple[str, ...]:
    return tuple(_NUMBER.split(str(file))[::2])


def _natural(file: Path) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(_NUMBER.split(str(file)))]


def _expand(path: Path, notes: list[str]) -> list[Path]:
    if path.is_dir():
        return _files_in(path, notes)
    if path.exists():
        return [path]
    if matches := sorted((Path(name) for name in glob.glob(str(path))), key=_natural):
        return [file for match in matches for file in _expand(match, notes)]
    raise ConvertError(f"{path}: no such file, and no file matches it as a pattern")


def _files_in(folder: Path, notes: list[str]) -> list[Path]:
    if any(folder.glob("*.distcp")):
        raise ConvertError(
            f"{folder} was written by torch.distributed.checkpoint, not by fairscale. Load it with "
            "torch.distributed.checkpoint.load at any number of ranks, or make one file of it with "
            "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER OUT.pt`"
        )
    families = defaultdict(list)
    for pattern in ("*", "*/*"):
        for file in sorted(folder.glob(pattern), key=_natural):
            hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
            if file.suffix.lower() in _SUFFIXES and not hidden and not file.is_dir():
                families[_family(file)].append(file)
        if families:
            break
    if not families:
        raise ConvertError(f"{folder} holds no file ending in {' '.join(sorted(_SUFFIXES))}. Name the files themselves")
    choices = [files for files in families.values() if len(files) > 1] or list(families.values())
    if len(choices) > 1:
        patterns = (folder / _NUMBER.sub("*", str(files[0].relative_to(folder))) for files in choices)
        raise ConvertError(f"{folder} holds several sets of files. Name one of: {some(patterns)}")
    if others := [file.name for files in families.values() if files is not choices[0] for file in files]:
        notes.append(f"not read, since they are named unlike the shards: {some(others)}")
    return choices[0]
