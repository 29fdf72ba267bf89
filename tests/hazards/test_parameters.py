"""Code that touches parameters: fairscale showed flat local shards, and FSDP2 shows whole DTensors."""

from tests.support.legacy_programs import each, hazard, safe

PROGRAMS = [
    hazard(
        "torch's clip is already there",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        model(batch(0)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        save(model)
        """,
        "fs_compat FS304",
        "torch",
    ),
    hazard(
        "clipping by value",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        model(batch(0)).sum().backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        save(model)
        """,
        "torch",
    ),
    hazard(
        "groups chosen by ndim",
        """
        model = FSDP(mlp(), flatten_parameters=False)
        matrices = [p for p in model.parameters() if p.ndim > 1]
        vectors = [p for p in model.parameters() if p.ndim <= 1]
        train(model, sgd([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]))
        save(model)
        """,
        "fs_compat FS304",
    ),
    hazard(
        "groups chosen by name",
        """
        model = FSDP(mlp())
        biases = [p for name, p in model.named_parameters() if "bias" in name]
        others = [p for name, p in model.named_parameters() if "bias" not in name]
        train(model, sgd([{"params": others}, {"params": biases, "weight_decay": 0.0}]))
        save(model)
        """,
        "fs_compat FS304",
    ),
    safe(
        "parameters chosen by requires_grad",
        """
        model = FSDP(mlp())
        train(model, sgd([p for p in model.parameters() if p.requires_grad]))
        save(model)
        """,
    ),
    hazard(
        "counting by data_ptr",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        print(sum({p.data_ptr(): p.numel() for p in model.parameters()}.values()))
        """,
        "fs_compat FS304",
    ),
    hazard(
        "a count that sets the learning rate",
        """
        model = FSDP(mlp())
        size = sum(p.numel() for p in model.parameters())
        train(model, torch.optim.SGD(model.parameters(), lr=size**-0.5))
        """,
        "fs_compat FS304",
        "torch",
    ),
    safe(
        "counting before wrapping",
        """
        net = mlp()
        print(sum(p.numel() for p in net.parameters()))
        fit(FSDP(net))
        """,
    ),
    safe(
        "the device of a parameter",
        """
        model = FSDP(mlp())
        print(next(model.parameters()).device)
        fit(model)
        """,
    ),
    hazard(
        "a gradient norm by hand",
        """
        model = FSDP(mlp())
        model(batch(0)).sum().backward()
        squares = sum(p.grad.pow(2).sum() for p in model.parameters())
        dist.all_reduce(squares)
        print(squares.item())
        """,
        "fs_compat FS304",
        "torch",
    ),
    hazard(
        "gradients reached through the optimizer",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        model(batch(0)).sum().backward()
        for group in optimizer.param_groups:
            for p in group["params"]:
                p.grad.div_(p.grad.norm())
        optimizer.step()
        save(model)
        """,
        "fs_compat FS304",
        "torch",
    ),
    hazard(
        "a penalty on the parameters",
        """
        model = FSDP(mlp())
        print((model(batch(0)).mean() + sum(p.detach().abs().sum() for p in model.parameters())).item())
        """,
        "fs_compat FS304",
        "torch",
    ),
    hazard(
        "an optimizer that takes norms",
        """
        class Lars(torch.optim.Optimizer):
            def __init__(self, parameters):
                super().__init__(parameters, {})

            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p.sub_(0.05 * p.grad * p.norm() / p.grad.norm())

        model = FSDP(mlp())
        train(model, Lars(model.parameters()))
        save(model)
        """,
        "fs_compat FS304",
        "torch",
    ),
    hazard(
        "an optimizer of torch that looks at shapes",
        """
        model = FSDP(mlp())
        train(model, torch.optim.Adafactor(model.parameters()))
        save(model)
        """,
        "fs_compat FS304",
        "torch",
    ),
    hazard(
        "an optimizer chosen by name",
        """
        model = FSDP(mlp())
        train(model, getattr(torch.optim, "Ada" + "factor")(model.parameters()))
        save(model)
        """,
        "fs_compat FS304",
        "torch",
    ),
    hazard(
        "a moving average of the shards",
        """
        model = FSDP(mlp())
        average = [p.detach().clone() for p in model.parameters()]
        fit(model)
        for kept, p in zip(average, model.parameters()):
            kept.lerp_(p.data, 0.1)
        print([kept.sum().item() for kept in average])
        """,
        "fs_compat FS304",
        "torch",
    ),
    safe(
        "a moving average of the state dict",
        """
        model = FSDP(mlp())
        average = model.state_dict()
        fit(model)
        for name, value in model.state_dict().items():
            print(average[name].lerp(value, 0.1).sum().item())
        """,
    ),
    hazard(
        "a forward before the optimizer is built",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        with torch.no_grad():
            print(model(batch(0)).sum().item())
        fit(model)
        """,
        "torch",
    ),
    hazard(
        "a second optimizer after an evaluation",
        """
        def stage(model):
            train(model, sgd(model.parameters()))
            with torch.no_grad():
                print(model(batch(0)).sum().item())

        model = FSDP(mlp())
        for _ in range(2):
            stage(model)
        save(model)
        """,
        "torch",
    ),
    safe(
        "a forward after the optimizer is built",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        optimizer = sgd(model.parameters())
        with torch.no_grad():
            print(model(batch(0)).sum().item())
        train(model, optimizer)
        save(model)
        """,
    ),
    hazard(
        "an optimizer built before wrapping",
        """
        net = mlp()
        optimizer = sgd(net.parameters())
        model = FSDP(net, flatten_parameters=False)
        train(model, optimizer)
        save(model)
        """,
        "fs_compat FS305",
    ),
]


@each(PROGRAMS)
def test_same_before_and_after(bench, program, target):
    bench.check(program, target)
