"""Printing an object, or asking whether it is there."""

from codemods.engine import vocabulary
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, claims


@claims(*(role for role in Role if role not in (Role.SHARD, Role.PARAMETER, Role.STATE, Role.SIZE)))
def showing(audit: Audit, use: Use) -> bool:
    return use.action is Action.PASS and vocabulary.only_shows(use.name)


@claims(*(role for role in Role if role is not Role.SIZE))
def testing(audit: Audit, use: Use) -> bool:
    return use.action is Action.PASS and use.name == "bool"


EXAMPLES = [
    Example(
        "a model in the log",
        """
        import logging

        model = FSDP(mlp())
        if model is not None:
            logging.getLogger(__name__).debug("model: %s", model)
            fit(model)
        """,
    ),
]
