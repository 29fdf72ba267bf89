"""Put the output in place whole, or not at all."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from fs_compat.convert._formats import Output
from fs_compat.convert._report import ConvertError, some

_FORMATS = {
    ".pt": "pt",
    ".pth": "pt",
    ".bin": "pt",
    ".ckpt": "pt",
    ".safetensors": "safetensors",
    ".dcp": "dcp",
    "": "dcp",
}
_SCRATCH = ".fs-migrate-"


def choose_format(target: Path, asked: str | None, ranks: int | None, parts: int | None) -> str:
    for option, count in (("--ranks", ranks), ("--model-parallel", parts)):
        if count is None:
            continue
        if count < 1:
            raise ConvertError(f"{option} must be at least 1, not {count}")
        if asked or _FORMATS.get(target.suffix.lower()) in ("pt", "safetensors"):
            raise ConvertError(f"{option} writes a folder of fairscale's files: name a folder, and give no --format")
    if ranks or parts:
        return "folder"
    if (chosen := asked or _FORMATS.get(target.suffix.lower())) not in _FORMATS.values():
        raise ConvertError(
            f"cannot write {asked or target.suffix!r}. End the name in .pt or .safetensors, give no ending for a "
            "torch.distributed.checkpoint folder, or pass --format pt, safetensors or dcp"
        )
    return str(chosen)


def check_target(output: Output, target: Path, inputs: Iterable[Path], force: bool) -> None:
    if not os.path.lexists(target):
        return
    for file in inputs:
        if any(target.resolve() in (path, *path.parents) for path in (file.resolve(), file.parent.resolve())):
            raise ConvertError(f"writing {target} would replace the input {file}. Choose another name")
    _refuse_other_files(output, target)
    if not force and not (target.is_dir() and not os.listdir(target)):
        raise ConvertError(f"{target} exists. Pass --force to replace it")


def _refuse_other_files(output: Output, target: Path) -> None:
    """Not even --force removes a file, unless the output has one of the same name."""
    if target.is_dir():
        others = sorted(path.name for path in target.iterdir() if path.is_dir() or path.name not in output.names)
        if others:
            raise ConvertError(
                f"{target} holds files that this conversion would not write ({some(others)}). "
                "Choose another name, or remove them yourself"
            )
    elif target.exists() and not target.is_file():
        raise ConvertError(f"{target} is not a regular file or a folder")
    elif target.exists() and output.names:
        raise ConvertError(f"{target} is a file, and this conversion writes a folder. Choose another name")


def write_output(output: Output, target: Path, progress: Callable[[int, int], None] | None) -> int:
    """Return the number of bytes written."""
    done, total = 0, output.tensor_bytes

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(min(done, total), total)

    try:
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=target.parent) as scratch,
            open(Path(scratch, "lock"), "w") as lock,
        ):
            _try_to_lock(lock)
            new, old = Path(scratch, "new"), Path(scratch, "old")
            output.write(new, advance)
            size = _sync(new)
            _refuse_other_files(output, target)  # Some may have come since the first look.
            if target.exists() and (target.is_dir() or new.is_dir()):  # Only a file can be renamed over a file.
                target.rename(old)
            try:
                new.replace(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except OSError as error:
        raise ConvertError(f"{target} cannot be written: {error.strerror or error}") from error
    return size


def clear_leftovers(target: Path) -> list[str]:
    """Remove what killed runs have left beside `target`, and return notes on what must stay."""
    notes = []
    for scratch in target.resolve().parent.glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError):  # It may be another user's, or be finished this moment.
            names = set(os.listdir(scratch)) - {"lock"}
            if scratch.is_symlink() or not names or not names <= {"new", "old"}:
                continue
            with open(scratch / "lock", "a") as lock:
                is_abandoned = _try_to_lock(lock)
            if is_abandoned and names == {"new", "old"}:
                notes.append(f"a run was killed as it replaced a folder, which is now {scratch / 'old'}")
            elif is_abandoned:
                shutil.rmtree(scratch)
    return notes


def _try_to_lock(file: IO[str]) -> bool:
    """The lock ends with its process. Where there are no locks, no run counts as dead."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _sync(path: Path) -> int:
    """People delete the shards once a conversion has succeeded. Return the size of the file or folder."""
    if path.is_dir():
        return sum(map(_sync, path.iterdir()))
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    return path.stat().st_size
