"""A count of parameters may be shown, though it is another number now."""

from codemods.engine import vocabulary
from codemods.engine.roles import Role
from codemods.engine.run import Use
from codemods.report.catalog import attention
from codemods.rules.audit import Audit, is_method
from codemods.rules.registry import Example, claims

_ARITHMETIC = ("operator", "sum", "int", "float", "round", "format")


@claims(Role.SHARD)
def counting(audit: Audit, use: Use) -> bool:
    if not is_method(use, "numel", "nelement"):
        return False
    if not audit.has_same_shards:
        audit.note(attention.PARAMETER_COUNT, use.node, "this prints another number now")
    return True


@claims(Role.SIZE)
def showing(audit: Audit, use: Use) -> bool:
    return audit.has_same_shards or use.name in _ARITHMETIC or vocabulary.only_shows(use.name)


EXAMPLES = [
    Example(
        "in the log",
        """
        import logging

        model = FSDP(mlp())
        logging.debug(f"{sum(p.numel() for p in model.parameters()) / 1e6} M")
        fit(model)
        """,
        "torch FS452",
        "torch",
    ),
    Example(
        "in a condition",
        "print(sum(p.numel() for p in FSDP(mlp()).parameters()) > 100)",
        "fs_compat FS304",
        "torch",
    ),
]
