"""What is known of torch and of a few other libraries, by their public names."""

import functools
import re
import sys

MODULE, PARAMETER = "torch.nn.Module", "torch.nn.Parameter"
DDP = "torch.nn.parallel.DistributedDataParallel"
SCHEDULER = "torch.optim.lr_scheduler.LRScheduler"
STATE = "state"  # A state dict whose layout depends on how the model is sharded.
SUMMONED = "fairscale.summon_full_params"
NAMED_TUPLE = "typing.NamedTuple"

MODULE_CONTAINERS = {"Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"}
CASTS = {"half", "double", "bfloat16", "type"}
RETURN_SELF = {"to", "cuda", "cpu", "train", "eval", "float", "apply", "requires_grad_", *CASTS}
# Attributes of torch's own layers.
PARAMETER_NAME = re.compile(r"(.*_)?(weight|bias)(_.*)?")
SUBMODULE_NAME = re.compile(r"layers?\d*|encoder|decoder|\w+_attn|linear\d|norm\d?|out_proj|features|classifier|fc")
# These give the same update however the parameters are cut.
ELEMENTWISE_OPTIMIZERS = {
    *("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop", "Rprop", "NAdam", "RAdam", "ASGD"),
}
# Functions that change a module in place, and return it.
MODULE_DRESSERS = {
    *("torch.nn.utils.weight_norm", "torch.nn.utils.parametrizations.weight_norm"),
    *("torch.nn.utils.spectral_norm", "torch.nn.utils.parametrizations.spectral_norm"),
    "torch.nn.SyncBatchNorm.convert_sync_batchnorm",
}
CHECKPOINT = "torch.utils.checkpoint.checkpoint"
WITHOUT_GRADIENTS = {"torch.no_grad()", "torch.inference_mode()"}
SAME_FUNCTION_DECORATORS = {
    *("staticmethod", "classmethod", "property", "functools.cached_property", "abc.abstractmethod"),
    *("contextlib.contextmanager", "functools.wraps()", "torch.enable_grad()", *WITHOUT_GRADIENTS),
    *("torch.autocast()", "torch.amp.autocast()", "torch.cuda.amp.autocast()", "torch.jit.ignore", "torch.jit.unused"),
    *("functools.cache", "functools.lru_cache", "functools.lru_cache()", "torch.no_grad"),
    "torch.distributed.elastic.multiprocessing.errors.record",
}
# They neither import a user's project nor keep its modules.
_TENSOR_LIBRARIES = {"torch", "torchvision", "torchaudio", "numpy", "einops", "scipy"}
KNOWN_LIBRARIES = {
    *(*sys.stdlib_module_names, *_TENSOR_LIBRARIES, "fairscale", "fs_compat", "transformers", "timm", "tqdm", "wandb"),
    *("apex", "deepspeed", "accelerate", "sklearn", "pandas", "matplotlib", "yaml", "hydra", "omegaconf", "pytest"),
}

_LAYER = re.compile(r"torch\.nn\.(?:modules\.(?:\w+\.)?)?(?!DataParallel|Parameter$|Buffer$)(_?[A-Z]\w*)")
# Modules of other libraries that hold no scalar parameters and make no units.
_SIMPLE_MODULE = re.compile(
    r"timm\..*\.(DropPath|Mlp)|apex\.normalization\..*|einops\.layers\..*|transformers\.activations\..*"
    r"|torchvision\.models\.[a-z]\w*"
)
_OPTIMIZER = re.compile(r"torch\.optim\.(?:(?!lr_scheduler|swa_utils)[a-z]+\.)?([A-Z]\w*|\?)")
_SCHEDULER = re.compile(
    r"torch\.optim\.(lr_scheduler\.\w+|swa_utils\.SWALR)|transformers\.(.*\.)?get_\w*schedule\w*|timm\.scheduler\..*"
)
_SHOWS = re.compile(
    r"print|str|repr|format|pprint\..*|(logging|loguru|tqdm|warnings)\..*|sys\.std(out|err)\.write|wandb\.log"
)


def layer_name(path: str) -> str:
    """`Linear` for `torch.nn.Linear`; empty for what is not a layer of torch."""
    match = _LAYER.fullmatch(path)
    return match[1] if match else ""


@functools.cache
def is_module_class(path: str) -> bool:
    return bool(layer_name(path) or _SIMPLE_MODULE.fullmatch(path))


def has_no_parameters(path: str) -> bool:
    return not re.search(r"Linear|Conv|Norm|Embedding|RNN|LSTM|GRU|Attention|Transformer|PReLU|Mlp|models", path)


def optimizer_name(path: str) -> str:
    """`Adam` for `torch.optim.Adam`, and `?` for one that the command line names."""
    match = _OPTIMIZER.fullmatch(path)
    return match[1] if match else ""


def is_scheduler(path: str) -> bool:
    return bool(_SCHEDULER.fullmatch(path))


def only_shows(path: str) -> bool:
    return bool(_SHOWS.fullmatch(path))


def is_dtype(path: str) -> bool:
    return bool(re.fullmatch(r"torch\.(b?float\d*|half|double)", path))


def is_foreign(path: str) -> bool:
    """Whether a name is from a library that could do anything with a module."""
    library, dot, _ = path.partition(".")
    return bool(dot) and library != "?" and library not in _TENSOR_LIBRARIES and library not in sys.stdlib_module_names
