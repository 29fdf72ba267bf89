"""Make one model of the state dicts that the ranks saved, whether they hold shards or whole copies."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from fs_compat._shards.merge import Shards
from fs_compat._shards.metadata import Layout, ShardError, is_flat_key, padding_of
from fs_compat._shards.pieces import Pieces, as_pieces, fingerprint, looks_constant, same_bits
from fs_compat._tables.wrappers import FLATTEN_CHILD, without_wrappers
from fs_compat._torch.checkpoint_files import module_versions, with_module_versions
from fs_compat.convert._infer import STATISTICS
from fs_compat.convert._load import TORCH_SHARDS
from fs_compat.convert._models import Model, has_string_keys, tensors_of
from fs_compat.convert._report import ConvertError, some
from fs_compat.convert._tree import KeyPath, same_value, show

HOW_TO_GIVE_METADATA = (
    "Pass --model package.module:factory, which returns the outermost FSDP unit, wrapped as it was in training, or "
    "pass a saved local_metadata_dict() as --metadata: see 'Files with no metadata' in docs/checkpoints.md"
)
_StateDict = Mapping[str, Any]


class NoMetadataError(ConvertError):
    """Weights are shards, and nothing says of what."""


def merge_model(
    path: KeyPath, dicts: Sequence[_StateDict], layouts: Sequence[Layout], labels: Sequence[str], keep_rank: int
) -> Model:
    """`dicts` has what each file holds at `path`. `layouts` has each file's metadata, one for all, or none."""
    for key, value in dicts[0].items():
        if type(value).__name__ in ("DTensor", "ShardedTensor") or key.rpartition(".")[2] == "_flat_param":
            raise ConvertError(TORCH_SHARDS.format(labels[0]))
    if not layouts:
        return _merge_copies(path, dicts, None, labels, keep_rank)
    if _is_full_state_dict(dicts[0], layouts[0]):
        return _merge_copies(path, dicts, layouts[0], labels, keep_rank)
    return _merge_shards(path, dicts, layouts, labels, keep_rank)


def _is_full_state_dict(weights: _StateDict, layout: Layout) -> bool:
    shapes = {without_wrappers(key): getattr(value, "shape", None) for key, value in weights.items()}
    for backing in layout.backings:
        for name, shape in zip(backing.names, backing.shapes, strict=True):
            if shapes.get(name) != shape:
                return False
    return True


def _merge_shards(
    path: KeyPath, dicts: Sequence[_StateDict], layouts: Sequence[Layout], labels: Sequence[str], keep_rank: int
) -> Model:
    for label, weights in zip(labels, dicts, strict=True):
        if not has_string_keys(weights):
            raise ConvertError(
                f"{label} has no weights at {show(path)!r}, as {labels[0]} has: it is another checkpoint"
            )
    shards = Shards(dicts, layouts, labels)
    _refuse_repeats(shards)
    if len(layouts) < len(dicts):
        _check_padding_is_zero(shards)

    state = _in_module_order({**shards.parameters(keep_rank), **shards.unsharded(keep_rank)}, dicts[0])
    model = Model(path, dicts[0], _as_state_dict(state, dicts[0]), shards.layout, shards)
    for key, backing in shards.backings.items():
        if key in shards.whole and _differs_by_rank(key, shards.weights[0], shards.weights[1:]):
            model.per_rank_experts += backing.names
    for key in shards.unsharded():
        if _differs_by_rank(key, shards.weights[0], shards.weights[1:]):
            model.per_rank_buffers.append(key)
    return model


def _differs_by_rank(key: str, first: _StateDict, others: Iterable[_StateDict]) -> bool:
    return not all(same_value(first[key], other.get(key)) for other in others)


def _refuse_repeats(shards: Shards) -> None:
    keys = [key for key in shards.backings if key not in shards.whole] or list(shards.backings)
    first_rank_with: dict[bytes, int] = {}
    for rank, shard in enumerate(shards.weights):
        earlier = first_rank_with.setdefault(b"".join(fingerprint(shard[key]) for key in keys), rank)
        if earlier == rank or all(looks_constant(shard[key]) for key in keys):
            continue
        if all(same_bits(shard[key], shards.weights[earlier][key]) for key in keys):
            raise ShardError(f"{shards.labels[rank]} repeats {shards.labels[earlier]}: they hold the same weights")
    is_nothing_split = shards.whole == shards.backings.keys()
    if len(shards.weights) > 1 and is_nothing_split and not shards.layout.has_experts:
        raise ShardError(f"{shards.labels[0]} is a whole checkpoint of one rank, so {shards.labels[1]} is another")


