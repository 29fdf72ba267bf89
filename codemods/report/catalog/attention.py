"""FS401 to FS499: things to know or to fix, wherever the code went."""

from codemods.report.findings import Kind, Severity

ONE_RANK_ONLY = Kind(
    "FS401",
    "collective-on-one-rank",
    Severity.ACTION,
    "A sharded model's forward, `state_dict()` and the like gather from every rank. If only one rank makes the call, "
    "the job hangs, on fairscale and on torch alike.",
    "Make the call on every rank, and let one rank use the result.",
    "if rank == 0:\n    torch.save(model.state_dict(), path)",
    "state_dict = model.state_dict()\nif rank == 0:\n    torch.save(state_dict, path)",
)
SET_ORDER = Kind(
    "FS402",
    "wrapped-in-set-order",
    Severity.ACTION,
    "A set of strings has another order in each process. Ranks that wrap nested modules in different orders build "
    "different units, and then hang or mix up their weights.",
    "Loop in a fixed order, children before their parents.",
    "for name in names:",
    "for name in sorted(names, reverse=True):",
)
NEVER_WORKED = Kind(
    "FS403",
    "never-worked",
    Severity.ACTION,
    "This call raised on fairscale too, so there is nothing to translate. It was left alone, and if nothing calls its "
    "function, the import now stands inside that function.",
    "Fix the call or delete it.",
    "with enable_wrap(options):",
    "with enable_wrap(wrapper_cls=FSDP, **options):",
)
OLD_SHARD_FILES = Kind(
    "FS404",
    "old-per-rank-files",
    Severity.ACTION,
    "This state is now keyed by parameter name, in torch's format. Per-rank files that fairscale wrote are refused "
    "when loaded. Files with a full model state dict load as before.",
    "To resume a run that fairscale saved, convert its files with `fs-migrate convert`.",
    "checkpoint-rank0.pt checkpoint-rank1.pt",
    "fs-migrate convert checkpoint-rank*.pt -o checkpoint.pt",
)
COPIED_CHECKPOINT = Kind(
    "FS405",
    "copy-of-checkpointed-module",
    Severity.ACTION,
    "On fairscale, a deep copy of a checkpointed module went on running the original's weights. The copy now runs its "
    "own, as was surely meant, so results that depend on it will differ.",
    "Expect the change: a moving average now takes effect, and copied layers are no longer shared.",
    "average = copy.deepcopy(model)  # ran the weights of `model`",
    "average = copy.deepcopy(model)  # runs its own",
)
SHARD_SAVED_ALONE = Kind(
    "FS406",
    "shard-saved-on-one-rank",
    Severity.ACTION,
    "This gives only the calling rank's shard. If one rank saves it, the other ranks' state is lost.",
    "Save one file per rank, or gather the state first.",
    "if rank == 0:\n    torch.save(optimizer.state_dict(), path)",
    "state = model.gather_full_optim_state_dict(optimizer)\nif rank == 0:\n    torch.save(state, path)",
)
NEVER_TRAINED = Kind(
    "FS407",
    "block-that-never-trained",
    Severity.ACTION,
    "Inside a flattened unit, fairscale could not see a checkpointed block's parameters. If its input needed no "
    "gradient either, it cut the block off, and the block never trained. It trains now, so results will differ.",
    "Expect the change, or freeze the block to keep the old results.",
    "FSDP(nn.Sequential(checkpoint_wrapper(stem), head))  # stem never trained",
    "fully_shard(nn.Sequential(checkpoint_wrapper(stem), head))  # stem trains",
)
MODULE_NOT_PACKAGED = Kind(
    "FS408",
    "helper-module-not-packaged",
    Severity.ACTION,
    "The project lists its top-level modules one by one, so an install would lack the new module of helpers.",
    "Add the module to the list.",
    'py_modules=["model", "train"]',
    'py_modules=["model", "train", "_torch_helpers"]',
)
SEED_BY_RANK = Kind(
    "FS451",
    "seed-differs-by-rank",
    Severity.NOTE,
    "Each rank keeps its shard of its own random start. torch cuts the shards elsewhere, so the start is as random as "
    "before, but not the same. Runs that load weights are not affected.",
    "To repeat an old run exactly, load its starting weights. Seeding all ranks alike while building avoids this.",
    "torch.manual_seed(rank)\nmodel = FSDP(Net())",
    "torch.manual_seed(0)\nmodel = FSDP(Net())\ntorch.manual_seed(rank)",
)
PARAMETER_COUNT = Kind(
    "FS452",
    "printed-parameter-count",
    Severity.NOTE,
    "This printed the padded size of one rank's shards. `fully_shard` gives the whole size, and FSDP1 no padding.",
    "Nothing, unless a tool reads the number.",
    "print(sum(p.numel() for p in model.parameters()))",
    "print(sum(p.to_local().numel() for p in model.parameters()))",
)
CURRENT_DEVICE = Kind(
    "FS453",
    "current-device",
    Severity.NOTE,
    "fairscale computed on the parameters' GPU. `fully_shard` computes on the current one, which is never set here.",
    "Call `torch.cuda.set_device` on each rank before building the model.",
    'net = Net().to(f"cuda:{rank}")',
    "torch.cuda.set_device(rank)\nnet = Net().cuda()",
)
OFFLOADED_ACCUMULATION = Kind(
    "FS454",
    "accumulation-with-offload",
    Severity.NOTE,
    "With parameters offloaded from a GPU, each backward on fairscale overwrote the gradients of the last one. "
    "`fully_shard` adds them up.",
    "Nothing, unless you call backward several times per step outside `no_sync`: then every batch now counts.",
    "FSDP(net, move_params_to_cpu=True)",
    "fully_shard(net, offload_policy=CPUOffloadPolicy())",
)
ALWAYS_SYNCS = Kind(
    "FS455",
    "no-sync-dropped",
    Severity.NOTE,
    "`zero_grad` does not clear what `fully_shard` accumulates without syncing, and here it may come before the next "
    "step. So every backward now reduces its gradients: the same numbers, with more traffic and less memory.",
    "If the traffic matters, call `model.set_requires_gradient_sync` so that a syncing backward precedes `zero_grad`.",
    "with model.no_sync():",
    "with nullcontext():",
)
NEEDS_NEWER_TORCH = Kind(
    "FS456",
    "needs-newer-torch",
    Severity.NOTE,
    "A step may leave some parameters unused. fairscale gave them zero gradients, so that they still decayed and all "
    "ranks reduced the same tensors. `fully_shard` does so through a switch that torch has had since 2.13. "
    "Units that are not flat need only 2.9: before it, `fully_shard` sums gradients over gloo instead of averaging.",
    "Use that torch or a later one, or --target fsdp1.",
    "model = FSDP(net)",
    "fully_shard(net).set_reduce_scatter_unused_params(True)",
)
HELPER_MODULE = Kind(
    "FS457",
    "helper-module",
    Severity.NOTE,
    "Where torch has no single call with fairscale's meaning, a package gets one module of helpers on plain torch. "
    "It holds only what the package uses.",
    "Commit it with the rest.",
    "from fairscale.nn import checkpoint_wrapper",
    "from ._torch_helpers import checkpoint_wrapper",
)
CHECKPOINT_FAULTS_MENDED = Kind(
    "FS458",
    "checkpoint-faults-mended",
    Severity.NOTE,
    "The helper has fairscale's meaning, without its faults. There, a deep copy ran the original's weights, and "
    "bfloat16 autocast was recomputed in float16. BatchNorm's statistics stood still without gradients or in nested "
    "checkpoints, and moved twice if the layer was itself wrapped or was added later. And a module with no trainable "
    "weights in sight, such as part of a flattened unit, stopped the gradient if it offloaded from a GPU or no plain "
    "argument needed one.",
    "Results can change for a checkpointed module that is deep-copied, runs under bfloat16 or CPU autocast, holds "
    "BatchNorm, or has no trainable weights of its own. Run `fs-migrate verify` to see whether they do.",
    "average = AveragedModel(model)  # ran the weights of `model`",
    "average = AveragedModel(model)  # runs its own",
)
MAY_COPY_CHECKPOINT = Kind(
    "FS459",
    "may-copy-checkpointed-module",
    Severity.NOTE,
    "This copy is made in code that imports a checkpointed module. On fairscale, a deep copy of one went on running "
    "the original's weights. It now runs its own.",
    "If it copies such a module, expect other results: a moving average or a momentum encoder now takes effect.",
    "self.encoder_m = deepcopy(self.encoder)  # ran the weights of `encoder`",
    "self.encoder_m = deepcopy(self.encoder)  # runs its own",
)
CHECKPOINT_ON_COMPAT = Kind(
    "FS460",
    "checkpointing-from-fs-compat",
    Severity.NOTE,
    "fs_compat's checkpointing is non-reentrant. The helper on plain torch is reentrant, as fairscale's was, so it "
    "could change what this code does.",
    "To go to plain torch, import it from fairscale again and rerun fs-migrate. Check that with verify --against.",
    "from fs_compat.nn import checkpoint_wrapper",
    "from fairscale.nn import checkpoint_wrapper",
)
INITIALIZED_ELSEWHERE = Kind(
    "FS461",
    "model-parallel-initialized-elsewhere",
    Severity.NOTE,
    "The helpers keep their own model-parallel groups. This project only creates them, or only uses them, so other "
    "code shared them through fairscale. With a process group, layers raise until their own copy's groups exist.",
    "Import `initialize_model_parallel` from where the layers come from, in all code that calls it.",
    "from fairscale.nn.model_parallel import initialize_model_parallel",
    "from llama._torch_helpers import initialize_model_parallel",
)
FAIRSCALE_ADVISED = Kind(
    "FS462",
    "text-asks-for-fairscale",
    Severity.NOTE,
    "This message tells users to install fairscale, but the import that it guards is now one of fs_compat.",
    "Name fs-compat in the message.",
    'raise ImportError("Please install fairscale")',
    'raise ImportError("Please install fs-compat")',
)
SHARED_GRADIENT = Kind(
    "FS463",
    "gradient-summed-in-place",
    Severity.NOTE,
    "fairscale summed this gradient over the ranks in place. If the result was added straight to another tensor, "
    "autograd gave both the same gradient, and that tensor's was summed too. The helper sums a copy.",
    "Nothing, unless the result is added straight to another tensor: then expect other, and right, gradients.",
    "total = other + copy_to_model_parallel_region(x)  # other's gradient was summed too",
    "total = other + copy_to_model_parallel_region(x)  # only x's is",
)
INPUTS_ROUNDED_ONCE = Kind(
    "FS464",
    "inputs-rounded-once",
    Severity.NOTE,
    "fairscale cast the root's float32 inputs to float16, whatever the compute dtype, and autocast then rounded them "
    "again. They now go straight to the compute dtype, so their last bit can differ, and large ones do not overflow.",
    "Nothing, unless you must repeat an old run bit for bit: then cast the inputs to float16 yourself.",
    "model(x)  # x.half(), and then bfloat16",
    "model(x)  # x.bfloat16()",
)
OPTIMIZER_BY_NAME = Kind(
    "FS465",
    "optimizer-named-at-run-time",
    Severity.NOTE,
    "Most of torch's optimizers treat each element by itself, and train as before. Adafactor, LBFGS and Muon look at "
    "shapes or norms: they saw flat shards on fairscale, and see whole parameters now.",
    "If you use one of those three, expect other results, or use --target compat.",
    'parser.add_argument("--optimizer")',
    'parser.add_argument("--optimizer", choices=["SGD", "AdamW"])',
)
NAMES_OF_KEYS = Kind(
    "FS466",
    "names-of-missing-keys",
    Severity.NOTE,
    "fairscale put the names of its wrappers into the missing and unexpected keys that a load returns. They now have "
    "the model's own names.",
    "Nothing, unless the code looks for `_fpw_module` or `_fsdp_wrapped_module` in them.",
    '["_fpw_module.head.weight"]',
    '["head.weight"]',
)
PIPE_FAULTS_MENDED = Kind(
    "FS467",
    "pipe-faults-mended",
    Severity.NOTE,
    "fs_compat's Pipe has fairscale's meaning, without its faults. There, BatchNorm's running statistics moved again "
    "when a micro-batch was recomputed, and an autocast around the Pipe did not reach its partitions.",
    "Results can change for a Pipe that holds BatchNorm or runs under autocast. It warns once if they do.",
    'with torch.autocast("cuda"):\n    pipe(batch)  # ran in float32',
    'with torch.autocast("cuda"):\n    pipe(batch)  # runs in float16',
)
ADASCALE_FAULTS_MENDED = Kind(
    "FS468",
    "adascale-faults-mended",
    Severity.NOTE,
    "fs_compat's AdaScale has fairscale's meaning, without its faults. There, a learning rate that was set after "
    "`load_state_dict` was ignored, one overflow made the gain NaN for good, and a rank with sharded gradients took "
    "its shard for the whole.",
    "Results can change for a run that resumes, overflows or shards its gradients. It warns once if they do.",
    "optimizer.load_state_dict(saved)\nscheduler.step()  # had no effect",
    "optimizer.load_state_dict(saved)\nscheduler.step()  # sets the rate",
)
