"""Modules that cannot be seen, and those that torch refuses or treats differently."""

import collections

from codemods.analysis.review import quote
from codemods.engine import classes, modules, vocabulary
from codemods.engine.run import Action
from codemods.engine.values import UNKNOWN, Function, Object, Value, bare, only
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks

_OVERRIDES = (
    *("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", "parameters", "_apply"),
    *("named_parameters", "zero_grad", "__call__", "__getattr__", "__setattr__", "reshard", "unshard"),
    *("get_extra_state", "set_extra_state", "__new__"),
)


@checks()
def unseen(audit: Audit) -> None:
    for unit in audit.units:
        if not modules.is_module(bare(unit)):
            audit.doubt(held_back.UNSEEN_MODULE, unit.site, "the code of the module that is wrapped is not in sight")
    for module in audit.members:
        if classes.is_open(module):
            audit.doubt(held_back.UNSEEN_MODULE, module.site, f"this module extends `{module.path}`")
    for use in audit.run.uses:
        is_made_elsewhere = use.subject is UNKNOWN or (use.name.endswith("()") and vocabulary.is_foreign(use.name))
        if use.action is Action.CALL and use.moment.units and is_made_elsewhere:
            audit.doubt(held_back.UNSEEN_MODULE, use.node, f"{quote(use.node)} may run a module that is not in sight")


@checks()
def overrides(audit: Audit) -> None:
    for cls in {module.cls for module in audit.members if module.cls}:
        for name in _OVERRIDES:
            for function in only(Function, classes.defined(cls, name)):
                audit.doubt(held_back.MODEL_SHAPE, function.node, "torch's FSDP would call this at other times")


@checks()
def containers_as_units(audit: Audit) -> None:
    if not audit.is_fsdp2:
        return
    for unit in audit.units:
        if isinstance(unit.module, Object) and modules.has_no_forward(unit.module) and not unit.is_picked:
            audit.doubt(held_back.MODEL_SHAPE, unit.site, "`fully_shard` refuses a container that has no forward")


@checks()
def ties(audit: Audit) -> None:
    """fairscale untied weights that two units share."""
    owners: dict[Object, set[frozenset[Value]]] = collections.defaultdict(set)
    for module in audit.members:
        if module.path == modules.INSIDE_A_LAYER:
            continue
        for part in only(Object, modules.parts_of(module)):
            if not modules.is_unit_itself(part):
                owners[part].add(frozenset(unit.module for unit in module.units))
    for unit in audit.units:
        if len({parent.module for parent in unit.parents if not parent.is_picked}) > 1:
            audit.doubt(held_back.MODEL_SHAPE, unit.site, "torch refuses a unit that two others hold")
    for part, found in owners.items():
        if len(found) > 1:
            audit.doubt(held_back.MODEL_SHAPE, part.site, "these weights may be shared by two units")


EXAMPLES = [
    Example("a module from elsewhere", "import other\n\nFSDP(other.Net())", "fs_compat FS203", runs=False),
    Example(
        "a base class from elsewhere",
        "import other\n\nclass Net(other.Base):\n    def forward(self, x):\n        return x\n\nFSDP(Net())",
        "fs_compat FS203",
        runs=False,
    ),
    Example(
        "a layer from elsewhere",
        "import other\n\nFSDP(nn.Sequential(mlp(), other.Block()))(batch(0))",
        "fs_compat FS203",
        runs=False,
    ),
    Example(
        "an override",
        """
        class Net(nn.Linear):
            def _save_to_state_dict(self, *args):
                super()._save_to_state_dict(*args)

        fit(FSDP(Net(8, 8)))
        """,
        "fs_compat FS308",
    ),
    Example("a list as a unit", "save(FSDP(nn.ModuleList([mlp()])))", "fs_compat FS308", "torch"),
    Example(
        "weights tied across units",
        """
        first, second = nn.Linear(8, 8), nn.Linear(8, 8)
        second.weight = first.weight
        FSDP(nn.Sequential(FSDP(first), second))
        """,
        "fs_compat FS308",
        runs=False,
    ),
    Example(
        "a unit under two roots",
        "shared = FSDP(mlp())\nFSDP(nn.Sequential(shared, mlp())), FSDP(nn.Sequential(shared, mlp()))",
        "fs_compat FS308",
        runs=False,
    ),
]
