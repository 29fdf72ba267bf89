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
    ),
    hazard(
        "a unit frozen after wrapping",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        for p in model[0].parameters():
            p.requires_grad = False
        fit(model)
        """,
    ),
    hazard(
        "weights tied inside one unit",
        """
        net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        net[2].weight = net[0].weight
        fit(FSDP(net))
        """,
    ),
    hazard(
        "an attribute set on a parameter",
        """
        net = mlp()
        net[0].weight.slow = True
        model = FSDP(net, flatten_parameters=False)
        print([getattr(p, "slow", False) for p in model.parameters()])
        """,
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
    ),
    hazard(
        "a unit with no parameters",
        """
        fit(FSDP(nn.Sequential(FSDP(nn.ReLU()), mlp())))
        """,
    ),
    hazard(
        "the model goes where it cannot be followed",
        """
        import operator

        model = FSDP(mlp())
        print([value.sum().item() for value in operator.methodcaller("state_dict")(model).values()])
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
    ),
    hazard(
        "the model looks at its own parameters",
        """
        class Net(nn.Linear):
            def size(self):
                return sum(p.numel() for p in self.parameters())

        print(FSDP(Net(8, 8), flatten_parameters=False).size())
        """,
    ),
    hazard(
        "the module that was wrapped is used afterwards",
        """
        net = mlp()
        model = FSDP(net, flatten_parameters=False)
        train(model, sgd(net.parameters()))
        print([tuple(p.shape) for p in net.parameters()])
        """,
    ),
]


@each(PROGRAMS)
def test_same_before_and_after(bench, program, target):
    bench.check(program, target)
