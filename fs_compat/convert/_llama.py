"""How Llama 1, 2 and 3 cut their tensors, which `params.json` and one part's shapes tell without the model's code."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fs_compat._tables.wrappers import without_wrappers
from fs_compat._torch.checkpoint_files import module_versions
from fs_compat.convert._blueprint import PASS_MODEL, Blueprint, Cut

PARAMS_FILE = "params.json"
_EMBEDDING = "tok_embeddings.weight"
_RECORD = "model_parallel_dim"  # Merging loses the one sure sign of the embedding's cut, so the output keeps it.
_ROWS, _COLUMNS, _WHOLE = 0, 1, -1  # how a tensor is cut
_LAYER = re.compile(r"(?:layers\.\d+\.(?:attention\.(w[qkvo])|feed_forward\.(w[123]))|(output))\.(weight|bias)")
_UNCUT = re.compile(r"(layers\.\d+\.(attention|ffn)_)?norm\.weight|(.+\.)?rope\.freqs")


def llama_blueprint(folder: Path, state: Mapping[str, Any]) -> Blueprint:
    """`state` is any one part's. If that is no Llama, the blueprint knows nothing, and its advice says why."""
    file = folder / PARAMS_FILE
    shapes = {without_wrappers(key): tuple(value.shape) for key, value in state.items() if hasattr(value, "shape")}
    projection = next((shape for name, shape in shapes.items() if name.endswith(".attention.wo.weight")), ())
    if len(projection) != 2 or 0 in projection:
        return Blueprint()
    try:
        params = _read_params(file)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        return Blueprint(advice=f"{file} cannot be read ({cause}). Put Llama's own there. Or: {PASS_MODEL}")
    dim, heads, head_dim = params["dim"], params["n_heads"], params["head_dim"]
    # Each part's attention reads the features of its own heads, so the width of `wo` counts the parts.
    parts, remainder = divmod(heads * head_dim, projection[1])
    if remainder or projection[0] != dim:
        advice = f"{file} is another model's: {heads} heads and a dim of {dim} do not fit a 'wo' of {projection}"
        return Blueprint(advice=advice)
    blueprint = Blueprint(str(file))
    head_counts = {"wq": heads, "wo": heads, "wk": params["n_kv_heads"], "wv": params["n_kv_heads"]}
    for name, shape in shapes.items():
        if found := _LAYER.fullmatch(name):
            layer = found[1] or found[2] or found[3]
            along = _COLUMNS if layer in ("wo", "w2") else _ROWS
            if along >= len(shape):  # a row layer's bias
                blueprint.uncut[name] = (dim,)
            elif layer in head_counts:
                blueprint.cuts[name] = Cut(along, (head_counts[layer] * head_dim,), (head_counts[layer],))
            else:
                blueprint.cuts[name] = Cut(along, (shape[along] * parts,))
        elif _UNCUT.fullmatch(name):
            blueprint.uncut[name] = shape
        if not name.endswith("rope.freqs"):
            blueprint.parameters.append(name)
    if len(shapes.get(_EMBEDDING, ())) == 2:
        recorded = module_versions(state).get("tok_embeddings", {}).get(_RECORD)
        _add_embedding(blueprint, params, shapes, parts, recorded)
    return blueprint


def _read_params(file: Path) -> dict[str, Any]:
    params = json.loads(file.read_bytes())
    if not isinstance(params, dict):
        raise ValueError("it holds no JSON object")

    def count(name: str, default: int | None = None) -> int:
        value = default if params.get(name) is None else params[name]
        if not isinstance(value, int | float) or value < 1 or value % 1:
            raise ValueError(f"its {name!r} is {json.dumps(value)}, not a count")
        params[name] = int(value)
        return int(value)

    dim, heads = count("dim"), count("n_heads")
    count("n_kv_heads", heads)
    count("head_dim", dim // heads)
    return params


def _add_embedding(
    blueprint: Blueprint, params: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], parts: int, recorded: Any
) -> None:
    """Llama 1 and 2 cut it by columns, and Llama 3 by rows."""
    rows, columns = shapes[_EMBEDDING]
    cuts = {_ROWS: Cut(_ROWS, (rows * parts,)), _COLUMNS: Cut(_COLUMNS, (params["dim"],))}
    is_plain = columns == params["dim"] and rows == parts * shapes.get("output.weight", (0,))[0]
    if is_plain and (parts > 1 or recorded == _WHOLE):  # an nn.Embedding
        blueprint.uncut[_EMBEDDING] = rows, columns
        blueprint.records["tok_embeddings"] = {_RECORD: _WHOLE}
        return
    if parts > 1:
        along = _ROWS if columns == params["dim"] else _COLUMNS
    elif recorded in (_ROWS, _COLUMNS):
        along = recorded
    elif (by_release := _cut_by_release(params, shapes)) is None:
        blueprint.cuts[_EMBEDDING] = replace(
            cuts[_ROWS],
            doubt=f"Llama 2 cuts it by columns and Llama 3 by rows, and {blueprint.source} could be either's. Give it "
            f'Llama 2\'s "vocab_size": -1 or Llama 3\'s "rope_theta": 500000.0 if that is true. Or: {PASS_MODEL}',
        )
        return
    else:
        along = by_release
        style = ("rows, as in Llama 3", "columns, as in Llama 1 and 2")[along]
        blueprint.notes.append(f"by {blueprint.source}, the token embedding is cut by {style}")
    blueprint.cuts[_EMBEDDING] = cuts[along]
    blueprint.records["tok_embeddings"] = {_RECORD: along}


def _cut_by_release(params: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> int | None:
    """For a model in one part, from what only one release has. None if there are signs of both, or of neither."""
    tokens = shapes[_EMBEDDING][0]
    is_older = params.get("vocab_size") == -1 or "rope.freqs" in shapes or tokens in (32000, 32016)
    is_third = params.get("rope_theta") == 500000 or "use_scaled_rope" in params or tokens == 128256
    if is_older == is_third:
        return None
    return _COLUMNS if is_older else _ROWS
