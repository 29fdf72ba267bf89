"""What may be done to a module and its parameters before they are sharded, and wrapping it."""

import itertools
import re

from codemods.engine import modules, vocabulary
from codemods.engine.conditions import FSDP
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Object, Unit, bare, only
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit, is_method
from codemods.rules.registry import Example, claims

# They keep the module, or change how it runs.
_NOT_BEFORE = (
    *("torch.compile", "torch.jit.", "torch.fx.", "torch.ao.", "torch.optim.", "torch.nn.utils.prune", vocabulary.DDP),
    *("torch.nn.DataParallel", "torch.distributed.fsdp", "torch.nn.utils.parametrize."),
)
_COPIES = ("copy.deepcopy", "torch.optim.swa_utils.AveragedModel")
_HOOKS = re.compile(r"_?register_(?!forward_(pre_)?hook).*hook")
_ON_TENSORS = {"operator", "compare", "getitem", "iter", "unpack", "len", "sum", "?.copy_", "?.to", "?.type_as"}


@claims(Role.EARLY_MODULE, Role.EARLY_PARAMETER)
def before_wrapping(audit: Audit, use: Use) -> bool:
    if use.action is Action.PASS:
        return _is_kept_by_nobody(use)
    if use.action is Action.METHOD:
        return not _HOOKS.fullmatch(use.name) and use.name not in ("to", "compile", *vocabulary.CASTS)
    if use.action is Action.WRITE and modules.is_parameter(use.subject):
        return use.name in ("data", "requires_grad")  # torch makes new parameters, with no other attributes.
    return use.action is not Action.READ or use.name not in ("__dict__", "_parameters", "_modules")


def _is_kept_by_nobody(use: Use) -> bool:
    if use.name in (*_COPIES, FSDP, "len") or (use.name in _ON_TENSORS and modules.is_parameter(use.subject)):
        return True
    return use.name.startswith("torch.") and not use.name.startswith(_NOT_BEFORE)


@claims(Role.HOLDER)
def building_round_units(audit: Audit, use: Use) -> bool:
    if use.action is Action.PASS:
        return use.name == FSDP or bool(vocabulary.layer_name(use.name))
    adding = ("__init__", "__setitem__", "add_module", "register_module", "append", "extend", "insert", "update")
    return use.action is Action.WRITE or is_method(use, *adding, "register_buffer", "register_parameter")


@claims(Role.UNIT, Role.INNER_MODULE)
def putting_back(audit: Audit, use: Use) -> bool:
    """A loop that picks modules by name may have picked this parent too, if it works from the outside in."""
    parent = use.subject
    units = audit.roles.units_of(parent, use) if isinstance(parent, Object) else only(Unit, [parent])
    is_picked = all(unit.is_picked and not unit.is_automatic for unit in units)
    is_unnamed = use.action is Action.WRITE and not use.name
    return is_picked and bool(use.moment.loops) and (is_unnamed or is_method(use, "add_module", "__setitem__"))


@claims(Role.UNIT, Role.INNER_MODULE)
def wrapping_again(audit: Audit, use: Use) -> bool:
    """A loop or a policy that picks some modules is taken to have left out one that is wrapped later."""
    if use.action is not Action.PASS or use.name != FSDP:
        return False
    module = bare(use.subject)
    earlier = audit.roles.units_of(module, use) if isinstance(module, Object) else []
    if not all(unit.is_picked or _are_alternatives(audit.roles.wraps[unit], use) for unit in earlier):
        audit.doubt(held_back.MODEL_SHAPE, use.node, "this module may be sharded already")
    return True


def _are_alternatives(first: Use, second: Use) -> bool:
    """One call runs for each function that its callee may be, and each dict that its options may be."""
    calls = [{(use.node, use.moment.frame)} for use in (first, second)]
    for use, own in zip((first, second), calls, strict=True):
        own.update((site, outer) for (_, outer), (site, _) in itertools.pairwise(use.moment.calls))
    is_direct = (first.node, first.moment.frame) in calls[1] or (second.node, second.moment.frame) in calls[0]
    return is_direct and first.subject is second.subject


EXAMPLES = [
    Example(
        "weight norm, and an initialiser",
        """
        net = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 8))
        nn.init.normal_(net[1].weight, std=0.2)
        net[1].bias.data.zero_()
        net[1].weight = nn.Parameter(net[1].weight.data.clone().t())
        net.append(FSDP(mlp()))
        fit(FSDP(net))
        """,
    ),
    Example(
        "a hook on a parameter",
        "net = mlp()\nnet[0].weight.register_hook(lambda grad: 0 * grad)\nFSDP(net, flatten_parameters=False)",
        "fs_compat FS304",
        runs=False,
    ),
    Example(
        "picked by name",
        """
        net = nn.Sequential(nn.Sequential(mlp(), mlp()), mlp())
        for name in sorted(name for name, _ in net.named_modules() if re.fullmatch(r"0\\.\\d", name)):
            path, _, last = name.rpartition(".")
            parent = net.get_submodule(path)
            parent.add_module(last, FSDP(parent.get_submodule(last)))
        fit(FSDP(net))
        """,
    ),
    Example("wrapped twice", "save(FSDP(FSDP(mlp())))", "fs_compat FS308"),
    Example(
        "kept by a library",
        "import weakref\n\nnet = mlp()\nkept = weakref.ref(net)\nfit(FSDP(net))",
        "fs_compat FS202",
    ),
]
