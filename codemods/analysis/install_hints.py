"""Messages that tell users to install fairscale, when what they would be missing is fs_compat."""

import ast
import re
from collections.abc import Iterator

from codemods.analysis import references
from codemods.engine import syntax
from codemods.engine.syntax import Module
from codemods.report.catalog import attention
from codemods.report.findings import Finding

_HINT = re.compile(r"\b(install|requir|need)\w*\b.*\bfairscale\b|\bfairscale\b.*\b(install|requir|need)", re.I | re.S)


def stale_hints(module: Module, guards: list[ast.Try] | None = None) -> Iterator[Finding]:
    """With `guards`, only those in their handlers: the rest of the file may be about fairscale still."""
    for node in module.all(ast.Constant):
        if isinstance(node.value, str) and _HINT.search(node.value) and syntax.call_taking(_whole_text(node)):
            is_concerned = guards is None or any(syntax.contains(guard, node) for guard in guards)
            if is_concerned and not references.is_ignored(node):
                message = "this asks for fairscale, and the code now imports fs_compat"
                yield Finding(attention.FAIRSCALE_ADVISED, syntax.locate(node), message)


def _whole_text(node: ast.AST) -> ast.AST:
    while isinstance(above := syntax.parent(node), ast.JoinedStr | ast.BinOp):
        node = above
    return node
