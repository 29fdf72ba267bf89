"""What a checkpointed module does besides returning its result, and what can be seen of it from outside."""

import pytest

from tests.support.legacy_programs import safe

PROGRAMS = [
    safe(
        "a running mean changed through another name",
        """
        class Block(nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
                self.register_buffer("mean", torch.zeros(8))

            def forward(self, x):
                output = super().forward(x)
                mean = self.mean
                mean.lerp_(output.detach().mean(0), 0.1)
                return output

        fit(nn.Sequential(mlp(), checkpoint_wrapper(Block())))
        """,
    ),
    safe(
        "a custom norm that uses a helper",
        """
        def update(buffer, value):
            buffer.mul_(0.9).add_(0.1 * value.detach())

        class Block(nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
                self.register_buffer("mean", torch.zeros(8))

            def forward(self, x):
                output = super().forward(x)
                update(self.mean, output.mean(0))
                return output

        fit(nn.Sequential(mlp(), checkpoint_wrapper(Block())))
        """,
    ),
    safe(
        "a generator of its own in a checkpoint",
        """
        class Block(nn.Linear):
            generator = torch.Generator().manual_seed(0)

            def forward(self, x):
                return super().forward(x) + torch.randn(8, generator=self.generator)

        fit(nn.Sequential(mlp(), checkpoint_wrapper(Block(8, 8))))
        """,
    ),
    safe(
        "a cache dict filled by a checkpointed forward",
        """
        class Block(nn.Linear):
            def forward(self, x, cache):
                if "past" in cache:
                    x = x + cache["past"]
                cache["past"] = x.detach()
                return super().forward(x)

        block = checkpoint_wrapper(Block(8, 8))
        block(batch(0), {}).sum().backward()
        print(block.weight.grad.sum().item())
        """,
    ),
    safe(
        "a checkpointed module uses Python's random numbers",
        """
        import random

        class Block(nn.Linear):
            def forward(self, x):
                return super().forward(x) + random.random()

        random.seed(0)
        fit(nn.Sequential(mlp(), checkpoint_wrapper(Block(8, 8))))
        """,
    ),
    safe(
        "spectral norm in a checkpoint",
        """
        fit(nn.Sequential(mlp(), checkpoint_wrapper(nn.utils.spectral_norm(nn.Linear(8, 8)))))
        """,
    ),
    safe(
        "a checkpointed module's method",
        """
        class Block(nn.Linear):
            def twice(self, x):
                return self(self(x))

        block = checkpoint_wrapper(Block(8, 8))
        block.twice(batch(0)).sum().backward()
        print(block.weight.grad.sum().item())
        """,
    ),
    safe(
        "the keys that a lenient load misses",
        """
        net = nn.Sequential(checkpoint_wrapper(mlp()))
        print(net.load_state_dict({}, strict=False).missing_keys)
        """,
    ),
    safe(
        "a checkpointed module in eval mode before wrapping",
        """
        block = checkpoint_wrapper(nn.Dropout(0.5).eval())
        print(block.training)
        """,
    ),
    safe(
        "an initialiser that goes by class name",
        """
        def initialise(module):
            if "Linear" in module.__class__.__name__ or hasattr(module, "weight"):
                module.weight.data.mul_(0.5)

        net = nn.Sequential(checkpoint_wrapper(nn.Linear(8, 8)), mlp())
        net.apply(initialise)
        fit(net)
        """,
    ),
    safe(
        "a weight of a checkpointed module is tied afterwards",
        """
        net = nn.Sequential(nn.Linear(8, 8), checkpoint_wrapper(nn.Linear(8, 8)))
        net[1].weight = net[0].weight
        fit(net)
        """,
    ),
    safe(
        "a module checkpoints itself",
        """
        class Block(nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
                checkpoint_wrapper(self)

        fit(nn.Sequential(mlp(), Block()))
        """,
    ),
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_same_before_and_after(bench, program):
    bench.check(program, "fsdp2")  # With no sharding, the targets give the same code.
