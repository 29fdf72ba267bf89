"""What a sharded model is made of, and where it goes."""

from tests.support.legacy_programs import each, hazard, safe

PROGRAMS = [
    hazard(
        "a layer that is never used",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.pooler = mlp(), mlp()

            def forward(self, x):
                return self.body(x)

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "an output that the loss ignores",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.left, self.right = mlp(), mlp()

            def forward(self, x):
                return self.left(x), self.right(x)

        model = FSDP(Net())
        optimizer = sgd(model.parameters())
        model(batch(0))[0].sum().backward()
        optimizer.step()
        save(model)
        """,
        "torch",
    ),
    hazard(
        "ranks take different branches",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = nn.ModuleList([mlp(), mlp()])

            def forward(self, x):
                return self.heads[dist.get_rank() % 2](x)

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "a scalar parameter",
        """
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
                self.temperature = nn.Parameter(torch.ones([]) * 0.7)

            def forward(self, x):
                return super().forward(x) * self.temperature

        fit(FSDP(Net()))
        """,
        "fs_compat FS308",
    ),
    safe(
        "a parameter of one element",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = mlp()
                self.temperature = nn.Parameter(torch.ones(1))

            def forward(self, x):
                return self.body(x) * self.temperature

        fit(FSDP(Net()))
        """,
    ),
    hazard(
        "a frozen layer",
        """
        net = nn.Sequential(mlp(), mlp())
        net[0].requires_grad_(False)
        model = FSDP(net, flatten_parameters=False)
        train(model, sgd(model.parameters()))
        """,
        "torch",
    ),
    hazard(
        "a unit frozen after wrapping",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        for p in model[0].parameters():
            p.requires_grad = False
        fit(model)
        """,
        "torch",
    ),
    hazard(
        "weights tied inside one unit",
        """
        net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        net[2].weight = net[0].weight
        model = FSDP(net)
        train(model, sgd(model.parameters()))
        print(sorted((name, value.sum().item()) for name, value in model.state_dict().items()))
        """,
        "torch",
    ),
    hazard(
        "an attribute set on a parameter",
        """
        net = mlp()
        net[0].weight.slow = True
        model = FSDP(net, flatten_parameters=False)
        print([getattr(p, "slow", False) for p in model.parameters()])
        """,
        "fs_compat FS304",
    ),
    hazard(
        "an output in a plain object",
        """
        class Output:
            def __init__(self, value):
                self.value = value

        class Net(nn.Linear):
            def forward(self, x):
                return Output(super().forward(x))

        model = FSDP(Net(8, 8))
        with torch.no_grad():
            print(model(batch(0)).value.sum().item())
        """,
        "fs_compat FS308",
    ),
    hazard(
        "a unit with no parameters",
        """
        fit(FSDP(nn.Sequential(FSDP(nn.ReLU()), mlp())))
        """,
        "torch",
        same_savings=False,  # There is nothing to shard in it.
    ),
    hazard(
        "the model goes where it cannot be followed",
        """
        import operator

        model = FSDP(mlp())
        print([value.sum().item() for value in operator.methodcaller("state_dict")(model).values()])
        """,
        "fs_compat FS202",
    ),
    safe(
        "the class comes from a registry",
        """
        MODELS = {}

        def register(name):
            def enter(cls):
                MODELS[name] = cls
                return cls

            return enter

        @register("small")
        class Small(nn.Linear):
            pass

        fit(FSDP(MODELS["sm" + "all"](8, 8)))
        """,
    ),
    hazard(
        "the model is kept in a registry",
        """
        import registry

        registry.MODELS["main"] = FSDP(mlp())
        registry.describe()
        # file: registry.py
        MODELS = {}

        def describe():
            for model in MODELS.values():
                print([value.sum().item() for value in model.state_dict().values()])
        """,
        "torch",
    ),
    hazard(
        "the model looks at its own parameters",
        """
        class Net(nn.Linear):
            def size(self):
                return sum(p.numel() for p in self.parameters())

        torch.save(FSDP(Net(8, 8), flatten_parameters=False).size(), f"size{dist.get_rank()}.pt")
        """,
        "fs_compat FS303 FS304",
    ),
    hazard(
        "the module that was wrapped is used afterwards",
        """
        net = mlp()
        model = FSDP(net, flatten_parameters=False)
        train(model, sgd(net.parameters()))
        print([tuple(p.shape) for p in net.parameters()])
        """,
        "fs_compat FS303 FS304 FS305",
    ),
    hazard(
        "the class name of a unit",
        """
        class Block(nn.Linear):
            def forward(self, x):
                print(self.__class__.__name__, type(self) is Block)
                return super().forward(x)

        fit(FSDP(Block(8, 8)))
        """,
        "fs_compat FS303",
        "torch",
    ),
    hazard(
        "a load hook that renames old keys",
        """
        class Block(nn.Linear):
            def _load_from_state_dict(self, state_dict, prefix, *args):
                state_dict[prefix + "weight"] = state_dict.pop(prefix + "kernel")
                super()._load_from_state_dict(state_dict, prefix, *args)

        model = FSDP(nn.Sequential(Block(8, 8, bias=False)), flatten_parameters=False)
        model.load_state_dict({"0.kernel": torch.eye(8)})
        fit(model)
        """,
        "fs_compat FS308",
    ),
    hazard(
        "a constructor applies an initialiser to its units",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.block = wrap(mlp())
                self.head = nn.Linear(8, 8)
                self.apply(self.initialise)

            def initialise(self, module):
                if isinstance(module, nn.Linear):
                    module.weight.data.normal_(std=0.3)

            def forward(self, x):
                return self.head(self.block(x))

        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(Net())
        fit(model)
        """,
        "fs_compat FS303 FS304",
    ),
    hazard(
        "layers of a unit chosen by isinstance in the forward",
        """
        class Special(nn.Linear):
            pass

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([wrap(Special(8, 8)), nn.Linear(8, 8)])

            def forward(self, x):
                for layer in self.layers:
                    x = layer(x) * (2 if isinstance(layer, Special) else 1)
                return x

        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(Net())
        fit(model)
        """,
        "fs_compat FS303",
        "torch",
    ),
    safe(
        "a tied language model head",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed = nn.Linear(8, 8, bias=False)
                self.block = wrap(mlp())
                self.head = nn.Linear(8, 8, bias=False)
                self.head.weight = self.embed.weight

            def forward(self, x):
                return self.head(self.block(self.embed(x)))

        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(Net())
        train(model, sgd(model.parameters()))
        """,
    ),
    safe(
        "torch's transformer layers",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                layers = [nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0) for _ in range(2)]
                self.layers = nn.ModuleList(wrap(checkpoint_wrapper(layer)) for layer in layers)
                self.head = nn.Linear(8, 8)

            def forward(self, x):
                for layer in self.layers:
                    x = layer(x)
                return self.head(x)

        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(Net())
        fit(model)
        """,
    ),
]


@each(PROGRAMS)
def test_same_before_and_after(bench, program, target):
    bench.check(program, target)
