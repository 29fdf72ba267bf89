"""FSDP's options, constant or computed, wherever they are kept."""

import torch

from tests.support.legacy_programs import each, hazard, safe

PROGRAMS = [
    safe(
        "a dict built once",
        """
        options = dict(reshard_after_forward=False, bucket_cap_mb=25, process_group=dist.group.WORLD)
        fit(FSDP(nn.Sequential(FSDP(mlp(), **options), mlp()), **options))
        """,
    ),
    hazard(
        "a dict changed later",
        """
        options = {"reshard_after_forward": True}
        first = FSDP(mlp(), **options)
        options["reshard_after_forward"] = False
        fit(FSDP(nn.Sequential(first, FSDP(mlp(), **options), mlp()), **options))
        """,
        "torch",
    ),
    hazard(
        "a dict changed by a function",
        """
        def use_half(options):
            options.update(mixed_precision=True)

        options = {"mixed_precision": False}
        use_half(options)
        fit(FSDP(mlp(), **options))
        """,
        "torch",
        dtype=torch.float16,
    ),
    hazard(
        "a dict that is also read",
        """
        options = {"mixed_precision": False, "flatten_parameters": True}
        print(sorted(options), options["mixed_precision"])
        fit(FSDP(mlp(), **options))
        """,
        "fs_compat FS302",
    ),
    hazard(
        "a dict that another file reads",
        """
        from settings import OPTIONS

        print(OPTIONS["flatten_parameters"])
        from settings import shard
        fit(shard(mlp()))
        # file: settings.py
        OPTIONS = {"flatten_parameters": True}

        def shard(module):
            return FSDP(module, **OPTIONS)
        """,
        "fs_compat FS302",
    ),
    hazard(
        "a dict from a config file",
        """
        import json

        fit(FSDP(mlp(), **json.loads('{"mixed_precision": true}')))
        """,
        "fs_compat FS302",
        dtype=torch.float16,
    ),
    hazard(
        "a dict and a keyword share the precision",
        """
        options = {"mixed_precision": True}
        fit(FSDP(mlp(), fp32_reduce_scatter=True, **options))
        """,
        "fs_compat FS302",
        dtype=torch.float16,
    ),
    hazard(
        "options passed through kwargs",
        """
        def shard(module, **options):
            return FSDP(module, **options)

        fit(shard(nn.Sequential(shard(mlp(), reshard_after_forward=False), shard(mlp()), mlp())))
        """,
        "torch",
    ),
    safe(
        "a partial",
        """
        shard = partial(FSDP, reshard_after_forward=False, flatten_parameters=True)
        fit(shard(nn.Sequential(shard(mlp()), mlp())))
        """,
    ),
    hazard(
        "a partial that a call overrides",
        """
        shard = partial(FSDP, reshard_after_forward=False)
        fit(shard(nn.Sequential(shard(mlp(), reshard_after_forward=True), shard(mlp()), mlp())))
        """,
        "torch",
    ),
    safe(
        "fields of a dataclass",
        """
        @dataclass
        class Config:
            half: bool = False
            reshard: bool = True

        config = Config(half=True)
        inner = FSDP(mlp(), mixed_precision=config.half, reshard_after_forward=config.reshard)
        fit(FSDP(nn.Sequential(inner, mlp()), mixed_precision=config.half, reshard_after_forward=config.reshard))
        """,
        dtype=torch.float16,
    ),
    hazard(
        "a whole dataclass",
        """
        @dataclass
        class Config:
            mixed_precision: bool = False
            reshard_after_forward: bool = False

        fit(FSDP(nn.Sequential(FSDP(mlp(), **asdict(Config())), mlp()), **asdict(Config())))
        """,
        "torch",
    ),
    safe(
        "computed options that are all off",
        """
        args = argparse.Namespace(fp16=False, zero3=False, offload=False, flatten=False)
        options = dict(
            mixed_precision=args.fp16,
            fp32_reduce_scatter=args.fp16,
            reshard_after_forward=args.zero3,
            move_params_to_cpu=args.offload,
            flatten_parameters=args.flatten,
        )
        fit(FSDP(nn.Sequential(FSDP(mlp(), **options), mlp()), **options))
        """,
    ),
    safe(
        "options computed with low precedence",
        """
        stage, fast = int("3"), bool("")
        inner = FSDP(mlp(), reshard_after_forward=stage == 3 or fast, mixed_precision=True if fast else stage < 0)
        fit(FSDP(nn.Sequential(inner, mlp())))
        """,
    ),
    hazard(
        "a number in place of a flag",
        """
        stage = int("3")
        fit(FSDP(nn.Sequential(FSDP(mlp(), reshard_after_forward=stage - 1), mlp())))
        """,
        "torch",
    ),
    hazard(
        "an option whose evaluation has an effect",
        """
        def chosen(name):
            print("asked for", name)
            return True

        fit(FSDP(mlp(), flatten_parameters=chosen("flatten"), bucket_cap_mb=25 * chosen("bucket")))
        """,
        "fs_compat FS302",
    ),
    safe(
        "positional options",
        """
        fit(FSDP(mlp(), dist.group.WORLD))
        """,
    ),
    safe(
        "the module by keyword",
        """
        fit(FSDP(module=nn.Sequential(mlp(), FSDP(module=checkpoint_wrapper(module=mlp())))))
        """,
    ),
    safe(
        "a group of its own",
        """
        group = dist.new_group(list(range(dist.get_world_size())))
        fit(FSDP(mlp(), process_group=group))
        """,
    ),
    hazard(
        "a group that may be None",
        """
        def shard(module, group=None):
            return FSDP(module, process_group=group)

        fit(shard(mlp()))
        """,
        "torch",
    ),
    hazard(
        "an expert in a group of one",
        """
        alone = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
        fit(FSDP(nn.Sequential(FSDP(mlp(), process_group=alone), mlp())))
        """,
        "fs_compat FS302",
        same_savings=False,  # A group of one shards nothing.
    ),
    hazard(
        "flat and unflattened units in one model",
        """
        fit(FSDP(nn.Sequential(FSDP(mlp(), flatten_parameters=False), mlp())))
        """,
        "torch",
        "fs_compat FS302",
    ),
    hazard(
        "a root that reshards",
        """
        fit(FSDP(nn.Sequential(FSDP(mlp()), mlp()), disable_reshard_on_root=False))
        """,
        "fs_compat FS302",
    ),
    hazard(
        "offload on a machine with no GPU",
        """
        fit(FSDP(mlp(), mixed_precision=True, cpu_offload=True))
        """,
        "torch",
        dtype=torch.float16,
    ),
    hazard(
        "a gradient divided beforehand",
        """
        model = FSDP(mlp())
        model.set_gradient_divide_factors(1.0, 1.0, True)
        fit(model)
        """,
        "fs_compat FS201",
    ),
    safe(
        "half precision",
        """
        fit(FSDP(nn.Sequential(FSDP(mlp(), mixed_precision=True), mlp()), mixed_precision=True))
        """,
        dtype=torch.float16,
    ),
    safe(
        "bfloat16 with a full-precision reduce",
        """
        net = nn.Sequential(nn.Embedding(5, 8), mlp())
        model = FSDP(net, mixed_precision=True, compute_dtype=torch.bfloat16, fp32_reduce_scatter=True)
        optimizer = sgd(model.parameters())
        output = model(torch.arange(5))
        output.float().pow(2).mean().backward()
        optimizer.step()
        print(output.dtype)
        save(model)
        """,
        dtype=torch.bfloat16,
    ),
    hazard(
        "a compute dtype that does not count without mixed precision",
        """
        half = bool("")
        fit(FSDP(mlp(), mixed_precision=half, compute_dtype=torch.bfloat16 if half else None))
        """,
        "torch",
    ),
    hazard(
        "float32 inputs to an inner unit",
        """
        class Scaled(nn.Linear):
            def forward(self, x, scale):
                print(scale.dtype)
                return super().forward(x) * scale.to(x.dtype)

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = mlp()
                self.scaled = FSDP(Scaled(8, 8), mixed_precision=True)

            def forward(self, x):
                return self.scaled(self.first(x), torch.ones(8))

        fit(FSDP(Net(), mixed_precision=True))
        """,
        "torch",
        dtype=torch.float16,
    ),
    hazard(
        "a trained module before the root",
        """
        fit(nn.Sequential(mlp(), FSDP(mlp(), mixed_precision=True)))
        """,
        "fs_compat FS304",
        "torch",
        dtype=torch.float16,
    ),
    hazard(
        "a trained module called before the root",
        """
        stem, model = mlp(), FSDP(mlp(), mixed_precision=True)
        model(stem(batch(0))).float().sum().backward()
        print(stem[0].weight.grad is None)
        """,
        "torch",
        dtype=torch.float16,
    ),
    hazard(
        "a float buffer under mixed precision",
        """
        class Shifted(nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
                self.register_buffer("shift", torch.linspace(0, 1, 8))

            def forward(self, x):
                return super().forward(x + self.shift)

        fit(FSDP(Shifted(), mixed_precision=True))
        """,
        "torch",
        dtype=torch.float16,
    ),
    hazard(
        "BatchNorm under mixed precision",
        """
        fit(FSDP(nn.Sequential(mlp(), nn.BatchNorm1d(8, eps=0.1)), mixed_precision=True))
        """,
        "torch",
        dtype=torch.float16,
    ),
    safe(
        "BatchNorm in full precision",
        """
        fit(FSDP(nn.Sequential(mlp(), nn.BatchNorm1d(8))))
        """,
    ),
    hazard(
        "a dataclass input is not cast",
        """
        @dataclass
        class Batch:
            x: torch.Tensor

        class Net(nn.Linear):
            def forward(self, inputs):
                print(inputs.x.dtype)
                return super().forward(inputs.x.half())

        FSDP(Net(8, 8), mixed_precision=True)(Batch(batch(0)))
        """,
        "torch",
        dtype=torch.float16,
    ),
    hazard(
        "an inner unit gets a scaled integer mask",
        """
        class Block(nn.Linear):
            def forward(self, x, mask):
                return super().forward(x) + (mask / 1e6).to(x.dtype)

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = mlp()
                self.block = FSDP(Block(8, 8), mixed_precision=True)

            def forward(self, x):
                return self.block(self.first(x), (x > 0) * -1e6)

        fit(FSDP(Net(), mixed_precision=True))
        """,
        "torch",
        dtype=torch.float16,
    ),
    hazard(
        "a learned prompt before the root under mixed precision",
        """
        model, prompt = FSDP(mlp(), mixed_precision=True), nn.Parameter(torch.ones(8))
        model(batch(0) + prompt).float().sum().backward()
        print(prompt.grad is None)
        """,
        "torch",
        dtype=torch.float16,
    ),
]


@each(PROGRAMS)
def test_same_before_and_after(bench, program, target):
    bench.check(program, target)
