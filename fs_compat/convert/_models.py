"""Find the models in the user's dict, and merge each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fs_compat._shards.merge import Shards
from fs_compat._shards.metadata import Layout, ShardError, is_flat_key, modern_key, padding_of
from fs_compat._shards.pieces import Pieces, fingerprint, looks_constant, same_bits
from fs_compat._tables.wrappers import FLATTEN_CHILD, without_wrappers
from fs_compat._torch.checkpoint_files import module_versions, with_module_versions
from fs_compat.convert._load import TORCH_SHARDS
from fs_compat.convert._report import ConvertError, some
from fs_compat.convert._tree import KeyPath, same_value, show

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
RECIPE = (
    "Pass --model package.module:factory, which returns the outermost FSDP unit, wrapped as it was in training, or "
    "pass a saved local_metadata_dict() as --metadata: see 'Files with no metadata' in docs/checkpoints.md"
)


class NoMetadataError(ConvertError):
    """Weights are shards, and nothing says of what."""


@dataclass
class Model:
    path: KeyPath
    saved: Mapping[str, Any]  # rank 0's dict, as it was
    state: dict[str, Any]  # the plain model's, with Pieces for tensors
    layout: Layout | None
    shards: Shards | None = None  # None if the files hold the whole model
    metadata_path: KeyPath | None = None
    unlike_experts: list[str] = field(default_factory=list)  # names that each rank has its own values for
    unlike_buffers: list[str] = field(default_factory=list)

    def possible_second_names(self) -> list[str]:
        """Modules with no weights, such as decoder.embed, that are called like one with flattened weights."""
        if not self.shards:
            return []
        flattened = [name for backing in self.shards.backings.values() if backing.is_flat for name in backing.names]
        called = {name.split(".")[-2] for name in flattened if "." in name}
        modules = list(module_versions(self.state))
        parameters = self.state.keys() - set(self.shards.layout.buffer_names)
        parents = {name.rpartition(".")[0] for name in [*parameters, *modules]}
        bare = [module for module in modules if module not in parents and not module.rpartition(".")[2].isdecimal()]
        return [module for module in bare if module.rpartition(".")[2] in called]


def is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    names = [key for key, item in value.items() if isinstance(item, torch.Tensor)]
    if any(is_flat_key(name) or name.endswith("_flat_param") for name in names):
        return True
    named_like_one = any("." in name or name in ("weight", "bias") for name in names)
    return 2 * len(names) > len(value) and (named_like_one or bool(module_versions(value)))


def fit(weights: Mapping[str, Any], layout: Layout) -> float:
    """The share of the layout's tensors that `weights` has, whole or as shards."""
    keys = {modern_key(key) for key in weights}
    backings = layout.backings
    return sum(b.key in keys or keys.issuperset(b.names) for b in backings) / len(backings) if backings else 0


def closeness(first: KeyPath, second: KeyPath) -> tuple[int, ...]:
    """Ranks "model.trunk" nearer to "meta.trunk" than to "meta.head", and "g_weights" nearer "g_meta" than "d_meta"."""
    pairs = [(first, second), (show(first), show(second)), (show(first)[::-1], show(second)[::-1])]
    keys, starts, ends = (sum(left == right for left, right in zip(*pair, strict=False)) for pair in pairs)
    return keys, starts + ends


def read_model(
    path: KeyPath, dicts: Sequence[Any], layouts: Sequence[Layout], labels: Sequence[str], keep_rank: int
) -> Model:
    """`dicts` has each file's weights. `layouts` has each file's metadata, one for all, or none."""
    first = dicts[0]
    kinds = {type(value).__name__ for value in first.values()}
    if kinds & {"DTensor", "ShardedTensor"} or any(key.rpartition(".")[2] == "_flat_param" for key in first):
        raise ConvertError(TORCH_SHARDS.format(labels[0]))
    if not layouts or _is_whole(first, layouts[0]):
        return _read_whole(path, dicts, layouts[0] if layouts else None, labels, keep_rank)
    for label, weights in zip(labels, dicts, strict=True):
        if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
            raise ConvertError(
                f"{label} has no weights at {show(path)!r}, as {labels[0]} has: it is another checkpoint"
            )
    shards = Shards(dicts, layouts, labels)
    _refuse_repeats(shards)
    if len(layouts) < len(dicts):
        _check_padding_is_zero(shards)
    model = Model(path, first, {}, shards.layout, shards)
    model.state = _finish({**shards.parameters(keep_rank), **shards.unsharded(keep_rank)}, first)
    for key in [*(key for key in shards.backings if key in shards.whole), *shards.unsharded()]:
        if not all(same_value(shards.weights[0][key], shard.get(key)) for shard in shards.weights[1:]):
            if key in shards.backings:
                model.unlike_experts += shards.backings[key].names
            else:
                model.unlike_buffers.append(key)
    return model


