"""Whether code depends on the exact names of parameters, which wrappers change."""

import ast

from codemods.analysis import reaching, syntax
from codemods.analysis.flow.evaluator import Flow
from codemods.analysis.flow.values import Const

_WRAPPER_WORDS = "._fsdp_wrapped_module._fpw_module._flat_param_0"


def name_reads(call: ast.Call) -> list[ast.Name] | None:
    """Where the names from a call such as `named_parameters()` are read; None if they cannot be followed."""
    loop = syntax.parent(call)
    if not isinstance(loop, ast.For | ast.comprehension) or not isinstance(loop.target, ast.Tuple):
        return None
    name = loop.target.elts[0]
    return reaching.reads_of(name) if isinstance(name, ast.Name) else None


def survives_wrappers(flow: Flow, read: ast.Name) -> bool:
    """Whether a name is only tested for a word that no wrapper adds or splits, as in `"bias" in name`."""
    above = syntax.parent(read)
    if isinstance(above, ast.Compare) and above.comparators == [read] and isinstance(above.ops[0], ast.In | ast.NotIn):
        words = flow.of(above.left)
    elif syntax.last_name(above) == "endswith" and (call := syntax.call_of(above)) and call.args:
        words = flow.of(call.args[0])
    else:
        return False
    return all(
        isinstance(word, Const)
        and isinstance(word.value, str)
        and "." not in word.value[1:]
        and word.value.lstrip(".") not in _WRAPPER_WORDS
        for word in words
    )