def _check_padding_is_zero(shards: Shards) -> None:
    """Where the files record no padding, its zeros are the one sign of their order."""
    for key in shards.backings.keys() - shards.whole:
        for rank, shard in enumerate(shards.weights):
            padding = padding_of(shards.backings[key].numel, rank, len(shards.weights))
            if padding and shard[key].reshape(-1)[-padding:].any():
                raise ShardError(
                    f"{shards.labels[rank]} has weights where rank {rank} has padding in {key!r}. The files are out of "
                    "order, or the metadata is another model's"
                )


def _merge_copies(
    path: KeyPath, dicts: Sequence[_StateDict], layout: Layout | None, labels: Sequence[str], keep_rank: int
) -> Model:
    """Each rank should hold the whole model, and differ from the others only in buffers and experts."""
    first = dicts[0]
    where = f"{labels[0]} at {show(path)!r}" if path else labels[0]
    copies = {}
    for rank, weights in enumerate(dicts):
        if isinstance(weights, Mapping) and weights:  # With state_dict_on_rank_0_only, the others save an empty dict.
            copies[rank] = weights
    others = list(copies.values())[1:]
    differing = [key for key in first if _differs_by_rank(key, first, others)]
    if layout is None and _looks_sharded(first, ranks_agree=len(copies) != 1 and not differing):
        raise NoMetadataError(
            f"{where} holds a shard from fairscale's local_state_dict(), but not the local_metadata_dict() that gives "
            f"its parameters' names and shapes. {HOW_TO_GIVE_METADATA}"
        )

    parameters = _parameter_keys(first, layout)
    experts = [key for key in parameters if key in differing]
    if 2 * len(experts) > len(parameters) and not (layout and layout.has_experts):
        odd = next(rank for rank, weights in copies.items() if _differs_by_rank(experts[0], first, [weights]))
        raise ConvertError(
            f"{where} holds whole tensors, and {labels[odd]} holds other values for {some(experts, 2)}. These are "
            "not FSDP shards. Convert different checkpoints one by one. Model-parallel parts need Llama's own "
            "params.json beside them, or --model package.module:factory, to say how their tensors were cut"
        )

    kept = copies.get(keep_rank, first)
    state = _with_plain_keys(kept)
    if len(state) < len(kept):
        raise ConvertError(f"{where} has keys that are the same once the wrappers' names are taken out")
    model = Model(path, first, _as_state_dict(state, first), layout)
    for key in differing:
        names = model.per_rank_experts if key in experts else model.per_rank_buffers
        names.append(without_wrappers(key))
    return model


def _parameter_keys(weights: _StateDict, layout: Layout | None) -> list[str]:
    """The keys of the tensors that are not known to be buffers."""
    keys = []
    for key in tensors_of(weights):
        is_listed_buffer = layout is not None and without_wrappers(key) in layout.buffer_names
        if not is_listed_buffer and not key.endswith(STATISTICS):
            keys.append(key)
    return keys


def _looks_sharded(saved: _StateDict, ranks_agree: bool) -> bool:
    """Unflattened shards have the plain model's keys, and no weight of more than one dimension."""
    tensors = tensors_of(saved)
    if any(map(is_flat_key, tensors)):
        return True
    weights = [value for key, value in tensors.items() if key.endswith(("weight", "bias"))]
    if ranks_agree or not weights or any(value.dim() > 1 for value in weights):
        return False
    if FLATTEN_CHILD in module_versions(saved):
        return True
    # A loss's class weights are a state dict of one vector too.
    return len(weights) > 1 and any("weight" in key for key in tensors)


def _with_plain_keys(entries: _StateDict) -> dict[str, Any]:
    return {without_wrappers(key): value for key, value in entries.items()}


def _in_module_order(state: _StateDict, saved: _StateDict) -> dict[str, Any]:
    """Sort the keys as the plain model's `state_dict()` has them. Flattening had moved each weight to its unit."""
    module_index = {path: index for index, path in enumerate(_with_plain_keys(module_versions(saved)))}
    saved_index = {without_wrappers(key): index for index, key in enumerate(saved)}

    def place(name: str) -> tuple[int, int]:
        return module_index.get(name.rpartition(".")[0], len(module_index)), saved_index.get(name, -1)

    return {name: state[name] for name in sorted(state, key=place)}


def _as_state_dict(state: _StateDict, saved: _StateDict) -> dict[str, Any]:
    """Give tied names one `Pieces`, and keep the versions that modules read when they load."""
    by_memory: dict[object, Pieces] = {}
    result = {}
    for name in state:
        value = as_pieces(state[name])
        if isinstance(value, Pieces) and len(value.parts) == 1 and isinstance(value.parts[0], torch.Tensor):
            value = by_memory.setdefault((value.parts[0].data_ptr(), value.shape, value.dtype), value)
        result[name] = value
    return with_module_versions(result, _with_plain_keys(module_versions(saved)))
