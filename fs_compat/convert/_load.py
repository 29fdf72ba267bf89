"""Open one file with its tensors mapped, not read, or say what is wrong with it."""

import pickle
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from fs_compat._torch.checkpoint_files import map_legacy_file
from fs_compat.convert._report import ConvertError
from fs_compat.convert._unpickle import DataUnpickler, MadePlain, make_plain

_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
TORCH_SHARDS = (
    "{} holds shards of torch's own FSDP (ShardedTensor, DTensor or _flat_param), not fairscale's. Load them with the "
    "code and the number of ranks that saved them, then save torch.distributed.checkpoint.state_dict."
    "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))"
)


def load_file(path: Path, trust_pickle: bool, made_plain: MadePlain, check_sums: bool = True) -> Any:
    """Unless the pickle is trusted, objects of other classes come as plain data, and `made_plain` lists them."""
    unpickler = pickle.Unpickler if trust_pickle else DataUnpickler
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*TypedStorage is deprecated")
            if _is_archive(path):
                if check_sums:
                    _check_sums(path)
                module = SimpleNamespace(__name__="pickle", Unpickler=unpickler)
                loaded = torch.load(str(path), "cpu", module, weights_only=False, mmap=True)
            else:
                loaded = map_legacy_file(path, unpickler)
        if not trust_pickle:
            loaded = make_plain(loaded, made_plain)
    except ConvertError:
        raise
    except OSError as error:
        raise ConvertError(f"{path} cannot be read: {error.strerror or error}") from error
    except (ImportError, AttributeError) as error:
        advice = "Install what it needs, or do without --trust-pickle" if trust_pickle else "The file is damaged"
        raise ConvertError(f"{path} cannot be loaded: {error}. {advice}") from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise ConvertError(f"{path} is truncated or damaged: {str(error) or type(error).__name__}") from error
    if any(origin.endswith((".ShardedTensor", "._rebuild_wrapper_subclass")) for origin in made_plain.origins):
        raise ConvertError(TORCH_SHARDS.format(path))
    return loaded


def _is_archive(path: Path) -> bool:
    """True for today's format, False for the one before torch 1.6. Anything else is refused."""
    if not path.is_file():
        raise ConvertError(f"{path} is not a regular file")
    with path.open("rb") as file:
        start = file.read(64)
    if _LEGACY_MAGIC in start[:32]:
        return False
    if not start.startswith(b"PK\x03\x04"):
        raise ConvertError(f"{path} {_what_it_is(path, start)}")
    if not zipfile.is_zipfile(path):
        raise ConvertError(f"{path} is truncated: it stops after {path.stat().st_size:,} bytes. Copy it again")
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
    names = {record.filename.partition("/")[2] for record in records}
    if "constants.pkl" in names:
        raise ConvertError(f"{path} is a TorchScript program, not a checkpoint. Open it with torch.jit.load")
    if "data.pkl" not in names:
        raise ConvertError(f"{path} is a zip archive that torch.save did not write. Unpack it first")
    # Mapping would take compressed bytes for weights.
    if any(record.compress_type != zipfile.ZIP_STORED and "/data/" in record.filename for record in records):
        raise ConvertError(f"{path} was compressed after it was saved. Load it and save it again with torch")
    return True


def _check_sums(path: Path) -> None:
    """torch never looks at them, so a flipped bit would become a weight."""
    with zipfile.ZipFile(path) as archive:
        for record in archive.infolist():
            if not record.CRC:  # torch.serialization.set_crc32_options(False)
                continue
            try:
                with archive.open(record) as data:
                    while data.read(1 << 20):
                        pass
            except zipfile.BadZipFile as error:
                raise ConvertError(f"{path} is damaged: it fails its own checksum ({error}). Copy it again") from error


def _what_it_is(path: Path, start: bytes) -> str:
    if not start:
        return "is empty. The rank that wrote it may have been stopped"
    if b"version https://git-lfs" in start:
        return "is a Git LFS pointer, not the checkpoint itself. Fetch that with `git lfs pull`"
    if path.suffix == ".distcp" or path.name == ".metadata":
        return "belongs to a torch.distributed.checkpoint folder. Load that with torch.distributed.checkpoint.load"
    if start[8:9] == b"{":
        return "is a safetensors file, which needs no converting. Load it with safetensors.torch.load_file"
    if start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        return "is compressed. Unpack it first"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is a web page, probably from a failed download"
    return "was not written by torch.save"
