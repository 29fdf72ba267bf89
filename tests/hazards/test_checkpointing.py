"""checkpoint_wrapper in every position: it ends on plain torch, and does what fairscale's did."""

import textwrap

from tests.support.legacy_programs import each, hazard, safe

HOLDER = "def holder():\n    return FSDP(checkpoint_wrapper(nn.Sequential(mlp(), FSDP(mlp()))))\n\n"
SECOND_RUNS = {
    "listed twice": "block = holder()\nfit(FSDP(nn.Sequential(mlp(), block, block)))",
    "multiplied": "fit(FSDP(nn.Sequential(mlp(), *[holder()] * 2)))",
    "in a loop": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem, self.block = mlp(), holder()

            def forward(self, x):
                x = self.stem(x)
                for _ in range(2):
                    x = self.block(x)
                return x

        fit(FSDP(Net()))
        """,
    "two views of a batch": """
        model = FSDP(nn.Sequential(mlp(), holder()))
        optimizer = sgd(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            (model(batch(step)) - model(batch(9))).pow(2).mean().backward()
            optimizer.step()
        save(model)
        """,
}

PROGRAMS = [
    safe(
        "in an expression",
        """
        fit(nn.Sequential(checkpoint_wrapper(mlp()), checkpoint_wrapper(mlp(), offload_to_cpu=True)))
        """,
    ),
    safe(
        "with a computed offload",
        """
        def build(offload):
            return nn.Sequential(mlp(), checkpoint_wrapper(mlp(), offload))

        fit(build(bool("yes")))
        """,
    ),
    safe(
        "assigned back in a loop",
        """
        net = nn.Sequential(mlp(), mlp())
        for index, block in enumerate(net):
            net[index] = checkpoint_wrapper(block)
        fit(net)
        """,
    ),
    safe(
        "chosen by a flag",
        """
        def build(checkpointing):
            maybe = checkpoint_wrapper if checkpointing else lambda module: module
            return nn.Sequential(maybe(mlp()), maybe(mlp()))

        fit(build(True))
        """,
    ),
    safe(
        "through a partial and map",
        """
        recompute = partial(checkpoint_wrapper, offload_to_cpu=True)
        fit(nn.Sequential(*map(recompute, [mlp(), mlp()])))
        """,
    ),
    safe(
        "inside and outside a sharded unit",
        """
        inner = FSDP(checkpoint_wrapper(mlp()))
        fit(FSDP(nn.Sequential(mlp(), inner, checkpoint_wrapper(nn.GELU()))))
        """,
    ),
    hazard(
        "around a sharded unit",
        """
        fit(FSDP(nn.Sequential(mlp(), checkpoint_wrapper(FSDP(mlp())), mlp())))
        """,
        "torch",
    ),
    safe(
        "the result is not used",
        """
        net = nn.Sequential(mlp(), mlp())
        checkpoint_wrapper(net[1])
        fit(net)
        """,
    ),
    safe(
        "only a loop variable is rebound",
        """
        net = nn.Sequential(mlp(), mlp())
        for block in net:
            block = checkpoint_wrapper(block)
        fit(net)
        """,
    ),
    safe(
        "another reference is the one that is called",
        """
        block = mlp()
        net = nn.Sequential(mlp(), block)
        block = checkpoint_wrapper(block)
        fit(net)
        """,
    ),
    safe(
        "a helper whose result is dropped",
        """
        def recompute(module):
            return checkpoint_wrapper(module)

        net = nn.Sequential(mlp(), mlp())
        recompute(net[1])
        fit(net)
        """,
    ),
    safe(
        "applied through apply",
        """
        net = nn.Sequential(mlp(), mlp())
        net.apply(lambda module: checkpoint_wrapper(module) if isinstance(module, nn.Linear) else None)
        fit(net)
        """,
    ),
    safe(
        "applied twice",
        """
        fit(nn.Sequential(mlp(), checkpoint_wrapper(checkpoint_wrapper(mlp()))))
        """,
    ),
    safe(
        "parameter names",
        """
        net = nn.Sequential(checkpoint_wrapper(mlp()), mlp())
        print([name for name, _ in net.named_parameters()])
        fit(net)
        """,
    ),
    safe(
        "module names",
        """
        net = nn.Sequential(checkpoint_wrapper(mlp()), mlp())
        print([name for name, _ in net.named_modules()], len(list(net[0].children())))
        """,
    ),
    safe(
        "isinstance",
        """
        net = nn.Sequential(checkpoint_wrapper(nn.Linear(8, 8)), nn.Linear(8, 8))
        for layer in net:
            if isinstance(layer, nn.Linear):
                nn.init.eye_(layer.weight)
        fit(net)
        """,
    ),
    safe(
        "an attribute is written",
        """
        net = nn.Sequential(mlp(), checkpoint_wrapper(nn.LeakyReLU()), mlp())
        net[1].negative_slope = 0.9
        fit(net)
        """,
    ),
    safe(
        "a submodule is replaced",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.head = nn.Linear(8, 8)

            def forward(self, x):
                return self.head(x)

        model = checkpoint_wrapper(Net())
        model.head = nn.Linear(8, 3)
        fit(model)
        """,
    ),
    safe(
        "an attribute is read",
        """
        block = checkpoint_wrapper(nn.Linear(8, 5))
        fit(nn.Sequential(block, nn.Linear(block.out_features, 2)))
        """,
    ),
    safe(
        "len and iteration",
        """
        block = checkpoint_wrapper(mlp())
        print(len(block), [type(layer).__name__ for layer in block])
        """,
    ),
    safe(
        "a keyword named debug",
        """
        class Block(nn.Linear):
            def forward(self, x, debug=False):
                return super().forward(x) * (2 if debug else 1)

        print(checkpoint_wrapper(Block(8, 8))(batch(0), debug=True).sum().item())
        """,
    ),
    safe(
        "other keywords",
        """
        class Block(nn.Linear):
            def forward(self, x, mask=None, scale=1.0):
                return super().forward(x * mask) * scale, None

        block = checkpoint_wrapper(Block(8, 8))
        output, _ = block(x=batch(0), mask=batch(1) > 0, scale=2.0)
        output.sum().backward()
        print(block.weight.grad.sum().item())
        """,
    ),
    safe(
        "forward called by name on a module changed in place",
        """
        block = mlp()
        checkpoint_wrapper(block)
        block.forward(batch(0)).sum().backward()
        print(block[0].weight.grad.sum().item())
        """,
    ),
    safe(
        "a pre-hook changes the input",
        """
        net = nn.Sequential(mlp(), mlp())
        net[1].register_forward_pre_hook(lambda module, inputs: (2 * inputs[0],))
        checkpoint_wrapper(net[1])
        fit(net)
        """,
    ),
    safe(
        "a hook counts forwards",
        """
        block, seen = mlp(), []
        block.register_forward_pre_hook(lambda module, inputs: seen.append(1))
        fit(nn.Sequential(mlp(), checkpoint_wrapper(block)))
        print(len(seen))
        """,
    ),
    safe(
        "running statistics",
        """
        fit(nn.Sequential(mlp(), checkpoint_wrapper(nn.Sequential(nn.BatchNorm1d(8), mlp()))))
        """,
    ),
    safe(
        "running statistics in a class from another file",
        """
        from blocks import Block

        fit(nn.Sequential(mlp(), checkpoint_wrapper(Block())))
        # file: blocks.py
        class Block(nn.Sequential):
            def __init__(self, norm=nn.BatchNorm1d):
                super().__init__(norm(8), mlp())
        """,
    ),
    safe(
        "running statistics chosen by name",
        """
        norm = getattr(nn, "Batch" + "Norm1d")
        fit(nn.Sequential(mlp(), checkpoint_wrapper(nn.Sequential(norm(8), mlp()))))
        """,
    ),
    safe(
        "running statistics outside",
        """
        fit(nn.Sequential(mlp(), nn.BatchNorm1d(8), checkpoint_wrapper(nn.Sequential(nn.LayerNorm(8), mlp()))))
        """,
    ),
    safe(
        "a counter that ends the forward",
        """
        class Block(nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
                self.register_buffer("seen", torch.zeros(1))

            def forward(self, x):
                output = super().forward(x)
                self.seen += 1
                return output

        fit(nn.Sequential(mlp(), checkpoint_wrapper(Block())))
        """,
    ),
    safe(
        "dropout",
        """
        fit(nn.Sequential(mlp(), checkpoint_wrapper(nn.Sequential(nn.Dropout(0.5), mlp()))))
        """,
    ),
    safe(
        "a table cached by the first forward",
        """
        class Block(nn.Linear):
            table = None

            def forward(self, x):
                if self.table is None:
                    self.table = (x[:1] * x[:1]).detach()
                return super().forward(x * self.table)

        fit(nn.Sequential(mlp(), checkpoint_wrapper(Block(8, 8))))
        """,
    ),
    safe(
        "checkpointing is switched off for a while",
        """
        from fairscale.nn.checkpoint.checkpoint_activations import disable_checkpointing

        with disable_checkpointing():
            fit(nn.Sequential(mlp(), checkpoint_wrapper(mlp())))
        """,
    ),
    safe(
        "the forward asks whether it is a recomputation",
        """
        from fairscale.nn.checkpoint.checkpoint_activations import is_recomputing

        class Block(nn.Linear):
            def forward(self, x):
                print(is_recomputing())
                return super().forward(x)

        fit(checkpoint_wrapper(Block(8, 8)))
        """,
    ),
    safe(
        "a load from a plain model",
        """
        net = nn.Sequential(checkpoint_wrapper(mlp(), offload_to_cpu=True), checkpoint_wrapper(mlp()))
        net.load_state_dict(nn.Sequential(mlp(), mlp()).state_dict())
        fit(net)
        """,
    ),
    safe(
        "an unused second output",
        """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.main, self.side = mlp(), mlp()

            def forward(self, x):
                return self.main(x), self.side(x)

        class Net(nn.Sequential):
            def forward(self, x):
                return self[0](x)[0]

        fit(Net(checkpoint_wrapper(Block())))
        """,
    ),
    safe(
        "running statistics in a block that is used twice",
        """
        block = checkpoint_wrapper(nn.Sequential(nn.BatchNorm1d(8), mlp()))
        fit(nn.Sequential(mlp(), block, block))
        """,
    ),
    safe(
        "the output is also stored on the module",
        """
        class Block(nn.Linear):
            def forward(self, x):
                self.last = super().forward(x)
                return self.last

        block = checkpoint_wrapper(Block(8, 8))
        (block(batch(0)).sum() + block.last.pow(2).sum()).backward()
        print(block.weight.grad.sum().item())
        """,
    ),
    safe(
        "a fallback that is in use",
        """
        def build(recompute):
            if recompute:
                from fairscale.nn import checkpoint_wrapper as maybe
            else:
                maybe = lambda module: module
            return maybe(mlp())

        fit(nn.Sequential(build(True), build(False)))
        """,
    ),
    safe(
        "a checkpointed unit that runs twice in a step",
        """
        block = FSDP(checkpoint_wrapper(mlp()))
        fit(FSDP(nn.Sequential(mlp(), block, block)))
        """,
        on_fsdp1="fs_compat FS310",
    ),
    *(
        hazard(f"a unit inside a checkpoint runs twice: {name}", f"{HOLDER}{textwrap.dedent(use)}", "fs_compat FS310")
        for name, use in SECOND_RUNS.items()
    ),
    safe(
        "under DDP",
        """
        fit(nn.parallel.DistributedDataParallel(nn.Sequential(mlp(), checkpoint_wrapper(mlp()))))
        """,
    ),
]


@each(PROGRAMS)
def test_same_before_and_after(bench, program, target):
    bench.check(program, target)
