"""Optimizers that give the same update however the parameters are cut, and their schedulers."""

from codemods.engine import vocabulary
from codemods.engine.follow import contents
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import SIZE, Const, Container, Object, Shard, Value, only
from codemods.report.catalog import attention, held_back
from codemods.rules.audit import Audit, is_method
from codemods.rules.registry import Example, claims


@claims(Role.OPTIMIZER)
def building(audit: Audit, use: Use) -> bool:
    optimizer = use.subject
    assert isinstance(optimizer, Object)
    if use.action is not Action.CALL or use.name != "__init__":
        return False
    name = vocabulary.optimizer_name(optimizer.path)
    if name == "?" and not audit.has_same_shards:
        audit.note(attention.OPTIMIZER_BY_NAME, use.node, "the command line names this optimizer")
    elif name not in vocabulary.ELEMENTWISE_OPTIMIZERS and not audit.has_same_shards:
        audit.doubt(held_back.PARAMETERS_BY_HAND, use.node, f"`{name}` looks at more than one element at a time")
    elif name == "Rprop" and audit.is_fsdp2:
        audit.doubt(held_back.PARAMETERS_BY_HAND, use.node, "torch's `Rprop` fails on DTensors")
    if SIZE in contents(optimizer) and not audit.has_same_shards:
        audit.doubt(
            held_back.PARAMETERS_BY_HAND, use.node, "a setting of this optimizer depends on the size of a shard"
        )
    for group in only(Container, audit.run.unpacked(optimizer.get("param_groups"))):
        items = audit.run.unpacked(group.fields.get("params", set()))
        _check_group(audit, use, [item for item in items if not isinstance(item, Container | Const)])
    return True


def _check_group(audit: Audit, use: Use, group: list[Value]) -> None:
    plain = [item for item in group if not isinstance(item, Shard) and not _is_from_other_arm(item)]
    if any(audit.roles.of(item, use) for item in only(Object, group)):
        message = "these parameters do not come from the sharded model, and torch replaces them"
        audit.doubt(held_back.OPTIMIZER_ORDER, use.node, message)
    elif audit.is_fsdp2 and only(Shard, group) and plain:
        # On a GPU torch's optimizers work on whole lists, which must be all DTensors or none.
        audit.doubt(held_back.PARAMETERS_BY_HAND, use.node, "sharded and plain parameters share a group")


def _is_from_other_arm(item: Value) -> bool:
    """Of a test such as `if args.fsdp`, where the same module stands alone or under DDP."""
    return isinstance(item, Object) and bool((item.original or item).units)


@claims(Role.OPTIMIZER, Role.OSS)
def stepping(audit: Audit, use: Use) -> bool:
    if use.action is Action.PASS:
        return use.name == vocabulary.SCHEDULER
    if use.action is Action.READ:
        return use.name in ("param_groups", "defaults")
    return is_method(use, "step", "zero_grad")


@claims(Role.OPTIMIZER)
def adding_a_group(audit: Audit, use: Use) -> bool:
    return is_method(use, "add_param_group")  # The group is checked with the others.


EXAMPLES = [
    Example(
        "chosen from a table, with a scheduler and a second group",
        """
        model, other = FSDP(mlp()), FSDP(mlp())
        optimizer = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}["sgd"](model.parameters(), lr=0.1)
        optimizer.add_param_group({"params": other.parameters()})
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        print(optimizer.param_groups[0]["lr"])
        train(model, optimizer)
        """,
    ),
    Example(
        "named on the command line",
        """
        parser = argparse.ArgumentParser()
        parser.add_argument("--optimizer", default="SGD")
        model = FSDP(mlp())
        train(model, getattr(torch.optim, parser.parse_args([]).optimizer)(model.parameters(), lr=0.1))
        """,
        "torch FS465",
        "torch",
    ),
    Example(
        "one that looks at shapes",
        "model = FSDP(mlp())\ntrain(model, torch.optim.Adafactor(model.parameters()))",
        "fs_compat FS304",
        "torch",
    ),
    Example(
        "Rprop", "model = FSDP(mlp())\ntrain(model, torch.optim.Rprop(model.parameters()))", "fs_compat FS304", "torch"
    ),
    Example(
        "built before wrapping",
        "net = mlp()\noptimizer = sgd(net.parameters())\ntrain(FSDP(net, flatten_parameters=False), optimizer)",
        "fs_compat FS305",
    ),
    Example(
        "a plain parameter in the same group",
        "model = FSDP(mlp())\ntrain(model, sgd([*model.parameters(), nn.Parameter(torch.ones(1))]))",
        "fs_compat FS304",
        "torch",
    ),
    Example(
        "a rate from the size of the shards",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        optimizer.param_groups[0]["lr"] = 1 / sum(p.numel() for p in model.parameters())
        train(model, optimizer)
        """,
        "fs_compat FS304",
        "torch",
    ),
]
