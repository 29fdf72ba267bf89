"""What the numbers in files' names say: that they are of different steps, or parts of a model-parallel model."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fs_compat.convert._report import ConvertError, some

# Each is matched against the words before a number, which `_numbers` joins with spaces.
_STEP = re.compile(r"((step|iter|iteration|epoch|update)s?|\b(ep|it))$")
_MODEL_PART = re.compile(r"\b(mp|tp|pp|model ?part|(model|tensor|pipeline) ?parallel)( ?rank)?$")
_TENSOR_PART = re.compile(r"\b(mp|tp|model ?part|(model|tensor) ?parallel)( ?rank)?$")
_ANY_PART = re.compile(r"\b(part|consolidated)$")
_RANK = re.compile(r"(rank|shard)$")
_SHARD_IN_NAME = re.compile(r"[-_.]?(dp[-_]?)?(rank|shard)[-_]?[0-9]+([-_]of[-_][0-9]+)?")
_OWN_TO_A_RANK = re.compile(r"(rank|shard|node|host|gpu|pid|seed|loss|acc)$")


class _Number(NamedTuple):
    """One number in a file's absolute path."""

    label: str  # the last words before it
    place: int  # among the numbers after one label, as in "checkpoint_3_1000"
    before: str  # all of the path up to it
    digits: str
    after: str


class _Column(NamedTuple):
    """A number that every file's path has."""

    label: str
    place: int
    values: list[int]


def refuse_mixed(files: Sequence[Path], ranks: int) -> None:
    """Shards of different steps or parts have the same sizes, so their names may be all that tells them apart."""
    refuse_other_steps(files, ranks)
    if numbers := _part_numbers(files, _MODEL_PART):
        raise ConvertError(
            f"{_odd_one(files, numbers)} is of another model-parallel part than {files[0]}, by its name, and not "
            "another rank of the same part. Convert each part's files separately"
        )


def refuse_other_steps(files: Sequence[Path], ranks: int) -> None:
    varying = _varying(files)
    for label, place, values in varying:
        is_the_rank = len(varying) == 1 and set(values) == set(range(ranks))  # as in "last_step_0.pt"
        if _STEP.search(label) and not place and not is_the_rank:
            odd = _odd_one(files, values)
            raise ConvertError(f"{odd} is from another step than {files[0]}, by its name. Name one step's files")


def by_part(files: Sequence[Path]) -> list[list[Path]]:
    """Each model-parallel part's files, or nothing unless the names leave no doubt that there are several parts."""
    numbers = _part_numbers(files, _TENSOR_PART)
    if not numbers:
        return []
    refuse_other_steps(files, len(files))
    groups: dict[int, list[Path]] = defaultdict(list)
    for number, file in zip(numbers, files, strict=True):
        groups[number].append(file)
    fullest = max(groups.values(), key=len)
    for number in range(len(groups)):
        if number not in groups:
            raise ConvertError(f"model-parallel part {number} is missing: there is no {part_name(files, number)}")
        if len(groups[number]) < len(fullest):
            raise ConvertError(
                f"a shard is missing or foreign: model-parallel part {number} has only {some(groups[number], 8)}, "
                f"but that of {fullest[0]} has {len(fullest)} files"
            )
    return [groups[number] for number in range(len(groups))]


def names_a_part(file: Path) -> bool:
    return _part_in_name(file) is not None


def part_name(files: Sequence[Path], index: int, shard: int | None = None) -> str:
    """What a part's file is called, in the style of `files`."""
    ending = "" if shard is None else f"-shard{shard}"
    number = _part_in_name(files[0])
    if number is None:
        return f"model_part-{index}{ending}{files[0].suffix}"
    start_of_name = Path(f"{number.before}0").name[:-1]  # Without the 0, a name that starts with the number has none.
    before = _SHARD_IN_NAME.sub("", start_of_name).lstrip("-_")
    after = _SHARD_IN_NAME.sub("", number.after)
    width = len(number.digits) if number.digits.startswith("0") else 1
    name = Path(f"{before}{index:0{width}}{after}")
    return f"{name.stem}{ending}{name.suffix}"


def _part_in_name(file: Path) -> _Number | None:
    for number in _numbers(file):
        is_in_name = len(number.digits + number.after) <= len(file.name)  # and not in a folder's
        is_of_a_part = _TENSOR_PART.search(number.label) or _ANY_PART.search(number.label)
        if is_in_name and is_of_a_part and not number.place:
            return number
    return None


def _part_numbers(files: Sequence[Path], kind: re.Pattern[str]) -> list[int]:
    names_ranks = any(_RANK.search(column.label) for column in _columns(files))
    for label, place, values in _varying(files):
        if not place and (kind.search(label) or (names_ranks and _ANY_PART.search(label))):
            return values
    return []


def _varying(files: Sequence[Path]) -> list[_Column]:
    return [column for column in _columns(files) if len(set(column.values)) > 1]


def _odd_one(files: Sequence[Path], values: Sequence[int]) -> Path:
    return next(file for file, value in zip(files, values, strict=True) if value != values[0])


def unexplained_difference(files: Sequence[Path]) -> Path | None:
    """A file whose name differs from the first's in a number that may be a step, besides its rank."""
    varying = _varying(files)
    for label, _, values in varying:
        if len(varying) > 1 and not _counts_from_zero(values) and not _OWN_TO_A_RANK.search(label):
            return _odd_one(files, values)
    return None


def other_parts(file: Path) -> list[Path]:
    """The files beside it that are named as the other parts of a model-parallel model."""
    return _siblings(file, _MODEL_PART) or _siblings(file, _ANY_PART)


def other_ranks(file: Path) -> list[Path]:
    return _siblings(file, _RANK)


def _siblings(file: Path, kind: re.Pattern[str]) -> list[Path]:
    """The files on disk whose paths differ from this one's only in a number of that kind."""
    for label, place, before, digits, after in _numbers(file):
        if place or not kind.search(label):
            continue
        numbered = {}
        for name in glob.glob(f"{glob.escape(before)}*{glob.escape(after)}"):
            if (number := name.removeprefix(before).removesuffix(after)).isdecimal():
                numbered[int(number)] = Path(name)
        if len(numbered) > 1 and _counts_from_zero(numbered):  # "tp2" beside "tp4" is a size, and not a part.
            return [path for number, path in sorted(numbered.items()) if number != int(digits)]
    return []


def _numbers(file: Path) -> Iterator[_Number]:
    path = str(file.absolute())
    label, place = "", 0
    for found in re.finditer(r"([^0-9]*)([0-9]+)", path):
        text, digits = found.groups()
        if words := re.findall("[a-z]+", text.lower()):
            label, place = " ".join(words[-3:]), 0
        yield _Number(label, place, path[: found.start(2)], digits, path[found.end() :])
        place += 1


def _columns(files: Sequence[Path]) -> list[_Column]:
    values_of: dict[tuple[str, int, int], list[int]] = defaultdict(list)
    for file in files:
        repeats: Counter[tuple[str, int]] = Counter()  # as in "step_5/step_5.pt"
        for label, place, _, digits, _ in _numbers(file):
            if step := _STEP.search(label):
                label = step[0]  # "model_step2" is compared with "optimizer_step3".
            values_of[label, place, repeats[label, place]].append(int(digits))
            repeats[label, place] += 1
    columns = []
    for (label, place, _), values in values_of.items():
        if len(values) == len(files):
            columns.append(_Column(label, place, values))
    return columns


def _counts_from_zero(values: Collection[int]) -> bool:
    return set(values) == set(range(len(set(values))))
