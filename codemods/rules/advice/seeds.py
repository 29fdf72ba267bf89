"""torch cuts the shards elsewhere, so a random start that differs by rank is another one now."""

import ast
import re

from codemods.engine import syntax, vocabulary
from codemods.engine.run import Action
from codemods.engine.values import RANK
from codemods.report.catalog import attention
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks

_SEEDING = re.compile(r"torch\.(random\.)?manual_seed|.*\.(set_seed|seed_everything)")


@checks()
def seeds(audit: Audit) -> None:
    if audit.has_same_shards or not audit.units:
        return
    last_load = max((use.time for use in audit.calls_named("load_state_dict")), default=0)
    built = [wrap.time for wrap in audit.roles.wraps.values()]
    built += [
        use.time for use in audit.run.uses[:last_load] if use.action is Action.CALL and vocabulary.layer_name(use.name)
    ]
    for use in audit.run.uses[: max(built)]:
        if use.action is Action.CALL and _SEEDING.fullmatch(use.name):
            # A rank from a command line cannot be followed, so its name counts too.
            is_named = any("rank" in syntax.last_name(node).lower() for node in ast.walk(use.node))
            if is_named or RANK in use.given(0, "seed"):
                audit.note(attention.SEED_BY_RANK, use.node, "the model may be built from this seed")


EXAMPLES = [
    Example(
        "seeded by rank, and then loaded",
        """
        torch.manual_seed(1 + dist.get_rank())
        model = FSDP(mlp())
        model.load_state_dict({name: torch.full_like(value, 0.1) for name, value in mlp().state_dict().items()})
        fit(model)
        """,
        "torch FS451",
        "torch",
    ),
]
