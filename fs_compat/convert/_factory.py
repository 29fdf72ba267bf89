"""`--model`: build the user's model at one rank, and read its layers and its wrapping.

This happens in a child process. The model's code starts process groups and caches them in globals, and none of that
may reach a caller that goes on to train.
"""

import importlib.util
import inspect
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fs_compat._install import install
from fs_compat._shards.metadata import join_key, parse_metadata
from fs_compat._tables.wrappers import without_wrappers
from fs_compat._torch.weightless import start_lone_process_group
from fs_compat.convert._blueprint import Blueprint, Cut
from fs_compat.convert._report import ConvertError
from fs_compat.plan.building import BuildError, build_on_meta, name_of

Factory = str | Callable[[], nn.Module]

# fairscale's layers, fs_compat's and copies of them are each known by one attribute: the length that is cut.
_COLUMN, _ROW = "output_size_per_partition", "input_size_per_partition"
_CUT_DIMS = {_COLUMN: 0, _ROW: 1, "num_embeddings_per_partition": 0, "embedding_dim_per_partition": 1}
_GROUPS = ("_MODEL_PARALLEL_GROUP", "_DATA_PARALLEL_GROUP", "_PIPELINE_PARALLEL_GROUP")
_FUSED_NAME = re.compile(r"qkv|kvq|(^|_|^w)kv($|_)|query_key|key_value|gate_up|^w1[23]$|c_attn")
_FUSED = (
    "it may be several weights fused, and its layer has no stride. In the factory, set that layer's attribute "
    "`stride`: to 3 if each rank chunks its output in 3, to the whole blocks' sizes if they are unequal, or to 1 if it "
    "is laid out head by head or is not fused"
)


def blueprint_of(factory: Factory) -> Blueprint:
    if dist.is_available() and dist.is_initialized():  # A child would inherit the group, but not its threads.
        raise ConvertError(
            "--model builds the model in a world of its own. Convert before init_process_group, or in a new process"
        )
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(factory, sender))
    child.start()
    sender.close()
    try:
        answer = receiver.recv()
    except EOFError:
        answer = f"{name_of(factory)} ended its process before the model was built"
    finally:
        receiver.close()
        child.kill()  # Threads that the model's code started could keep it alive.
        child.join()
    if isinstance(answer, Blueprint):
        return answer
    raise ConvertError(answer)


def _answer(factory: Factory, sender: Connection) -> None:
    """In the child: send the blueprint, or the text of an error."""
    answer: Blueprint | str
    try:
        answer = _read(_build(factory), name_of(factory))
    except (BuildError, ConvertError) as error:
        answer = str(error)
    except Exception as error:
        answer = f"the model of {name_of(factory)} cannot be read: {type(error).__name__}: {error}"
    sys.stdout.flush()
    sender.send(answer)


def _build(factory: Factory) -> nn.Module:
    torch.set_num_threads(1)  # The parent's pool of threads does not survive a fork.
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    if dist.is_available():
        start_lone_process_group()
    vars(dist)["init_process_group"] = lambda *_, **__: None
    vars(torch.cuda).update(set_device=lambda device: None, current_device=lambda: 0)
    if not sys.modules.get("fairscale") and importlib.util.find_spec("fairscale") is None:
        install()
    nn.modules.module.register_module_parameter_registration_hook(_keep_stride)
    try:
        return build_on_meta(factory)
    except BuildError as error:
        # Code that calls initialize_model_parallel fails if the groups exist, and code that does not if they do not.
        if not isinstance(error.__cause__, AssertionError):
            raise
    for module in list(sys.modules.values()):
        for name in getattr(module, "__dict__", {}).keys() & _GROUPS:
            setattr(module, name, dist.group.WORLD)
    return build_on_meta(factory)


def _keep_stride(module: nn.Module, _name: str, _parameter: nn.Parameter) -> None:
    """fairscale's layers forget their `stride`, so take it from the constructor that is making their weight."""
    frame = inspect.currentframe()
    while frame is not None and _CUT_DIMS.keys() & vars(module).keys():
        if frame.f_locals.get("self") is module and "stride" in frame.f_locals:
            if frame.f_locals["stride"] != 1:
                vars(module).setdefault("stride", frame.f_locals["stride"])
            return
        frame = frame.f_back


