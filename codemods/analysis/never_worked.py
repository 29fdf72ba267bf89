"""Calls that raised on fairscale too. In a function that nothing names, they hold nothing back."""

import ast

from codemods.analysis.references import Reference
from codemods.analysis.review import Remark, quote
from codemods.engine import syntax
from codemods.engine.project import Project
from codemods.report.catalog import attention


def broken_calls(references: list[Reference]) -> list[Remark]:
    found = []
    for reference in references:
        call = syntax.call_of(reference.node)
        if call is None or syntax.has_unpacking(call):
            continue
        if reference.name in ("FullyShardedDataParallel", "wrap", "auto_wrap") and not syntax.argument(
            call, 0, "module"
        ):
            found.append(Remark(attention.NEVER_WORKED, call, f"{quote(call)} is given no module"))
        # Before 0.3.1 a policy alone was enough. Taking one for options only leaves its function as it is.
        has_only_options = call.args and not call.keywords and "policy" not in syntax.text_of(call.args[0]).lower()
        if reference.name == "enable_wrap" and has_only_options:
            found.append(Remark(attention.NEVER_WORKED, call, f"{quote(call)} takes a policy there, not options"))
    return found


def is_never_named(project: Project, function: ast.AST) -> bool:
    if not isinstance(function, ast.FunctionDef) or function.decorator_list or function.name.startswith("__"):
        return False
    for module in project.load_all(project.mentioning([function.name])):
        if function.name in module.reads or function.name in module.attributes:
            return False
    return True
