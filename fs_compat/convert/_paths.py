"""Find one checkpoint's files, and put them in the order of their ranks."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fs_compat.convert._report import ConvertError, some

Source = str | os.PathLike[str]
_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".torch", ".th", ".tar"}
_NUMBER = re.compile(r"([0-9]+)")


def find_files(sources: Source | Sequence[Source], notes: list[str]) -> list[Path]:
    """Names that differ only in their numbers are sorted, since a shell puts rank10 before rank2."""
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    files = []
    for source in sources:
        files += _expand(Path(source), notes)
    if not files:
        raise ConvertError("no checkpoint was named")
    _refuse_repeats(files)
    if _are_one_family(files):
        files.sort(key=_natural_order)
    return files


def _refuse_repeats(files: Sequence[Path]) -> None:
    seen: dict[Path, Path] = {}
    for file in files:
        earlier = seen.get(file.resolve())
        if earlier == file:
            raise ConvertError(f"{file} is given twice")
        if earlier is not None:
            raise ConvertError(f"{file} is the same file as {earlier}")
        seen[file.resolve()] = file


def name_of_rank(files: Sequence[Path], rank: int) -> Path | None:
    """What a rank's file is called, if the names differ in one number."""
    numbering = _numbering(files)
    if numbering is None:
        return None
    return numbering.path_of(rank)


def gaps(files: Sequence[Path]) -> list[Path]:
    """Files that the numbering skips."""
    numbering = _numbering(files)
    if numbering is None:
        return []
    present = set(map(int, numbering.numbers))
    limit = min(max(present), 2 * len(files))  # The number may be no rank at all, but a step or a date.
    return [numbering.path_of(rank) for rank in range(limit) if rank not in present]


class _Numbering(NamedTuple):
    """Paths that differ in one number."""

    before: str
    numbers: Sequence[str]
    after: str

    def path_of(self, rank: int) -> Path:
        width = min(map(len, self.numbers)) if self.numbers[0].startswith("0") else 1
        return Path(f"{self.before}{rank:0{width}}{self.after}")


def _numbering(files: Sequence[Path]) -> _Numbering | None:
    if not _are_one_family(files):
        return None
    rows = [_NUMBER.split(str(file)) for file in files]
    found = None
    for index, column in enumerate(zip(*rows, strict=True)):
        if len(set(column)) == 1:
            continue
        if found:  # A second number varies.
            return None
        found = _Numbering("".join(rows[0][:index]), column, "".join(rows[0][index + 1 :]))
    return found


def _are_one_family(files: Sequence[Path]) -> bool:
    return len(set(map(_family, files))) == 1


def _family(file: Path) -> tuple[str, ...]:
    """The path without its numbers."""
    return tuple(_NUMBER.split(str(file))[::2])


def _natural_order(file: Path) -> list[int | str]:
    pieces: list[int | str] = list(_NUMBER.split(str(file)))
    pieces[1::2] = map(int, pieces[1::2])
    return pieces


def _expand(path: Path, notes: list[str]) -> list[Path]:
    if path.is_dir():
        return _files_in(path, notes)
    if path.exists():
        return [path]
    matches = sorted(map(Path, glob.glob(str(path))), key=_natural_order)
    if not matches:
        raise ConvertError(f"{path}: no such file, and no file matches it as a pattern")
    files = []
    for match in matches:
        files += _expand(match, notes)
    return files


def _files_in(folder: Path, notes: list[str]) -> list[Path]:
    if any(folder.glob("*.distcp")):
        raise ConvertError(
            f"{folder} was written by torch.distributed.checkpoint, not by fairscale. Load it with "
            "torch.distributed.checkpoint.load at any number of ranks, or make one file of it with "
            "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER OUT.pt`"
        )
    families = _families_in(folder, "*") or _families_in(folder, "*/*")  # Each rank may have a folder of its own.
    if not families:
        raise ConvertError(f"{folder} holds no file ending in {' '.join(sorted(_SUFFIXES))}. Name the files themselves")
    choices = [files for files in families if len(files) > 1] or families
    if len(choices) > 1:
        patterns = [folder / _NUMBER.sub("*", str(files[0].relative_to(folder))) for files in choices]
        raise ConvertError(f"{folder} holds several sets of files. Name one of: {some(patterns)}")
    unread = []
    for files in families:
        if files is not choices[0]:
            unread += [file.name for file in files]
    if unread:
        notes.append(f"not read, since they are named unlike the shards: {some(unread)}")
    return choices[0]


def _families_in(folder: Path, pattern: str) -> list[list[Path]]:
    families = defaultdict(list)
    for file in sorted(folder.glob(pattern), key=_natural_order):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if file.suffix.lower() in _SUFFIXES and not is_hidden and not file.is_dir():
            families[_family(file)].append(file)
    return list(families.values())
