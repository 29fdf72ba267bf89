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
    "ranks reduced the same tensors. `fully_shard` does so through a switch that older releases of torch lack.",
    "Use torch 2.13 or later, or --target fsdp1.",
    "model = FSDP(net)",
    "fully_shard(net).set_reduce_scatter_unused_params(True)",
)
