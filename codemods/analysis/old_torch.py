"""torch's own checkpointing spellings of 2022, which today's torch no longer accepts."""

import ast

from codemods.analysis.changes import Change, OldTorchName, OldTorchOffload
from codemods.analysis.references import is_ignored
from codemods.engine import syntax
from codemods.engine.syntax import Module

WORDS = ["algorithms._checkpoint"]
_HOME = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_OLD_APPLY, _APPLY = "apply_activation_checkpointing_wrapper", "apply_activation_checkpointing"


def changes_in(module: Module) -> list[Change]:
    if WORDS[0] not in module.source.text:
        return []
    changes: list[Change] = []
    old_name = f"{_HOME}.{_OLD_APPLY}"
    aliases = [alias for alias in module.all(ast.alias) if syntax.imported_path(alias) == old_name]
    uses: list[ast.expr] = [*module.reads.get(_OLD_APPLY, []), *module.all(ast.Attribute)]
    # Code that knows both names already chooses between them itself.
    if _APPLY not in module.scope.bindings and not any(alias.name == _APPLY for alias in module.all(ast.alias)):
        renamed = [
            use for use in uses if syntax.last_name(use) == _OLD_APPLY and syntax.qualified_name(use) == old_name
        ]
        changes += [OldTorchName(node, _APPLY) for node in [*aliases, *renamed]]
    for call in module.all(ast.Call):
        if syntax.keyword(call, "offload_to_cpu"):
            is_partial = syntax.qualified_name(call.func) == "functools.partial" and bool(call.args)
            if syntax.qualified_name(call.args[0] if is_partial else call.func) == f"{_HOME}.checkpoint_wrapper":
                changes.append(OldTorchOffload(call, is_partial))
    return [] if any(is_ignored(change.node) for change in changes) else changes
