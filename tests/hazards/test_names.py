"""Finding fairscale's names and following its objects across functions and files."""

from tests.support.legacy_programs import each, hazard, safe

PROGRAMS = [
    safe(
        "module aliases and attribute chains",
        """
        # complete
        import fairscale
        import fairscale.nn.checkpoint.checkpoint_activations as activations
        import torch
        from fairscale import nn as fnn

        inner = fnn.FullyShardedDataParallel(activations.checkpoint_wrapper(torch.nn.Linear(4, 4)))
        model = fairscale.nn.data_parallel.FullyShardedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), inner))
        print(model(torch.ones(4)).sum().item(), model.state_dict()["1.bias"].sum().item())
        """,
    ),
    safe(
        "two aliases and an assignment",
        """
        from fairscale.nn.data_parallel import FullyShardedDataParallel as ShardedDDP

        Sharded = ShardedDDP
        fit(Sharded(nn.Sequential(FSDP(mlp()), ShardedDDP(mlp()), mlp())))
        """,
    ),
    safe(
        "a re-export",
        """
        from toolkit import Sharded, recompute

        fit(Sharded(nn.Sequential(mlp(), Sharded(recompute(mlp())))))
        # file: toolkit/__init__.py
        from .parallel import Sharded, recompute

        __all__ = ["Sharded", "recompute"]
        # file: toolkit/parallel.py
        from fairscale.nn import FullyShardedDataParallel as Sharded, checkpoint_wrapper as recompute
        """,
    ),
    safe(
        "a star import of a helper module",
        """
        # complete
        from common import *

        model = FSDP(nn.Sequential(mlp(), shard(mlp())), reshard_after_forward=False)
        fit(model)
        print(len(model.state_dict()), model.state_dict()["0.0.bias"].sum().item())
        # file: common.py
        def shard(module):
            return FSDP(checkpoint_wrapper(module))

        def demo():
            fit(shard(mlp()))
        """,
    ),
    hazard(
        "a star import of fairscale",
        """
        # complete
        import torch
        from fairscale.nn.checkpoint.checkpoint_activations import *
        from fairscale.nn.data_parallel.fully_sharded_data_parallel import *

        model = FullyShardedDataParallel(checkpoint_wrapper(torch.nn.Linear(4, 4)))
        print(model.state_dict()["weight"].sum().item())
        """,
        "torch",
    ),
    safe(
        "imports inside a function and an if",
        """
        def build(shard):
            net = mlp()
            if shard:
                from fairscale.nn import FullyShardedDataParallel as FSDP

                net = FSDP(net)
            return net

        fit(build(shard=True))
        """,
    ),
    safe(
        "sharding that a flag turns off",
        """
        def build(shard):
            return FSDP(mlp()) if shard else mlp()

        model = build(shard=bool(""))
        model.load_state_dict(mlp().state_dict())
        fit(model)
        """,
    ),
    hazard(
        "FSDP or DDP by a flag",
        """
        def build(shard):
            return FSDP(mlp()) if shard else nn.parallel.DistributedDataParallel(mlp())

        model = build(shard=bool(""))
        optimizer = sgd(model.parameters())
        with model.no_sync():
            model(batch(0)).sum().backward()
        train(model, optimizer)
        print(list(model.module.state_dict()))
        save(model)
        """,
        "fs_compat FS303",
    ),
    hazard(
        "the class chosen by a flag",
        """
        wrapper = FSDP if bool("yes") else nn.parallel.DistributedDataParallel
        fit(wrapper(mlp()))
        """,
        "fs_compat FS202 FS303 FS304 FS305",
    ),
    hazard(
        "the class kept in a table",
        """
        WRAPPERS = {"fairscale": FSDP, "ddp": nn.parallel.DistributedDataParallel}
        print(list(WRAPPERS))
        fit(WRAPPERS["fairscale"](mlp()))
        """,
        "torch",
    ),
    safe(
        "an availability flag",
        """
        try:
            from fairscale.nn import FullyShardedDataParallel as FSDP

            HAS_FAIRSCALE = True
        except ImportError:
            HAS_FAIRSCALE = False

        print(HAS_FAIRSCALE)
        fit(FSDP(mlp()) if HAS_FAIRSCALE else mlp())
        """,
    ),
    safe(
        "a flag set by a bare import",
        """
        try:
            import fairscale

            HAS_FAIRSCALE = True
        except ImportError:
            HAS_FAIRSCALE = False

        print(HAS_FAIRSCALE)
        if HAS_FAIRSCALE:
            from fairscale.nn import checkpoint_wrapper
        fit(checkpoint_wrapper(mlp()))
        """,
    ),
    safe(
        "None in place of a missing import",
        """
        try:
            from fairscale.nn import checkpoint_wrapper
        except ImportError:
            checkpoint_wrapper = None

        fit(mlp() if checkpoint_wrapper is None else checkpoint_wrapper(mlp()))
        """,
    ),
    safe(
        "an import whose error is swallowed",
        """
        try:
            from fairscale.nn import FullyShardedDataParallel as FSDP, checkpoint_wrapper
        except:
            pass

        fit(FSDP(nn.Sequential(mlp(), FSDP(checkpoint_wrapper(mlp(), offload_to_cpu=True)))))
        """,
    ),
    hazard(
        "a fallback function for a missing import",
        """
        try:
            from fairscale.nn import checkpoint_wrapper, wrap
        except ImportError:
            def checkpoint_wrapper(module, **options):
                return module

            wrap = checkpoint_wrapper

        with enable_wrap(wrapper_cls=FSDP):
            fit(wrap(nn.Sequential(wrap(checkpoint_wrapper(mlp(), offload_to_cpu=True)), mlp())))
        """,
        "torch",
    ),
    hazard(
        "a probe with find_spec",
        """
        from importlib.util import find_spec

        model = mlp()
        if find_spec("fairscale") is not None:
            model = FSDP(model)
        fit(model)
        """,
        "torch",
    ),
    hazard(
        "a version comparison",
        """
        import fairscale

        fit(FSDP(mlp()) if fairscale.__version__ >= "0.4.0" else mlp())
        """,
        "fs_compat",
    ),
    safe(
        "shadowed names",
        """
        def describe(text, wrap, FSDP=str.upper):
            checkpoint_wrapper = str.split
            return wrap(checkpoint_wrapper(FSDP(text)))

        print(describe("a b", tuple))
        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(checkpoint_wrapper(mlp()))
        fit(model)
        """,
    ),
    hazard(
        "the project already uses torch's names",
        """
        def fully_shard(module):
            return FSDP(module, mixed_precision=False)

        def get_model_state_dict(model):
            return {"model": model.state_dict()}

        StateDictOptions = offload_wrapper = ShardingStrategy = "taken"
        model = fully_shard(nn.Sequential(mlp(), fully_shard(checkpoint_wrapper(mlp(), offload_to_cpu=True))))
        fit(model)
        print(get_model_state_dict(model)["model"]["0.0.bias"].sum().item(), StateDictOptions, offload_wrapper)
        """,
        "torch",
    ),
    hazard(
        "torch's wrapper beside fairscale's",
        """
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper as torch_wrapper

        fit(nn.Sequential(mlp(), torch_wrapper(mlp()), checkpoint_wrapper(mlp())))
        """,
        "torch",
    ),
    safe(
        "a helper that wraps and returns a tuple",
        """
        from building import prepare
        from saving import export

        model, optimizer = prepare(mlp())
        train(model, optimizer)
        export(network=model)
        # file: building.py
        def prepare(net):
            net = FSDP(net)
            return net, sgd(net.parameters())
        # file: saving.py
        def export(*, network):
            print([value.sum().item() for value in network.state_dict().values()])
        """,
    ),
    safe(
        "a model in an attribute that a base class uses",
        """
        class Base:
            def report(self):
                print([value.sum().item() for value in self.network.state_dict().values()])

        class Runner(Base):
            def __init__(self, net):
                self._model = FSDP(net)

            @property
            def network(self):
                return self._model

        Runner(mlp()).report()
        """,
    ),
    hazard(
        "a model in a dataclass and a closure",
        """
        @dataclass
        class State:
            model: nn.Module

        def reporter(state):
            return lambda: [value.sum().item() for value in state.model.state_dict().values()]

        print(reporter(State(FSDP(mlp())))())
        """,
        "torch",
    ),
    hazard(
        "a model in a global",
        """
        MODEL = None

        def build():
            global MODEL
            MODEL = FSDP(mlp())

        def report():
            print([value.sum().item() for value in MODEL.state_dict().values()])

        build()
        report()
        """,
        "torch",
    ),
    hazard(
        "a model passed to callbacks",
        """
        class Saver:
            def on_end(self, model):
                print([value.sum().item() for value in model.state_dict().values()])

        def fire(callbacks, event, *args):
            for callback in callbacks:
                getattr(callback, event)(*args)

        fire([Saver()], "on_end", FSDP(mlp()))
        """,
        "torch",
    ),
    hazard(
        "a model passed through a decorator",
        """
        def logged(function):
            def inner(*args, **kwargs):
                print(function.__name__)
                return function(*args, **kwargs)

            return inner

        @logged
        def report(model):
            print([value.sum().item() for value in model.state_dict().values()])

        report(FSDP(mlp()))
        """,
        "torch",
    ),
    safe(
        "one name for the model before and after wrapping",
        """
        model = mlp()
        model.load_state_dict(mlp().state_dict())
        print(sum(p.numel() for p in model.parameters()), len(model.state_dict()))
        model = FSDP(model)
        fit(model)
        """,
    ),
    safe(
        "the class in annotations",
        """
        def build() -> FSDP:
            return FSDP(mlp())

        def run(model: FSDP | None) -> None:
            fit(model)

        run(build())
        """,
    ),
]


@each(PROGRAMS)
def test_same_before_and_after(bench, program, target):
    bench.check(program, target)
