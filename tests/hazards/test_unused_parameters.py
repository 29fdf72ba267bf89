"""Parameters that get no gradient in a step: fairscale gave them zeros, so they decayed, and FSDP2 gives none."""

from tests.support.legacy_programs import each, hazard, safe

PROGRAMS = [
    hazard(
        "a gate that only picks",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.gate, self.body = nn.Linear(8, 1), mlp()

            def forward(self, x):
                keep = self.gate(x) > 0
                return self.body(x) * keep

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "a router used through argmax",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.router, self.codes = nn.Linear(8, 4), nn.Embedding(4, 8)

            def forward(self, x):
                return self.codes(self.router(x).argmax(-1))

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "a layer behind a no_grad decorator",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = mlp(), mlp()

            @torch.no_grad()
            def features(self, x):
                return self.first(x)

            def forward(self, x):
                return self.second(self.features(x))

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "a head that only fills an attribute",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.probe = mlp(), mlp()

            def forward(self, x):
                self.probed = self.probe(x)
                return self.body(x)

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "a head that is added from outside",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = mlp()

            def forward(self, x):
                return self.body(x)

        net = Net()
        net.add_module("head", nn.Linear(8, 2))
        fit(FSDP(net))
        """,
        "torch",
    ),
    hazard(
        "a child with two outputs of which one is dropped",
        """
        class Pair(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.pooler = mlp(), mlp()

            def forward(self, x):
                hidden = self.body(x)
                outputs = (hidden,) + (self.pooler(hidden),)
                return outputs

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.pair = Pair()

            def forward(self, x):
                return self.pair(x)[0]

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "layers zipped with a shorter list",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([mlp(), mlp()])

            def forward(self, x):
                for layer, scale in zip(self.layers, [0.5]):
                    x = layer(x) * scale
                return x

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "the last of the collected states is not used",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([mlp(), mlp()])

            def forward(self, x):
                states = []
                for layer in self.layers:
                    x = layer(x)
                    states.append(x)
                return states[-2]

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "a loop that runs no times on some steps",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.refine = mlp(), mlp()

            def forward(self, x, rounds=0):
                x = self.body(x)
                for _ in range(rounds):
                    x = self.refine(x)
                return x

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "layer drop",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = mlp(), mlp()
                self.steps = 0

            def forward(self, x):
                self.steps += 1
                x = self.first(x)
                if self.steps % 2:
                    x = self.second(x)
                return x

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "a layer whose output is detached",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = mlp(), mlp()

            def forward(self, x):
                return self.second(self.first(x).detach())

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    hazard(
        "an optional input that is never given",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.types = mlp(), nn.Embedding(2, 8)

            def forward(self, x, types=None):
                if types is not None:
                    x = x + self.types(types)
                return self.body(x)

        fit(FSDP(Net()))
        """,
        "torch",
    ),
    safe(
        "a forward that returns loss and logits",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.Sequential(*[wrap(mlp()) for _ in range(2)])
                self.head = nn.Linear(8, 8)

            def forward(self, x, targets=None):
                logits = self.head(self.blocks(x))
                loss = None if targets is None else nn.functional.mse_loss(logits, targets)
                return logits, loss

        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(Net())
        optimizer = sgd(model.parameters())
        _, loss = model(batch(0), batch(1))
        loss.backward()
        optimizer.step()
        save(model)
        """,
    ),
]


@each(PROGRAMS)
def test_same_before_and_after(bench, program, target):
    bench.check(program, target)
