"""Options that torch takes for one unit, but not as these units mix them."""

from codemods.engine import syntax
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks
from fs_compat._tables.options import BY_NAME


@checks()
def combinations(audit: Audit) -> None:
    if not audit.is_fsdp2 and len(_spellings(audit, "flatten_parameters")) > 1:
        audit.doubt(held_back.OPTIONS, audit.units[0].site, "FSDP1 refuses a model that is only partly flattened")
    if audit.has_own_group and len(_spellings(audit, "process_group")) > 1:
        audit.doubt(held_back.OPTIONS, audit.units[0].site, "the units are sharded over different process groups")


def _spellings(audit: Audit, option: str) -> set[str]:
    found = set()
    for unit in audit.units:
        keywords = unit.options.keywords.get(option, set())
        found |= {syntax.text_of(keyword.value or keyword.place) for keyword in keywords}
        if not keywords:
            found.add(repr(BY_NAME[option].default))
    return found


EXAMPLES = [
    Example(
        "flat and unflattened units",
        "fit(FSDP(nn.Sequential(FSDP(mlp(), flatten_parameters=False), mlp())))",
        "torch",
        "fs_compat FS302",
    ),
    Example(
        "two process groups",
        "fit(FSDP(nn.Sequential(FSDP(mlp(), process_group=dist.new_group([0, 1])), mlp())))",
        "fs_compat FS302",
    ),
]
