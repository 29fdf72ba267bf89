"""State dicts and the other members of a sharded model."""

import torch

from tests.support.legacy_programs import each, hazard, safe

PROGRAMS = [
    safe(
        "a state dict used on every rank",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        fit(model)
        print({name: (tuple(value.shape), value.sum().item()) for name, value in model.state_dict().items()})
        """,
    ),
    safe(
        "a state dict kept while training goes on",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        optimizer = sgd(model.parameters())
        best = model.state_dict()
        train(model, optimizer)
        model.load_state_dict(best)
        print(model(batch(7)).sum().item())
        """,
    ),
    hazard(
        "a state dict used on every rank under offload",
        """
        model = FSDP(mlp(), mixed_precision=True, move_params_to_cpu=True)
        print([value.sum().item() for value in model.state_dict().values()])
        """,
        "torch",
        dtype=torch.float16,
    ),
    hazard(
        "a state dict on rank 0 only",
        """
        model = FSDP(mlp(), state_dict_on_rank_0_only=True)
        fit(model)
        print(len(model.state_dict()))
        """,
        "torch",
    ),
    hazard(
        "a state dict with a prefix",
        """
        print({name: value.sum().item() for name, value in FSDP(mlp()).state_dict(prefix="net.").items()})
        """,
        "fs_compat FS303",
    ),
    hazard(
        "the state dict of an inner unit",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        fit(model)
        print({name: value.sum().item() for name, value in model[0].state_dict().items()})
        """,
        "torch",
        "fs_compat FS303",
    ),
    hazard(
        "the state dict of a module that holds the model",
        """
        class System(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = FSDP(mlp())

            def forward(self, x):
                return self.net(x)

        fit(System())
        """,
        "torch",
    ),
    hazard(
        "a bound state_dict method",
        """
        model = FSDP(mlp())
        savers = {"model": model.state_dict}
        print([value.sum().item() for saver in savers.values() for value in saver().values()])
        """,
        "fs_compat FS303",
    ),
    hazard(
        "model and optimizer saved in one loop",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        train(model, optimizer)
        states = {name: thing.state_dict() for name, thing in [("model", model), ("optimizer", optimizer)]}
        print([value.sum().item() for value in states["model"].values()])
        """,
        "fs_compat FS309",
        "torch",
    ),
    hazard(
        "one helper for a sharded and a plain model",
        """
        def total(model):
            return sum(value.sum().item() for value in model.state_dict().values())

        print(total(FSDP(mlp())), total(mlp()))
        """,
        "torch",
    ),
    safe(
        "a strict load",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        model.load_state_dict(nn.Sequential(mlp(), mlp()).state_dict())
        fit(model)
        """,
    ),
    hazard(
        "a strict load with a key missing",
        """
        model, weights = FSDP(mlp(), flatten_parameters=False), mlp().state_dict()
        del weights["2.bias"]
        try:
            model.load_state_dict(weights)
        except RuntimeError:
            print("refused")
        """,
        "torch",
    ),
    hazard(
        "a strict load with a key too many",
        """
        model, weights = FSDP(mlp()), mlp().state_dict()
        weights["extra"] = torch.zeros(1)
        try:
            model.load_state_dict(weights, strict=True)
        except RuntimeError:
            print("refused")
        """,
        "torch",
    ),
    hazard(
        "a lenient load whose result is read",
        """
        model, weights = FSDP(mlp(), flatten_parameters=False), mlp().state_dict()
        del weights["2.bias"]
        result = model.load_state_dict(weights, strict=False)
        print(len(result.missing_keys), result.unexpected_keys)
        fit(model)
        """,
        "torch",
    ),
    hazard(
        "the loaded dict is used again",
        """
        model, weights = FSDP(mlp()), mlp().state_dict()
        model.load_state_dict(weights)
        plain = mlp()
        plain.load_state_dict(weights)
        print(plain(batch(0)).sum().item(), weights["0.weight"].sum().item())
        """,
        "torch",
    ),
    safe(
        "a load after an evaluation",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        optimizer = sgd(model.parameters())
        train(model, optimizer)
        with torch.no_grad():
            print(model(batch(5)).sum().item())
        model.load_state_dict(nn.Sequential(mlp(), mlp()).state_dict())
        train(model, optimizer)
        with torch.no_grad():
            print(model(batch(5)).sum().item())
        save(model)
        """,
    ),
    hazard(
        "local state dicts",
        """
        model = FSDP(mlp())
        torch.save(model.local_state_dict(), f"private{dist.get_rank()}.pt")
        fit(model)
        model.load_local_state_dict(torch.load(f"private{dist.get_rank()}.pt"))
        print(model(batch(0)).sum().item())
        """,
        "torch",
    ),
    hazard(
        "the gathered optimizer state",
        """
        model = FSDP(mlp())
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
        train(model, optimizer)
        state = model.gather_full_optim_state_dict(optimizer)
        if dist.get_rank() == 0:
            print([entry["exp_avg"].sum().item() for entry in state["state"].values()])
        """,
        "fs_compat FS309",
    ),
    safe(
        "the norm is printed and compared",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        optimizer = sgd(model.parameters())
        model(batch(0)).sum().backward()
        norm = model.clip_grad_norm_(0.5)
        print(f"{norm:.4f}", norm.item(), float(norm), bool(norm > 0.5), bool(torch.isfinite(norm)))
        optimizer.step()
        save(model)
        """,
    ),
    safe(
        "clipping by the largest element",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        model(batch(0)).sum().backward()
        print(model.clip_grad_norm_(max_norm=0.5, norm_type=float("inf")).item())
        optimizer.step()
        save(model)
        """,
    ),
    safe(
        "no_sync",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        optimizer = sgd(model.parameters())
        for step in range(2):
            with model.no_sync():
                model(batch(step)).mean().backward()
            model(batch(step + 5)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        save(model)
        """,
    ),
    hazard(
        "no_sync left by continue and by an exception",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        for step in range(4):
            if step == 0:
                with model.no_sync():
                    model(batch(step)).mean().backward()
                    continue
            with contextlib.suppress(KeyError), model.no_sync():
                raise KeyError
            model(batch(step)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        save(model)
        """,
        "torch",
    ),
    hazard(
        "summon_full_params to read",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        fit(model)
        with model.summon_full_params():
            print(sum(p.sum().item() for p in model.parameters()), sum(p.numel() for p in model.parameters()))
        """,
        "fs_compat FS304",
        "torch",
    ),
    hazard(
        "summon_full_params to write",
        """
        model = FSDP(mlp())
        with model.summon_full_params(), torch.no_grad():
            model[0].weight.mul_(2)
        fit(model)
        """,
        "fs_compat FS304",
        "torch",
    ),
    hazard(
        "apply after wrapping",
        """
        def initialise(module):
            if isinstance(module, nn.Linear):
                nn.init.eye_(module.weight)

        model = FSDP(mlp())
        model.apply(initialise)
        fit(model)
        """,
        "fs_compat FS303 FS304",
        "torch",
    ),
    safe(
        "apply before wrapping",
        """
        def initialise(module):
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.3)

        net = mlp()
        net.apply(initialise)
        fit(FSDP(net))
        """,
    ),
    safe(
        "isinstance chooses how to clip",
        """
        def clip(model):
            if isinstance(model, FSDP):
                model.clip_grad_norm_(0.1)
            else:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        model(batch(0)).sum().backward()
        clip(model)
        optimizer.step()
        save(model)
        """,
    ),
    hazard(
        "isinstance of the module that was wrapped",
        """
        net = mlp()
        model = FSDP(net)
        print(isinstance(net, FSDP), isinstance(model, nn.Sequential), model is net)
        """,
        "fs_compat FS202 FS303",
        "fs_compat FS202",
    ),
    hazard(
        "hasattr chooses how to clip",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        model(batch(0)).sum().backward()
        if hasattr(model, "clip_grad_norm_"):
            model.clip_grad_norm_(0.1)
        optimizer.step()
        save(model)
        """,
        "torch",
    ),
    safe(
        "a setting read through module",
        """
        net = mlp()
        net.width = 8
        model = FSDP(net)
        print(model.module.width, model.width)
        fit(model)
        """,
    ),
    hazard(
        "a setting written on the wrapper",
        """
        class Net(nn.Linear):
            scale = 1.0

            def forward(self, x):
                return self.scale * super().forward(x)

        model = FSDP(Net(8, 8))
        model.scale = 0.5
        fit(model)
        """,
        "fs_compat FS303",
        "torch",
    ),
    hazard(
        "a subclass",
        """
        class Announcing(FSDP):
            def state_dict(self, *args, **kwargs):
                print("saving")
                return super().state_dict(*args, **kwargs)

        fit(Announcing(mlp()))
        """,
        "fs_compat FS201",
    ),
    hazard(
        "forward called by name",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        optimizer = sgd(model.parameters())
        model.forward(batch(0)).sum().backward()
        optimizer.step()
        save(model)
        """,
        "torch",
    ),
    hazard(
        "rank and world size",
        """
        model = FSDP(mlp())
        print(model.rank, model.world_size, model.mixed_precision)
        """,
        "fs_compat FS303",
    ),
]


@each(PROGRAMS)
def test_same_before_and_after(bench, program, target):
    bench.check(program, target)
