"""FS201 to FS399: why a feature went to fs_compat instead of plain torch. The code runs as it is in every case."""

from codemods.report.findings import Kind, Severity


def _held(code: str, name: str, reason: str, advice: str, before: str, after: str) -> Kind:
    return Kind(code, name, Severity.ACTION, reason, f"For plain torch: {advice}", before, after)


def _retired(code: str, name: str, reason: str, advice: str, before: str, after: str) -> Kind:
    reason = f"Only fs-migrate's first release reports this; checkpointing now goes to a helper. {reason}"
    return _held(code, name, reason, advice, before, after)


NO_EQUIVALENT = _held(
    "FS201",
    "no-torch-equivalent",
    "torch has nothing that behaves like this name, member or subclass.",
    "replace it with code of your own on torch's FSDP. That is real work, and fs_compat runs it as it is.",
    "class Sharded(FSDP):\n    def describe(self):\n        return self.world_size",
    "def describe(model):\n    return dist.get_world_size()",
)
ESCAPES = _held(
    "FS202",
    "cannot-follow",
    "The value goes to code that the analysis cannot read, or an import that it cannot follow may fetch it. "
    "That code may rely on what plain torch does differently: "
    "after `fully_shard`, for one, `state_dict()` gives each rank only its shards.",
    "bring the use into the project, or check it yourself and pass --unsafe.",
    "model = FSDP(net)\nother_package.save(model)",
    "model = FSDP(net)\nother_package.save_weights(model.state_dict())",
)
UNSEEN_MODULE = _held(
    "FS203",
    "unseen-module",
    "The wrapped module's code is not in the project, so it may hold scalar parameters or "
    "`wrap` calls of its own, which plain torch treats differently.",
    "check the module for those, and pass --unsafe.",
    "block = FSDP(other_package.Block())",
    "block = FSDP(nn.TransformerEncoderLayer(512, 8))",
)
DYNAMIC_NAME = _held(
    "FS204",
    "dynamic-name",
    "The name is offered to other projects, bound in a second way or looked up at run time, so not all of its uses "
    "can be found.",
    "import the name where it is used, and call it directly.",
    'wrapper = getattr(fairscale.nn, "checkpoint_wrapper")',
    "wrapper = fairscale.nn.checkpoint_wrapper",
)
RUNNING_STATISTICS = _retired(
    "FS205",
    "running-statistics",
    "torch's checkpointing updates running statistics a second time when it recomputes.",
    "keep the normalisation layer outside the checkpointed module.",
    "checkpoint_wrapper(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))",
    "nn.Sequential(checkpoint_wrapper(nn.Conv2d(3, 8, 3)), nn.BatchNorm2d(8))",
)
LOST_GRADIENT = _retired(
    "FS206",
    "gradient-that-fairscale-lost",
    "fairscale gave no gradient to a tensor that a checkpointed forward stored on `self`, or that went in or out "
    "inside a container. torch does, so training would change. fs_compat does too, and warns if it happens.",
    "pass and return the tensor directly, or detach it.",
    "def forward(self, x):\n    self.penalty = x.pow(2).mean()\n    return self.linear(x)",
    "def forward(self, x):\n    return self.linear(x), x.pow(2).mean()",
)
RECOMPUTES_DIFFERENTLY = _retired(
    "FS207",
    "recomputes-differently",
    "The checkpointed forward may not do the same thing twice: it changes its own state, draws Python's random "
    "numbers or asks whether gradients are on. torch's recomputation may stop early, and raises if it takes another "
    "branch.",
    "make the choice outside the checkpointed module, and pass it in.",
    "def forward(self, x):\n    return x if random.random() < 0.1 else self.layer(x)",
    "def forward(self, x, skip):\n    return x if skip else self.layer(x)",
)
TOO_LARGE = _held(
    "FS208",
    "too-much-to-follow",
    "The code that leads to and from each wrap is followed for a limited number of steps. Registries that can build "
    "any class from a config use those up quickly.",
    "pass --unsafe, which follows ten times as far and rewrites what it has seen, and check with `fs-migrate verify`.",
    "fs-migrate monorepo/",
    "fs-migrate verify --unsafe monorepo/ -- train.py",
)
NO_COMMON_PACKAGE = _held(
    "FS209",
    "no-common-package",
    "These helpers keep state, so all files must import one copy of them. Nothing in the files' own imports shows a "
    "folder that all of them can import from.",
    "import the package that holds the layers at the top of each file that is named, outside any `try`.",
    "sys.path.append(os.environ['MODELS'])\nmodel = import_module('transformer')",
    "from models import transformer",
)
WRAP_CONTEXT = _held(
    "FS301",
    "wrap-context",
    "`wrap` does nothing unless it runs under an `enable_wrap` of the same library, and this pair cannot be matched "
    "up. If the other half is in a package that still imports fairscale, nothing is sharded until you call "
    "`fs_compat.install()` first.",
    "keep `enable_wrap(wrapper_cls=FSDP)` and its `wrap` calls in one project.",
    "layer = wrap(Layer())",
    "with enable_wrap(wrapper_cls=FSDP):\n    layer = wrap(Layer())",
)
OPTIONS = _held(
    "FS302",
    "option",
    "An option has no equivalent in torch, or the options are put together in a way that cannot be translated.",
    "give the options as keywords, or in one dict that is used for nothing else.",
    "model = FSDP(net, **json.load(file))",
    'config = json.load(file)\nmodel = FSDP(net, mixed_precision=config["mixed_precision"])',
)
MEMBER = _held(
    "FS303",
    "use-of-sharded-model",
    "fairscale's FSDP is a wrapper, while `fully_shard` changes the module itself and gathers weights only when the "
    "root is called. No rule knows that this use of the model means the same.",
    "do it before the model is wrapped, or inside its forward.",
    "model = FSDP(net)\nmodel.apply(init_weights)",
    "net.apply(init_weights)\nmodel = FSDP(net)",
)
PARAMETERS_BY_HAND = _held(
    "FS304",
    "parameters-by-hand",
    "fairscale showed each rank flat shards under its own names. `fully_shard` shows DTensors with the whole shapes "
    "and the original names, so code that looks at parameters or gradients gets other numbers.",
    "give the parameters only to an optimizer of torch.optim, and clip with `model.clip_grad_norm_`.",
    "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
    "model.clip_grad_norm_(1.0)",
)
OPTIMIZER_ORDER = _held(
    "FS305",
    "optimizer-order",
    "torch replaces the parameters, and `fully_shard` shows gathered copies after a forward. Only `parameters()` of a "
    "unit always gives the shards. An optimizer that holds other tensors would never train them.",
    "build the optimizer right after wrapping the model, from its `parameters()`.",
    "optimizer = torch.optim.AdamW(net.parameters())\nmodel = FSDP(net)",
    "model = FSDP(net)\noptimizer = torch.optim.AdamW(model.parameters())",
)
UNUSED_PARAMETERS = _held(
    "FS306",
    "unused-parameters",
    "fairscale gave zero gradients to the unused parameters of a flattened unit, and none to an unused unit. "
    "Unflattened parameters got none either. torch cannot do the same here, so weight decay and momentum would act on "
    "other parameters.",
    "wrap only modules that every step uses.",
    "self.heads = nn.ModuleList([wrap(Head()) for _ in tasks])",
    "self.heads = nn.ModuleList([Head() for _ in tasks])",
)
MIXED_PRECISION = _held(
    "FS307",
    "mixed-precision",
    "torch chooses its dtypes in another way here: the parameters may not be float32, or may be unfrozen under mixed "
    "precision.",
    "keep the parameters in float32, and choose the compute dtype with `mixed_precision=True`.",
    "model = FSDP(nn.Linear(8, 8, dtype=torch.bfloat16), compute_dtype=torch.bfloat16)",
    "model = FSDP(nn.Linear(8, 8), mixed_precision=True, compute_dtype=torch.bfloat16)",
)
MODEL_SHAPE = _held(
    "FS308",
    "model-shape",
    "torch cannot shard this model as fairscale did: it has a scalar parameter, weights tied across units, a module "
    "wrapped twice, a custom output object, or no wrapped root.",
    "give each parameter a dimension, keep tied weights in one unit, and wrap the whole model once.",
    "self.scale = nn.Parameter(torch.tensor(1.0))",
    "self.scale = nn.Parameter(torch.ones(1))",
)
OPTIMIZER_STATE = _held(
    "FS309",
    "optimizer-state",
    "The optimizer or its state is used in a way that depends on how it is sharded.",
    "only save and load its `state_dict()`, on every rank, where the model is at hand.",
    'steps = optimizer.state_dict()["state"][0]["step"]',
    "torch.save(optimizer.state_dict(), path)",
)
CHECKPOINT_IN_UNIT = _held(
    "FS310",
    "checkpoint-and-unit",
    "fairscale's checkpoint runs a backward pass of its own. FSDP1 raises if that covers only some of a unit's "
    "weights, or if the unit runs twice in a step. `fully_shard` loses gradients if a unit inside a checkpoint does.",
    "shard what you checkpoint, with no other unit inside, and use --target fsdp2.",
    "block = checkpoint_wrapper(nn.Sequential(FSDP(attention), mlp))",
    "block = FSDP(checkpoint_wrapper(nn.Sequential(attention, mlp)))",
)
