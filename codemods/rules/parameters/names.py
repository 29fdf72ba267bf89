"""Parameters by name. Wrappers add words to the names, and a flat unit has only one."""

import ast

from codemods.engine import reaching, syntax
from codemods.engine.roles import Role
from codemods.engine.run import Use
from codemods.engine.values import Const
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit, is_method
from codemods.rules.registry import Example, claims
from fs_compat._tables.wrappers import FLATTEN_CHILD, FSDP_CHILD

_WRAPPER_WORDS = f".{FSDP_CHILD}.{FLATTEN_CHILD}._flat_param_0"


@claims(Role.UNIT, Role.HOLDER)
def names(audit: Audit, use: Use) -> bool:
    if not is_method(use, "named_parameters") or use.moment.units or (use.arguments and use.arguments.everything()):
        return False
    reads = _reads_of_names(use.node)
    has_own_names = not audit.may_be("flatten_parameters", True)
    if reads is None or not all(has_own_names and _survives_wrappers(audit, read) for read in reads):
        audit.doubt(held_back.PARAMETERS_BY_HAND, use.node, "these parameters have other names in torch")
    elif audit.may_be_gathered(use):
        audit.doubt(held_back.OPTIMIZER_ORDER, use.node, "after a forward, this may miss the shards")
    return True


def _reads_of_names(call: ast.AST) -> list[ast.Name] | None:
    """None if they cannot be followed."""
    loop = syntax.parent(call)
    if not isinstance(loop, ast.For | ast.comprehension) or not isinstance(loop.target, ast.Tuple):
        return None
    name = loop.target.elts[0]
    return reaching.reads_of(name) if isinstance(name, ast.Name) else None


def _survives_wrappers(audit: Audit, read: ast.Name) -> bool:
    """Whether a name is only tested for a word that no wrapper adds or splits, as in `"bias" in name`."""
    above = syntax.parent(read)
    if isinstance(above, ast.Compare) and above.comparators == [read] and isinstance(above.ops[0], ast.In | ast.NotIn):
        words = audit.run.seen[above.left]
    elif syntax.last_name(above) == "endswith" and (call := syntax.call_of(above)) and call.args:
        words = audit.run.seen[call.args[0]]
    else:
        return False
    start = int(isinstance(above, ast.Attribute))  # The dot before the last word is there on both sides.
    for word in words:
        text = word.value if isinstance(word, Const) else None
        if not isinstance(text, str) or "." in text[start:] or text.lstrip(".") in _WRAPPER_WORDS:
            return False
    return True


_GROUPS = """
        model = FSDP(mlp(), flatten_parameters={})
        {}
        biases = [p for name, p in model.named_parameters() if "bias" in name]
        others = [p for name, p in model.named_parameters() if "bias" not in name]
        train(model, sgd([dict(params=others), dict(params=biases, weight_decay=0.0)]))
        """
EXAMPLES = [
    Example("unflattened", _GROUPS.format(False, "")),
    Example("flat", _GROUPS.format(True, ""), "fs_compat FS304"),
    Example("after a forward", _GROUPS.format(False, "model(batch(0))"), "fs_compat FS305", "torch"),
]