def _is_whole(weights: Mapping[str, Any], layout: Layout) -> bool:
    shapes = {without_wrappers(key): getattr(value, "shape", None) for key, value in weights.items()}
    return all(
        shapes.get(name) == shape for b in layout.backings for name, shape in zip(b.names, b.shapes, strict=True)
    )


def _read_whole(
    path: KeyPath, dicts: Sequence[Any], layout: Layout | None, labels: Sequence[str], keep_rank: int
) -> Model:
    first = dicts[0]
    where = f"{labels[0]}{f' at {show(path)!r}' if path else ''}"
    tensors = {key: value for key, value in first.items() if isinstance(value, torch.Tensor)}
    # With state_dict_on_rank_0_only, the other ranks save an empty dict.
    copies = {rank: weights for rank, weights in enumerate(dicts) if isinstance(weights, Mapping) and weights}
    unlike = [key for key in first if not all(same_value(first[key], c.get(key)) for c in list(copies.values())[1:])]
    if layout is None and _looks_sharded(first, tensors, may_differ=bool(unlike) or len(copies) == 1):
        raise NoMetadataError(
            f"{where} holds a shard from fairscale's local_state_dict(), but not the local_metadata_dict() that gives "
            f"its parameters' names and shapes. {RECIPE}"
        )
    buffers = layout.buffer_names if layout else ()
    trained = [key for key in tensors if without_wrappers(key) not in buffers and not key.endswith(STATISTICS)]
    own = [key for key in trained if key in unlike]
    has_experts = layout is not None and any(unit.is_expert for unit in layout.units)
    if 2 * len(own) > len(trained) and not has_experts:
        odd = next(rank for rank, weights in copies.items() if not same_value(first[own[0]], weights.get(own[0])))
        raise ConvertError(
            f"{where} holds whole tensors, and {labels[odd]} holds other values for {some(own, 2)}. These are "
            "not FSDP shards. Convert different checkpoints one by one. Model-parallel parts need Llama's own "
            "params.json beside them, or --model package.module:factory, to say how their tensors were cut"
        )
    kept = copies.get(keep_rank, first)
    state = {without_wrappers(key): value for key, value in kept.items()}
    if len(state) < len(kept):
        raise ConvertError(f"{where} has keys that are the same once the wrappers' names are taken out")
    model = Model(path, first, _finish(state, first, reorder=False), layout)
    model.unlike_experts = [without_wrappers(key) for key in own]
    model.unlike_buffers = [without_wrappers(key) for key in unlike if key not in own]
    return model


def _looks_sharded(saved: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], may_differ: bool) -> bool:
    """Unflattened shards have the plain model's keys, and no weight of more than one dimension."""
    if any(is_flat_key(key) for key in tensors):
        return True
    weights = [value for key, value in tensors.items() if key.endswith(("weight", "bias"))]
    if not may_differ or not weights or any(value.dim() > 1 for value in weights):
        return False
    # A loss's class weights are a state dict of one vector too.
    return FLATTEN_CHILD in module_versions(saved) or (len(weights) > 1 and any("weight" in key for key in tensors))


def _finish(state: Mapping[str, Any], saved: Mapping[str, Any], reorder: bool = True) -> dict[str, Any]:
    """Give the keys the order of the model's modules, and keep the versions that modules read when they load."""
    versions = {without_wrappers(prefix): version for prefix, version in module_versions(saved).items()}
    position = {prefix: index for index, prefix in enumerate(versions)}
    written = {without_wrappers(key): index for index, key in enumerate(saved)}

    def place(name: str) -> tuple[int, int]:
        return position.get(name.rpartition(".")[0], len(position)), written.get(name, -1)

    tied: dict[object, Any] = {}
    result = {}
    for name in sorted(state, key=place) if reorder else state:
        value = result[name] = as_pieces(state[name])
        if isinstance(value, Pieces) and len(value.parts) == 1 and isinstance(value.parts[0], torch.Tensor):
            result[name] = tied.setdefault((value.parts[0].data_ptr(), value.shape, value.dtype), value)
    return with_module_versions(result, versions)


def as_pieces(value: Any) -> Any:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized
    return Pieces.of(value) if is_dense and not value.is_meta else value


def _refuse_repeats(shards: Shards) -> None:
    keys = [key for key in shards.backings if key not in shards.whole] or list(shards.backings)
    seen: dict[bytes, int] = {}
    for rank, shard in enumerate(shards.weights):
        earlier = seen.setdefault(b"".join(fingerprint(shard[key]) for key in keys), rank)
        if (
            earlier != rank
            and not all(looks_constant(shard[key]) for key in keys)
            and all(same_bits(shard[key], shards.weights[earlier][key]) for key in keys)
        ):
            raise ShardError(f"{shards.labels[rank]} repeats {shards.labels[earlier]}: they hold the same weights")
    has_experts = any(unit.is_expert for unit in shards.layout.units)
    if len(shards.weights) > 1 and shards.whole == shards.backings.keys() and not has_experts:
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
