"""`OSS` becomes `ZeroRedundancyOptimizer`, which gives each rank other parameters to update."""

import ast

from codemods.analysis.changes import EditArguments, UseTorchName
from codemods.analysis.review import quote
from codemods.engine import modules, reaching, syntax, vocabulary
from codemods.engine.follow import contents
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Container, Outside, Shard, Value, only
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks, claims
from fs_compat._tables.names import Feature

_RENAMED = {"optim": "optimizer_class", "group": "process_group"}
_FREEZING = ("requires_grad", "requires_grad_")
_ONLY_IN_OSS = {"broadcast_buffer_size", "broadcast_fp16", "force_broadcast_object"}


@checks(Feature.SHARDED_OPTIMIZER)
def rename(audit: Audit) -> None:
    for reference in audit.references:
        if reference.name != "OSS":
            continue
        audit.changes.append(UseTorchName(reference.node, reference, "ZeroRedundancyOptimizer"))
        if call := syntax.call_of(reference.node):
            default = None if syntax.argument(call, 1, "optim") else ("optimizer_class", "$torch.optim.SGD")
            audit.changes.append(EditArguments(call, _RENAMED, second=default))


@claims(Role.OSS)
def building(audit: Audit, use: Use) -> bool:
    call, arguments = use.node, use.arguments
    if use.action is not Action.CALL or arguments is None or not isinstance(call, ast.Call):
        return False
    chosen, keywords = syntax.argument(call, 1, "optim"), arguments.named.fields.keys()
    unpacked = keywords - {item.arg for item in call.keywords if item.arg}
    is_direct = call.func in audit.run.legacy and len(call.args) <= 3 and not arguments.rest
    if (
        not is_direct
        or (None in unpacked and not chosen)
        or unpacked & {*_RENAMED, "params"}
        or keywords & _ONLY_IN_OSS
    ):
        audit.refuse(held_back.OPTIONS, call, "these arguments cannot be translated")
    if chosen and not all(map(_is_elementwise, audit.run.seen[chosen])):
        audit.doubt(held_back.PARAMETERS_BY_HAND, call, "this optimizer may take a norm over a rank's parameters")
    _check_parameters(audit, use)
    return True


def _is_elementwise(cls: Value) -> bool:
    return isinstance(cls, Outside) and vocabulary.optimizer_name(cls.path) in vocabulary.ELEMENTWISE_OPTIMIZERS


def _check_parameters(audit: Audit, use: Use) -> None:
    held = contents(use.subject)
    if only(Shard, held):
        audit.doubt(held_back.PARAMETERS_BY_HAND, use.node, "these parameters are sharded already")
    elif not _is_under_ddp(audit, use):
        message = "these gradients may differ between ranks, and each parameter gets another rank's now"
        audit.doubt(held_back.PARAMETERS_BY_HAND, use.node, message)
    for group in only(Container, audit.run.unpacked(use.given(0, "params"))):
        if group.kind == "dict" and not all(map(_is_list, group.fields.get("params", ()))):
            audit.doubt(held_back.OPTIONS, group.site, "torch would use up an iterator in a group, and train nothing")
    for change in _later_changes(audit, use):
        if not set(held).isdisjoint(modules.tree(change.subject)):
            message = "each optimizer follows parameters that are moved, replaced or unfrozen later in its own way"
            audit.doubt(held_back.OPTIMIZER_ORDER, change.node, message)


def _later_changes(audit: Audit, building: Use) -> list[Use]:
    changes = [use for use in audit.run.uses if use.action in (Action.WRITE, Action.METHOD)]
    names = {"data", "to", "cuda"}
    if any(use.name in _FREEZING and use.time < building.time for use in changes):
        names.update(_FREEZING)
    return [use for use in changes if use.name in names and use.time > building.time]


def _is_list(value: Value) -> bool:
    site = getattr(value, "site", None)
    made_by = syntax.last_name(site.func) if isinstance(site, ast.Call) else ""
    return isinstance(site, ast.List | ast.ListComp | ast.BinOp) or made_by in ("list", "sorted")


