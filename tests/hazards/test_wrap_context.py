"""enable_wrap, wrap and auto_wrap: wrap does nothing outside the context, wherever either of them is."""

import torch

from tests.support.legacy_programs import each, hazard, safe

PROGRAMS = [
    safe(
        "wrap inside the context",
        """
        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(nn.Sequential(wrap(mlp()), wrap(mlp())))
        fit(model)
        """,
    ),
    hazard(
        "wrap with no context at all",
        """
        fit(nn.Sequential(wrap(mlp()), wrap(mlp())))
        """,
        "fs_compat FS301",
    ),
    hazard(
        "wrap after the context has ended",
        """
        with enable_wrap(wrapper_cls=FSDP):
            first = wrap(mlp())
        fit(FSDP(nn.Sequential(first, wrap(mlp()), mlp())))
        """,
        "torch",
    ),
    hazard(
        "one builder called inside and outside the context",
        """
        def build():
            return nn.Sequential(wrap(mlp()), mlp())

        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(build())
        fit(model)
        plain = build()
        plain.load_state_dict(model.state_dict())
        print(plain(batch(9)).sum().item(), [tuple(p.shape) for p in plain.parameters()])
        """,
        "torch",
    ),
    hazard(
        "a lazy generator that outlives the context",
        """
        with enable_wrap(wrapper_cls=FSDP):
            blocks = (wrap(mlp()) for _ in range(2))
        fit(FSDP(nn.Sequential(*blocks)))
        """,
        "torch",
    ),
    hazard(
        "a function defined in the context and called after it",
        """
        with enable_wrap(wrapper_cls=FSDP):
            def block():
                return wrap(mlp())
        fit(FSDP(nn.Sequential(block(), block())))
        """,
        "torch",
    ),
    safe(
        "comprehensions and loops at any depth",
        """
        with enable_wrap(wrapper_cls=FSDP, reshard_after_forward=True):
            stages = [wrap(nn.Sequential(*[wrap(mlp()) for _ in range(2)], mlp())) for _ in range(2)]
            for _ in range(2):
                stages.append(wrap(mlp()))
            model = wrap(nn.Sequential(*stages, mlp()))
        fit(model)
        """,
    ),
    safe(
        "wrap in another package",
        """
        from nets.deep import Deep

        with enable_wrap(wrapper_cls=FSDP):
            model = FSDP(Deep())
        fit(model)
        # file: nets/__init__.py
        # file: nets/deep.py
        class Deep(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = wrap(mlp())
                self.second = mlp()

            def forward(self, x):
                return self.second(self.first(x))
        """,
    ),
    hazard(
        "a model found by name shares the context with a script that is held back",
        """
        import importlib

        with enable_wrap(wrapper_cls=FSDP):
            model = FSDP(importlib.import_module("zoo_" + "deep").build())
        fit(model)
        print(model.world_size, len(model.params))
        # file: zoo_deep.py
        def build():
            return nn.Sequential(wrap(mlp()), mlp())
        """,
        "fs_compat FS203 FS301 FS303",
    ),
    safe(
        "a context that depends on a flag",
        """
        def build(shard):
            context = enable_wrap(wrapper_cls=FSDP) if shard else contextlib.nullcontext()
            with context:
                return nn.Sequential(wrap(mlp()), mlp())

        fit(FSDP(build(shard=True)))
        """,
    ),
    safe(
        "a context manager of the project",
        """
        @contextlib.contextmanager
        def sharding():
            with enable_wrap(wrapper_cls=FSDP, reshard_after_forward=False):
                yield

        with sharding():
            model = wrap(nn.Sequential(wrap(mlp()), mlp()))
        fit(model)
        """,
    ),
    hazard(
        "a context entered through an exit stack",
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(enable_wrap(wrapper_cls=FSDP))
            model = wrap(nn.Sequential(wrap(mlp()), mlp()))
        fit(model)
        """,
        "fs_compat FS301",
    ),
    hazard(
        "the context as a decorator",
        """
        @enable_wrap(wrapper_cls=FSDP)
        def build():
            return wrap(nn.Sequential(wrap(mlp()), mlp()))

        fit(build())
        """,
        "fs_compat FS301",
    ),
    safe(
        "one wrap overrides the context",
        """
        with enable_wrap(wrapper_cls=FSDP, reshard_after_forward=False):
            model = wrap(nn.Sequential(wrap(mlp(), reshard_after_forward=True), wrap(mlp()), mlp()))
        fit(model)
        """,
    ),
    hazard(
        "one wrap overrides half of the precision options",
        """
        with enable_wrap(wrapper_cls=FSDP, mixed_precision=True):
            model = wrap(nn.Sequential(wrap(mlp(), fp32_reduce_scatter=True), mlp()))
        fit(model)
        """,
        "fs_compat FS302",
        dtype=torch.float16,
    ),
    hazard(
        "a module carries its own wrapper_config",
        """
        block = mlp()
        block.wrapper_config = {"reshard_after_forward": False}
        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(nn.Sequential(wrap(block), wrap(mlp()), mlp()))
        fit(model)
        """,
        "fs_compat FS301",
    ),
    hazard(
        "a factory as the wrapper class",
        """
        def shard(module, **options):
            return FSDP(checkpoint_wrapper(module), **options)

        with enable_wrap(wrapper_cls=shard, reshard_after_forward=False):
            net = nn.Sequential(wrap(mlp()), mlp())
        fit(FSDP(net))
        """,
        "torch",
    ),
    hazard(
        "DDP as the wrapper class",
        """
        with enable_wrap(wrapper_cls=nn.parallel.DistributedDataParallel):
            model = wrap(mlp())
        fit(model)
        """,
        "torch",
    ),
    hazard(
        "no root above the wrapped modules",
        """
        with enable_wrap(wrapper_cls=FSDP):
            model = nn.Sequential(wrap(mlp()), wrap(mlp()))
        fit(model)
        """,
        "torch",
    ),
    hazard(
        "no root and a layer that nothing shards",
        """
        model = nn.Sequential(FSDP(mlp()), mlp())
        fit(model)
        """,
        "fs_compat FS304",
        "torch",
    ),
    safe(
        "auto_wrap by size",
        """
        policy = partial(default_auto_wrap_policy, min_num_params=100)
        with enable_wrap(wrapper_cls=FSDP, auto_wrap_policy=policy):
            net = auto_wrap(nn.Sequential(mlp(), nn.Linear(8, 8), mlp()))
        fit(FSDP(net))
        """,
    ),
    hazard(
        "auto_wrap by size wraps the root too",
        """
        with enable_wrap(wrapper_cls=FSDP):
            net = nn.Sequential(mlp(), nn.Linear(8, 8), nn.Linear(8, 8))
            model = auto_wrap(net, auto_wrap_policy=partial(default_auto_wrap_policy, min_num_params=100))
        fit(model)
        """,
        "fs_compat FS308",
        "torch",
    ),
    hazard(
        "auto_wrap finds nothing large enough",
        """
        with enable_wrap(wrapper_cls=FSDP):
            model = auto_wrap(nn.Sequential(mlp(), mlp()))
        fit(model)
        """,
        "fs_compat FS308",
        "torch",
    ),
    safe(
        "auto_wrap by class",
        """
        class Block(nn.Sequential):
            pass

        def is_block(module, recurse, unwrapped_params, module_is_root):
            return True if recurse else isinstance(module, Block)

        with enable_wrap(wrapper_cls=FSDP):
            net = auto_wrap(nn.Sequential(Block(mlp()), Block(Block(mlp()), mlp()), mlp()), auto_wrap_policy=is_block)
        fit(FSDP(net))
        """,
    ),
    hazard(
        "a policy that does not look everywhere",
        """
        def policy(module, recurse, unwrapped_params, module_is_root):
            return module_is_root or len(module) == 1

        with enable_wrap(wrapper_cls=FSDP, auto_wrap_policy=policy):
            model = auto_wrap(nn.Sequential(mlp(), mlp()))
        fit(model)
        """,
        "fs_compat FS308",
        "torch",
    ),
    hazard(
        "wrapping in the order of a set",
        """
        net = nn.Sequential(mlp(), mlp(), mlp())
        for name in {"0", "1"}:
            net.add_module(name, FSDP(net.get_submodule(name)))
        fit(FSDP(net))
        """,
        "torch",
        reports="for name in",
    ),
    safe(
        "wrapping in sorted order",
        """
        net = nn.Sequential(mlp(), mlp(), mlp())
        for name in sorted({"0", "1"}):
            net.add_module(name, FSDP(net.get_submodule(name)))
        fit(FSDP(net))
        """,
    ),
    hazard(
        "a dead helper beside working code",
        """
        def never_called(module, options):
            with enable_wrap(options):
                return wrap()

        fit(FSDP(mlp()))
        """,
        "fs_compat",
        reports="enable_wrap(options)",
    ),
]


@each(PROGRAMS)
def test_same_before_and_after(bench, program, target):
    bench.check(program, target)
