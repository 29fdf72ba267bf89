"""FS101 to FS199: code that stays on fairscale."""

from codemods.report.findings import Kind, Severity

NOT_PROVIDED = Kind(
    "FS101",
    "not-provided",
    Severity.ACTION,
    "fs_compat does not have this name, so its import stays and fairscale must stay installed.",
    "Keep it, or port it by hand and run fs-migrate again. Mind the difference that the message names: few of torch's "
    "equivalents give the same numbers.",
    "from fairscale.optim import Adam\noptimizer = Adam(model.parameters())",
    "optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0, fused=True)",
)
KEPT_TOGETHER = Kind(
    "FS102",
    "kept-together",
    Severity.ACTION,
    "The names of one feature share state, so they work only if they come from one library. A `wrap` from one library "
    "under an `enable_wrap` from another silently shards nothing. One use cannot move, so none of them did.",
    "Deal with the use that is named, then run fs-migrate again.",
    "from fairscale.nn.model_parallel import initialize_model_parallel\nfrom fairscale.nn.pipe import AsyncPipe",
    "from fs_compat.nn.model_parallel import initialize_model_parallel\n"
    "from torch.distributed.pipelining import PipelineStage",
)
NOT_SELECTED = Kind(
    "FS103",
    "file-not-selected",
    Severity.ACTION,
    "A file that this run may not change uses the same feature, and a feature is never migrated by halves.",
    "Run fs-migrate on the whole project, without excluding this file. If it lies in a submodule, name that too.",
    "fs-migrate model.py",
    "fs-migrate .",
)
UNCERTAIN_STRING = Kind(
    "FS104",
    "name-in-string",
    Severity.ACTION,
    "This string may name fairscale for an import or a check, or may be a key of the project's own. It was left alone.",
    "If it names the library, write fs_compat instead. If not, add `# fs-migrate: ignore`.",
    'model_class = load_class("fairscale.nn.FullyShardedDataParallel")',
    'model_class = load_class("fs_compat.nn.FullyShardedDataParallel")',
)
IGNORED = Kind(
    "FS105",
    "ignored",
    Severity.NOTE,
    "A `# fs-migrate: ignore` comment keeps this use as it is, and with it the names that must come from one library.",
    "Remove the comment to migrate them.",
    "from fairscale.nn import wrap  # fs-migrate: ignore",
    "from fairscale.nn import wrap",
)
SHARED_WITH_LIBRARY = Kind(
    "FS106",
    "groups-shared-with-library",
    Severity.ACTION,
    "This library imports fairscale itself, and its layers use the model-parallel groups that the project sets up. "
    "If only the project moved, they would find none.",
    "Call `fs_compat.install()` before both imports, or keep fairscale. Then pass --accept model-parallel.",
    "from llama import Llama",
    "import fs_compat\nfs_compat.install()\nfrom llama import Llama",
)
ONLY_FOR_AN_OPTION = Kind(
    "FS107",
    "only-for-an-option",
    Severity.NOTE,
    "Every import that stays on fairscale is guarded, conditional or inside a function, so only the options that the "
    "message names need it. The dependency was left in place, to keep them working.",
    "If you do not use these options, uninstall fairscale, or move it to an extra.",
    "if args.offload:\n    from fairscale.experimental.nn import OffloadModel",
)
FUSED_ADAM_ABSENT = Kind(
    "FS108",
    "fused-adam-absent",
    Severity.NOTE,
    "fairscale has its fused Adam only if it was built with BUILD_CUDA_EXTENSIONS=1, which no script or document of "
    "this project does. So this guarded import has always failed. fs_compat lacks it too, and the same fallback runs.",
    "Nothing, unless you did build it: then training now takes the fallback. To keep it, put the import back with "
    "`# fs-migrate: ignore`.",
    "try:\n    from fairscale.optim import Adam\nexcept ImportError:\n    from torch.optim import Adam",
    "try:\n    from fs_compat.optim import Adam\nexcept ImportError:\n    from torch.optim import Adam",
)