@claims(Role.OSS)
def members(audit: Audit, use: Use) -> bool:
    call = use.node
    if use.action not in (Action.METHOD, Action.READ) or use.name in ("step", "zero_grad", "param_groups", "defaults"):
        return False
    is_known = isinstance(call, ast.Call) and use.name == "load_state_dict"
    if isinstance(call, ast.Call) and use.name == "state_dict":
        is_known = not call.args and not call.keywords and not _is_kept_to_load(call)
    elif isinstance(call, ast.Call) and use.name == "consolidate_state_dict":
        is_known = isinstance(syntax.argument(call, 0, "recipient_rank"), ast.Constant | None)  # Not -1, for all.
        if call.keywords:
            audit.changes.append(EditArguments(call, {"recipient_rank": "to"}))
    elif isinstance(call, ast.Call) and use.name == "clip_grad_norm":
        is_known = len(call.args) < 3 and not syntax.keyword(call, "filter_params_fn")
        audit.respell(call, "$clip_optimizer_grad_norm_($self, $arguments)")
    if not is_known:
        audit.refuse(held_back.NO_EQUIVALENT, call, f"{quote(call)} has no equivalent in torch")
    return True


def _is_kept_to_load(call: ast.Call) -> bool:
    """One rank's share of such a snapshot goes on training, and the shares are others now."""
    target = syntax.assigned_to(call)
    takers = map(syntax.call_taking, reaching.reads_of(target) if isinstance(target, ast.Name) else [])
    return any(taker and syntax.last_name(taker.func) == "load_state_dict" for taker in takers)


def _is_under_ddp(audit: Audit, use: Use) -> bool:
    """Whether DDP holds all the optimizer's parameters that are in sight, and every forward with gradients uses it."""
    calls = [other for other in audit.run.uses if other.action is Action.CALL]
    wrappers = [other for other in calls if other.name in (vocabulary.DDP, "ShardedDataParallel")]
    wrapped = {module for other in wrappers for module in other.given(0, "module") if modules.is_module(module)}
    synced = {part for module in wrapped for part in modules.tree(module)}
    through_ddp = {other.node for other in calls if getattr(other.subject, "path", "") == vocabulary.DDP}
    if any(
        other.subject in wrapped and other.moment.has_gradients and other.node not in through_ddp for other in calls
    ):
        return False
    parameters = [item.original or item for item in contents(use.subject) if modules.is_parameter(item)]
    return bool(wrappers) and synced.issuperset(parameters)


def _training(arguments: str, net: str = "mlp()", moved: str = "net", then: str = "") -> str:
    return f"""
        from fairscale.optim import OSS

        net = {net}
        optimizer = OSS({arguments}, lr=0.01)
        model = nn.parallel.DistributedDataParallel({moved})
        train(model, optimizer)
        {then}
        """


_RESUMING = """optimizer.consolidate_state_dict(recipient_rank=0)
        if dist.get_rank() == 0:
            torch.save(optimizer.state_dict(), "private.pt")
        dist.barrier()
        train(model, optimizer)
        optimizer.load_state_dict(torch.load("private.pt"))
        train(model, optimizer)"""
_CLIPPING = """model(batch(0)).sum().backward()
        print(optimizer.clip_grad_norm(0.1).item())
        optimizer.step()
        save(model)"""
EXAMPLES = [
    Example("clipped", _training("net.parameters()", then=_CLIPPING)),
    Example("trained and resumed", _training("net.parameters(), optim=torch.optim.Adam, eps=1e-3", then=_RESUMING)),
    Example("an option of its own", _training("net.parameters(), broadcast_fp16=False"), "fs_compat FS302"),
    Example("an optimizer with norms", _training("net.parameters(), torch.optim.Adafactor"), "fs_compat FS304"),
    Example("of shards", _training("net.parameters()", "FSDP(mlp())", "mlp()"), "fs_compat FS304", runs=False),
    Example("an iterator in a group", _training("[{'params': net.parameters()}]"), "fs_compat FS302"),
    Example("a model that moves", _training("net.parameters()", moved="net.to('cpu')"), "fs_compat FS305"),
    Example(
        "a member of its own", _training("net.parameters()", then="optimizer.refresh_trainable()"), "fs_compat FS201"
    ),
    Example("a module outside DDP", _training("[*net.parameters(), *mlp().parameters()]"), "fs_compat FS304"),
]
