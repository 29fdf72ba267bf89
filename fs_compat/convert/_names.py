"""What the numbers in files' names say: that they are of different steps, or parts of a model-parallel model."""

import glob
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fs_compat.convert._report import ConvertError

# Each is matched against the words before a number, which `_numbers` joins with spaces.
_STEP = re.compile(r"((step|iter|iteration|epoch|update)s?|\b(ep|it))$")
_MODEL_PART = re.compile(r"\b(mp|tp|pp|model ?part|(model|tensor|pipeline) ?parallel)( ?rank)?$")
_ANY_PART = re.compile(r"\b(part|consolidated)$")
_RANK = re.compile(r"(rank|shard)$")
_OWN_TO_A_RANK = re.compile(r"(rank|shard|node|host|gpu|pid|seed|loss|acc)$")


class _Number(NamedTuple):
    label: str
    place: int  # among the numbers after one label, as in "checkpoint_3_1000"
    found: re.Match[str]


def refuse_mixed(files: Sequence[Path], ranks: int) -> None:
    """Shards of different steps or parts have the same sizes, so their names may be all that tells them apart."""
    columns = _columns(files)
    varying = {key: values for key, values in columns.items() if len(set(values)) > 1}
    names_ranks = any(_RANK.search(label) for label, _, _ in columns)
    for (label, place, _), values in varying.items():
        if place:
            continue
        odd = next(file for file, value in zip(files, values, strict=True) if value != values[0])
        is_the_rank = len(varying) == 1 and set(values) == set(range(ranks))  # as in "last_step_0.pt"
        if _STEP.search(label) and not is_the_rank:
            raise ConvertError(f"{odd} is from another step than {files[0]}, by its name. Name one step's files")
        if _MODEL_PART.search(label) or (names_ranks and _ANY_PART.search(label)):
            raise ConvertError(
                f"{odd} is of another model-parallel part than {files[0]}, by its name, and not another rank of the "
                "same part. Convert each part's files separately"
            )


def unexplained_difference(files: Sequence[Path]) -> Path | None:
    """A file whose name differs from the first's in a number that may be a step, besides its rank."""
    varying = {key: values for key, values in _columns(files).items() if len(set(values)) > 1}
    for (label, _, _), values in varying.items():
        if len(varying) > 1 and not _counts_from_zero(values) and not _OWN_TO_A_RANK.search(label):
            return next(file for file, value in zip(files, values, strict=True) if value != values[0])
    return None


def other_parts(file: Path) -> list[Path]:
    """The files beside it that are named as the other parts of a model-parallel model."""
    return _siblings(file, _MODEL_PART) or _siblings(file, _ANY_PART)


def other_ranks(file: Path) -> list[Path]:
    return _siblings(file, _RANK)


def _siblings(file: Path, kind: re.Pattern[str]) -> list[Path]:
    for label, place, found in _numbers(file):
        if place or not kind.search(label):
            continue
        before, after = found.string[: found.start(2)], found.string[found.end(2) :]
        numbered = {}
        for name in glob.glob(f"{glob.escape(before)}*{glob.escape(after)}"):
            if (number := name.removeprefix(before).removesuffix(after)).isdecimal():
                numbered[int(number)] = Path(name)
        if len(numbered) > 1 and _counts_from_zero(numbered):  # "tp2" beside "tp4" is a size, and not a part.
            return [path for number, path in sorted(numbered.items()) if number != int(found[2])]
    return []


def _numbers(file: Path) -> Iterator[_Number]:
    label, place = "", 0
    for found in re.finditer(r"([^0-9]*)([0-9]+)", str(file.absolute())):
        if words := re.findall("[a-z]+", found[1].lower()):
            label, place = " ".join(words[-3:]), 0
        yield _Number(label, place, found)
        place += 1


def _columns(files: Sequence[Path]) -> dict[tuple[str, int, int], list[int]]:
    """Every file's value of each number that they all have, by its label, place and repetition."""
    columns: dict[tuple[str, int, int], list[int]] = defaultdict(list)
    for file in files:
        earlier: list[tuple[str, int]] = []
        for label, place, found in _numbers(file):
            if step := _STEP.search(label):
                label = step[0]  # "model_step2" is compared with "optimizer_step3".
            columns[label, place, earlier.count((label, place))].append(int(found[2]))
            earlier.append((label, place))
    return {key: values for key, values in columns.items() if len(values) == len(files)}


def _counts_from_zero(values: Collection[int]) -> bool:
    return set(values) == set(range(len(set(values))))