def _read(model: nn.Module, source: str) -> Blueprint:
    blueprint = Blueprint(source, f"{source} has no such tensor, or makes it outside fairscale's parallel layers")
    for name, parameter in model.named_parameters(remove_duplicate=False):
        blueprint.uncut[without_wrappers(name)] = tuple(parameter.shape)
        if parameter.requires_grad:
            blueprint.parameters.append(without_wrappers(name))
    for name, buffer in model.named_buffers(remove_duplicate=False):
        blueprint.uncut[without_wrappers(name)] = tuple(buffer.shape)
    if callable(describe := getattr(model, "local_metadata_dict", None)):
        blueprint.layout = parse_metadata(describe())
        for backing in blueprint.layout.backings:
            blueprint.uncut.update(zip(backing.names, backing.shapes, strict=True))
            blueprint.parameters += backing.names
        for unit in blueprint.layout.units:
            blueprint.uncut.update({alias: blueprint.uncut[owner] for owner, alias in unit.ties})
    modules: dict[str, nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        modules[without_wrappers(path)] = module  # A wrapper comes first, and gives way to what it wraps.
    for path in modules:
        _read_layer(path, modules, blueprint)
    return blueprint


def _read_layer(path: str, modules: dict[str, nn.Module], blueprint: Blueprint) -> None:
    layer = vars(modules[path])
    kind = next((name for name in _CUT_DIMS if name in layer), None)
    if kind is None:
        return
    cut = Cut(_CUT_DIMS[kind], _blocks(path, layer[kind], layer.get("stride", 1)))
    if kind == _COLUMN and not layer.get("gather_output"):
        cut = replace(cut, heads=_head_counts(path, modules, min(cut.blocks)))
        if "stride" not in layer and _looks_fused(path, modules):
            cut = replace(cut, doubt=_FUSED)
    blueprint.cuts[join_key(path, "weight")] = cut
    if kind == _COLUMN:
        blueprint.cuts[join_key(path, "bias")] = cut
    if len(cut.blocks) > 1 and (layer.get("gather_output") or layer.get("input_is_parallel") is False):
        blueprint.notes.append(
            f"{path!r} has a stride, which fairscale ignores when it gathers or scatters features. Their order then "
            "depends on the number of parts, so compare the model's outputs"
        )


def _blocks(path: str, length: int, stride: object) -> tuple[int, ...]:
    if isinstance(stride, int) and stride > 0 and length % stride == 0:
        return (length // stride,) * stride
    if isinstance(stride, tuple | list) and sum(stride) == length and min(stride) > 0:
        return tuple(stride)
    raise ConvertError(f"the stride of {path!r} is {stride!r}, which does not make blocks of its {length} features")


def _head_counts(path: str, modules: dict[str, nn.Module], features: int) -> tuple[int, ...]:
    """A layer does not know of heads, but the attention module around it nearly always keeps their count or size."""
    parent = modules[path.rpartition(".")[0]]
    for sibling in parent.children():
        if sibling is modules[path]:
            break
        if hasattr(sibling, _ROW):  # That ends the attention, and a feed-forward layer follows.
            return ()
    counts = []
    for name, value in vars(parent).items():
        if type(value) is not int or value < 1 or features % value:
            continue
        if name.endswith(("heads", "n_head", "nhead", "heads_per_partition")) and value > 1:
            counts.append(value)
        elif name in ("head_dim", "head_size", "d_head", "dim_head"):
            counts.append(features // value)
    return tuple(counts)


def _looks_fused(path: str, modules: dict[str, nn.Module]) -> bool:
    """By its name, or because it makes more features than the row layer that goes with it reads."""
    parent, _, name = path.rpartition(".")
    if _FUSED_NAME.search(name):
        return True
    layer, siblings = modules[path], list(modules[parent].children())
    place = 0
    for index, sibling in enumerate(siblings):
        if layer in sibling.modules():  # It may be inside a wrapper.
            place = index
    made: int = getattr(layer, _COLUMN)
    for sibling in [*siblings[place:], *reversed(siblings[:place])]:  # the next, or else the one before
        if hasattr(sibling, _ROW):
            return made > int(getattr(sibling, _ROW))
    return made == 3 * getattr(layer, "in_features", 0)
