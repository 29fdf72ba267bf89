"""What the analysis knows of torch and of a few other libraries, by name."""

import re

MODULE_CONTAINERS = {"Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"}
RETURN_SELF = {"to", "cuda", "cpu", "train", "eval", "half", "float", "double", "bfloat16", "apply", "requires_grad_"}
SUBMODULE_METHODS = {"modules", "children", "named_modules", "named_children", "get_submodule"}
PARAMETER_METHODS = {"parameters", "named_parameters", "get_parameter"}
PARAMETER_NAMES = re.compile(r"(.*_)?(weight|bias)(_.*)?")
SUBMODULE_NAMES = re.compile(
    r"layers?\d*|encoder|decoder|self_attn|multihead_attn|linear\d|out_proj|features|classifier"
)
TRACKED_RESULTS = {
    *("state_dict", "local_state_dict", "clip_grad_norm_"),
    *("gather_full_optim_state_dict", "get_shard_from_optim_state_dict"),
}
# Attributes and methods of a tensor whose result carries no gradient.
WITHOUT_GRADIENT = {
    *("shape", "size", "dtype", "device", "ndim", "dim", "numel", "item", "tolist", "detach", "data", "numpy"),
    *("argmax", "argmin", "argsort", "long", "int", "bool", "multinomial", "zeros_like", "ones_like", "randn_like"),
}

# Modules of other libraries that keep no statistics, buffers or scalar parameters.
_SIMPLE_MODULES = re.compile(
    r"timm\..*\.(DropPath|Mlp)|apex\.normalization\..*|einops\.layers\..*|transformers\.activations\..*"
)
_TORCH_MODULE = re.compile(r"torch\.nn\.(?:modules\.(?:\w+\.)?)?([A-Z]\w*)")
_PARAMETER = re.compile(r"torch\.nn\.(parameter\.)?Parameter")
_WRAPPERS = re.compile(r"torch\.nn\.(parallel\.(\w+\.)?)?(Distributed)?DataParallel|torch\.compile")
_OPTIMIZER = re.compile(r"torch\.optim\.(\w+\.)?(SGD|AdamW?|Adamax|Adagrad|Adadelta|RMSprop|NAdam|RAdam|ASGD)")
_PARAMETERLESS = re.compile(
    r".*(Dropout.*|Pool\dd|Pad\dd|Loss|[Ss]oftmax|Shuffle)|ReLU6?|LeakyReLU|GELU|SiLU|ELU|SELU|GLU|Mish|Tanh|Sigmoid"
    r"|Softplus|Hard\w+|Identity|Flatten|Unflatten|Upsample|DropPath|Rearrange"
)
_DTYPE = re.compile(r"torch\.(b?float\d*|half|double)")


def torch_layer(path: str) -> str:
    """`Linear` for `torch.nn.Linear`; empty for what is not a layer of torch."""
    match = _TORCH_MODULE.fullmatch(path)
    return match[1] if match and not is_parameter(path) and not is_parallel_wrapper(path) else ""


def is_known_module(path: str) -> bool:
    return bool(torch_layer(path) or _SIMPLE_MODULES.fullmatch(path))


def is_parameter(path: str) -> bool:
    return bool(_PARAMETER.fullmatch(path))


def is_parallel_wrapper(path: str) -> bool:
    """DDP and `torch.compile`, which hold a module and run it."""
    return bool(_WRAPPERS.fullmatch(path))


def is_elementwise_optimizer(path: str) -> bool:
    """These give the same update however the parameters are cut."""
    return bool(_OPTIMIZER.fullmatch(path))


def has_no_parameters(path: str) -> bool:
    return bool(_PARAMETERLESS.fullmatch(path.rpartition(".")[2]))


def keeps_statistics(path: str) -> bool:
    return "BatchNorm" in path or "spectral_norm" in path


def is_dtype(path: str) -> bool:
    return bool(_DTYPE.fullmatch(path))
