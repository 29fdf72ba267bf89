"""Put the output in place whole, or not at all."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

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
_CHECKPOINT_SUFFIXES = {*_FORMATS, ".distcp", ".torch", ".th"} - {""}


def choose_format(target: Path, asked: str | None, ranks: int | None) -> str:
    if ranks is not None:
        if ranks < 1:
            raise ConvertError(f"--ranks must be at least 1, not {ranks}")
        if asked or _FORMATS.get(target.suffix.lower()) in ("pt", "safetensors"):
            raise ConvertError("--ranks writes a folder of fairscale's files: name a folder, and give no --format")
        return "shards"
    if (chosen := asked or _FORMATS.get(target.suffix.lower())) not in _FORMATS.values():
        raise ConvertError(
            f"cannot write {asked or target.suffix!r}. End the name in .pt or .safetensors, give no ending for a "
            "torch.distributed.checkpoint folder, or pass --format pt, safetensors or dcp"
        )
    return str(chosen)


def check_target(target: Path, inputs: Sequence[Path], force: bool) -> None:
    if not os.path.lexists(target):
        return
    for file in inputs:
        if any(target.resolve() in (path, *path.parents) for path in (file.resolve(), file.parent.resolve())):
            raise ConvertError(f"writing {target} would replace the input {file}. Choose another name")
    if target.is_dir():
        inside = list(target.iterdir())
        if not inside:
            return
        foreign = [
            p.name for p in inside if p.is_dir() or not (p.suffix in _CHECKPOINT_SUFFIXES or p.name == ".metadata")
        ]
        if foreign:
            raise ConvertError(f"{target} holds more than a checkpoint ({some(sorted(foreign))}). Choose another name")
    elif target.exists() and not target.is_file():
        raise ConvertError(f"{target} is not a regular file or a folder")
    if not force:
        raise ConvertError(f"{target} exists. Pass --force to replace it")


def write_output(output: Output, target: Path, progress: Callable[[int, int], None] | None) -> int:
    """Return the number of bytes written."""
    done, total = 0, sum(tensor.nbytes for tensor in output.tensors)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(min(done, total), total)

    try:
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fs-migrate-", dir=target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            output.write(new, advance)
            size = sum(_sync(file) for file in (new.iterdir() if new.is_dir() else [new]))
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


def _sync(path: Path) -> int:
    """People delete the shards once a conversion has succeeded."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    return path.stat().st_size
