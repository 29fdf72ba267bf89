"""Training loops that do more than forward, backward and step, and state that they keep for later."""

from tests.support.legacy_programs import each, hazard, safe

PROGRAMS = [
    hazard(
        "leftover micro-batches at the end of an epoch",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        optimizer = sgd(model.parameters())
        for epoch in range(2):
            optimizer.zero_grad()
            for index in range(3):
                is_last = index % 2 == 1
                with contextlib.nullcontext() if is_last else model.no_sync():
                    model(batch(index)).pow(2).mean().backward()
                if is_last:
                    optimizer.step()
                    optimizer.zero_grad()
        save(model)
        """,
        "torch",
    ),
    hazard(
        "gradients cleared after no_sync",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        with model.no_sync():
            model(batch(0)).mean().backward()
        optimizer.zero_grad()
        train(model, optimizer)
        save(model)
        """,
        "torch",
    ),
    hazard(
        "only the backward is inside no_sync",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        loss = model(batch(0)).mean()
        with model.no_sync():
            loss.backward()
        model(batch(1)).mean().backward()
        optimizer.step()
        save(model)
        """,
        "torch",
    ),
    hazard(
        "no_sync kept in a variable",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        for step in range(4):
            context = model.no_sync if step % 2 == 0 else contextlib.nullcontext
            with context():
                model(batch(step)).mean().backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        save(model)
        """,
        "torch",
    ),
    hazard(
        "two forwards before one backward",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        optimizer = sgd(model.parameters())
        for step in range(2):
            optimizer.zero_grad()
            (model(batch(step)) - model(batch(step + 5))).pow(2).mean().backward()
            optimizer.step()
        save(model)
        """,
        "torch",
    ),
    hazard(
        "two models trained together",
        """
        generator, critic = FSDP(mlp()), FSDP(mlp(1))
        first, second = sgd(generator.parameters()), sgd(critic.parameters())
        for step in range(2):
            second.zero_grad()
            critic(generator(batch(step)).detach()).mean().backward()
            second.step()
            first.zero_grad()
            critic(generator(batch(step))).pow(2).mean().backward()
            first.step()
        save(generator)
        """,
        "torch",
    ),
    hazard(
        "a frozen teacher",
        """
        teacher, model = FSDP(mlp()), FSDP(mlp())
        optimizer = sgd(model.parameters())
        for step in range(2):
            with torch.no_grad():
                target = teacher(batch(step))
            optimizer.zero_grad()
            (model(batch(step)) - target).pow(2).mean().backward()
            optimizer.step()
            teacher.load_state_dict(model.state_dict())
        save(teacher)
        """,
        "torch",
    ),
    hazard(
        "an evaluation before model.zero_grad",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        for step in range(3):
            model.zero_grad()
            model(batch(step)).pow(2).mean().backward()
            optimizer.step()
            with torch.no_grad():
                print(model(batch(9)).sum().item())
        save(model)
        """,
        "torch",
    ),
    hazard(
        "an evaluation without no_grad",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        optimizer = sgd(model.parameters())
        for _ in range(2):
            train(model, optimizer)
            model.eval()
            print(model(batch(9)).sum().item())
            model.train()
        save(model)
        """,
        "torch",
    ),
    hazard(
        "a step skipped after the forward",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        for step in range(4):
            loss = model(batch(step)).pow(2).mean()
            if step == 1:
                continue
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        save(model)
        """,
        "torch",
    ),
    hazard(
        "a gradient scaler",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for step in range(2):
            optimizer.zero_grad()
            scaler.scale(model(batch(step)).pow(2).mean()).backward()
            scaler.unscale_(optimizer)
            model.clip_grad_norm_(0.1)
            scaler.step(optimizer)
            scaler.update()
        save(model)
        """,
        "fs_compat FS202",
        "torch",
    ),
    hazard(
        "an extra parameter beside the model",
        """
        model, bias = FSDP(mlp()), nn.Parameter(torch.zeros(8))
        optimizer = torch.optim.SGD([*model.parameters(), bias], lr=0.1, foreach=True)
        (model(batch(0)) + bias).pow(2).mean().backward()
        model.clip_grad_norm_(0.1)
        optimizer.step()
        save(model)
        """,
        "fs_compat FS304",
        "torch",
    ),
    hazard(
        "less common optimizers",
        """
        optim = torch.optim
        for build in [optim.Adagrad, optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD]:
            model = FSDP(mlp())
            train(model, build(model.parameters(), lr=0.001))
        """,
        "torch",
    ),
    hazard(
        "an optimizer saved before its first step",
        """
        model = FSDP(mlp())
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3)
        torch.save(optimizer.state_dict(), f"private{dist.get_rank()}.pt")
        train(model, optimizer)
        save(model)
        """,
        "torch",
    ),
    hazard(
        "an optimizer saved on rank 0 only",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        train(model, optimizer)
        weights = model.state_dict()
        if dist.get_rank() == 0:
            torch.save({"model": weights, "optimizer": optimizer.state_dict()}, "private.pt")
        """,
        "fs_compat FS309",
        "torch",
    ),
    hazard(
        "an optimizer loaded into a fresh one while gradients exist",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        train(model, optimizer)
        torch.save(optimizer.state_dict(), f"private{dist.get_rank()}.pt")
        optimizer = sgd(model.parameters())
        optimizer.load_state_dict(torch.load(f"private{dist.get_rank()}.pt"))
        train(model, optimizer)
        save(model)
        """,
        "torch",
    ),
    hazard(
        "a snapshot of the optimizer is tested before it is loaded",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        train(model, optimizer)
        torch.save({"optimizer": optimizer.state_dict()}, f"private{dist.get_rank()}.pt")
        state = torch.load(f"private{dist.get_rank()}.pt").get("optimizer")
        print(bool(state), "resuming" if state else "fresh")
        """,
        "torch",
    ),
    hazard(
        "a snapshot handed to a method named save",
        """
        class Best:
            def save(self, weights):
                self.weights = weights

        model, best = FSDP(nn.Sequential(mlp(), nn.BatchNorm1d(8))), Best()
        optimizer = sgd(model.parameters())
        best.save(model.state_dict())
        train(model, optimizer)
        print([value.float().sum().item() for value in best.weights.values()])
        """,
        "torch",
    ),
    hazard(
        "a state dict averaged in place",
        """
        model = FSDP(nn.Sequential(mlp(), nn.BatchNorm1d(8)))
        fit(model)
        weights = model.state_dict()
        for name in weights:
            weights[name] *= 2
        print([value.float().sum().item() for value in model.state_dict().values()])
        """,
        "torch",
    ),
    hazard(
        "the norm is reduced and stacked",
        """
        model = FSDP(mlp())
        model(batch(0)).sum().backward()
        norm = model.clip_grad_norm_(1.0, 1)
        dist.all_reduce(norm)
        print(torch.stack([norm, torch.tensor(1.0)]).tolist())
        """,
        "torch",
    ),
    safe(
        "Adam resumed through a file with unflattened parameters",
        """
        model = FSDP(nn.Sequential(FSDP(mlp(), flatten_parameters=False), mlp()), flatten_parameters=False)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        train(model, optimizer)
        torch.save(optimizer.state_dict(), f"private{dist.get_rank()}.pt")
        train(model, optimizer)
        optimizer.load_state_dict(torch.load(f"private{dist.get_rank()}.pt"))
        train(model, optimizer)
        save(model)
        """,
    ),
    safe(
        "Adam gathered and resumed",
        """
        model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        train(model, optimizer)
        state = model.gather_full_optim_state_dict(optimizer)
        if dist.get_rank() == 0:
            torch.save(state, "private.pt")
        dist.barrier()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        optimizer.load_state_dict(model.get_shard_from_optim_state_dict(torch.load("private.pt")))
        train(model, optimizer)
        save(model)
        """,
    ),
    safe(
        "the best weights of a model with buffers are restored",
        """
        model = FSDP(nn.Sequential(mlp(), nn.BatchNorm1d(8)))
        optimizer = sgd(model.parameters())
        best = model.state_dict()
        train(model, optimizer)
        model.load_state_dict(best)
        save(model)
        """,
    ),
    hazard(
        "an optimizer state dict that is looked into after loading",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        train(model, optimizer)
        torch.save(optimizer.state_dict(), f"private{dist.get_rank()}.pt")
        state = torch.load(f"private{dist.get_rank()}.pt")
        state["param_groups"][0]["lr"] = 0.01
        optimizer.load_state_dict(state)
        train(model, optimizer)
        """,
        "torch",
    ),
    safe(
        "a resume that may be missing, inside try",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        for attempt in range(2):
            try:
                checkpoint = torch.load(f"private{dist.get_rank()}.pt")
            except FileNotFoundError:
                print("fresh")
            else:
                model.load_state_dict(checkpoint["model"])
                optimizer.load_state_dict(checkpoint["optimizer"])
            train(model, optimizer)
            checkpoint = dict(model=model.state_dict(), optimizer=optimizer.state_dict())
            torch.save(checkpoint, f"private{dist.get_rank()}.pt")
        save(model)
        """,
    ),
    safe(
        "a learning rate set by hand and logged",
        """
        import logging, math, time

        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        logging.getLogger(__name__).info("model: %s", model)
        for step in range(3):
            for group in optimizer.param_groups:
                group["lr"] = 0.1 * math.cos(step / 3)
            loss = model(batch(step)).pow(2).mean()
            loss.backward()
            norm = model.clip_grad_norm_(1.0)
            if not math.isfinite(norm):
                optimizer.zero_grad()
                continue
            optimizer.step()
            optimizer.zero_grad()
            print("%.5f" % norm)
        save(model)
        """,
    ),
]


@each(PROGRAMS)
def test_same_before_and_after(bench, program, target):
    bench.check(program, target)
