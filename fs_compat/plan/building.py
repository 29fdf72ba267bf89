"""Build a model on the meta device, where its weights take no memory."""

import functools
import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from fs_compat._torch.weightless import weightless


class BuildError(ValueError):
    """The model cannot be found or built."""


def name_of(source: str | Callable[[], object]) -> str:
    return source if isinstance(source, str) else getattr(source, "__name__", "the factory")


def build_on_meta(source: str | Callable[[], object]) -> nn.Module:
    """`source` is a function, `package.module:factory`, `file.py:factory`, or a Hugging Face model's name or folder."""
    if isinstance(source, nn.Module):
        raise BuildError("give the function that builds the model, not the model itself")
    if callable(source):
        factory = source
    elif ":" in source and not Path(source).exists():
        factory = _find_factory(source)
    else:
        factory = _hugging_face_factory(source)
    source = name_of(source)
    try:
        with weightless():
            model = factory()
    except (Exception, SystemExit) as error:
        raise BuildError(
            f"{source} failed: {_describe(error)}. It is called with no arguments, and its parameters and large "
            "tensors are on the meta device, so it must not read their values"
        ) from error
    if not isinstance(model, nn.Module):
        raise BuildError(f"{source} returned a {type(model).__name__}, not an nn.Module")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise BuildError(f"{source} has lazy modules, whose sizes are unknown. Run one batch through it in the factory")
    if not any(parameter.numel() for parameter in model.parameters()):
        raise BuildError(f"{source} has no parameters")
    return model


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"


def _find_factory(source: str) -> Callable[[], object]:
    where, _, name = source.rpartition(":")
    is_file = where.endswith(".py")
    sys.path.insert(0, str(Path(where).resolve().parent if is_file else Path.cwd()))  # as `python` would
    try:
        names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    except (Exception, SystemExit) as error:
        raise BuildError(f"{where} cannot be imported: {_describe(error)}") from error
    first, *rest = name.split(".")
    factory: Any = functools.reduce(lambda owner, part: getattr(owner, part, None), rest, names.get(first))
    if not callable(factory) or isinstance(factory, nn.Module):
        raise BuildError(f"{where} has no function or class {name!r}")
    return functools.partial(factory)


def _hugging_face_factory(source: str) -> Callable[[], object]:
    if source.endswith(".py"):
        raise BuildError(f"name the function that builds the model too: {source}:FUNCTION")
    if not Path(source).exists() and (source.startswith((".", "/", "~")) or source.count("/") > 1):
        raise BuildError(f"{source}: no such folder")
    try:
        import transformers
    except ImportError as error:
        raise BuildError(
            f"{source} is taken for a Hugging Face model, which needs: pip install transformers. "
            "For a model of your own, write package.module:factory"
        ) from error
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        raise BuildError(f"the config of {source} cannot be read: {_describe(error)}") from error
    for name in getattr(config, "architectures", None) or ():
        if isinstance(cls := getattr(transformers, name, None), type) and issubclass(cls, transformers.PreTrainedModel):
            return functools.partial(cls, config)
    # A config records the dtype of its weights' file, while training starts from float32.
    return lambda: transformers.AutoModel.from_config(config, trust_remote_code=False).float()
