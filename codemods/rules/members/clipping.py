"""`clip_grad_norm_`, by the norm over all ranks."""

import ast

from codemods.analysis.review import quote
from codemods.engine import syntax
from codemods.engine.roles import Role
from codemods.engine.run import Use
from codemods.engine.values import Unit
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit, is_method, is_root
from codemods.rules.registry import Example, claims

_TORCHS = "$torch.nn.utils.clip_grad_norm_($self.parameters(), $arguments)"
_HELPER = "$clip_sharded_grad_norm_($self, $arguments)"


@claims(Role.UNIT)
def clipping(audit: Audit, use: Use) -> bool:
    if not is_method(use, "clip_grad_norm_") or not is_root(use.subject) or not isinstance(use.node, ast.Call):
        return False
    if audit.is_fsdp2:
        if not all(isinstance(receiver, Unit) for receiver in audit.receivers(use.node)):
            audit.refuse(held_back.MEMBER, use.node, f"{quote(use.node)} may also clip something else")
        # torch's function gives a DTensor, and fails on offloaded shards and on other norms of empty ones.
        is_simple = len(use.node.args) + len(use.node.keywords) == 1 and not syntax.has_unpacking(use.node)
        is_result_unused = isinstance(syntax.parent(use.node), ast.Expr)
        audit.respell(use.node, _TORCHS if is_simple and is_result_unused and not audit.may_offload else _HELPER)
    return True


EXAMPLES = [
    Example(
        "after a forward with no backward",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        print(model(batch(0)).sum().item(), float(model.clip_grad_norm_(1.0, 1)))
        model(batch(0)).sum().backward()
        with torch.no_grad():
            model(batch(1))
        model.clip_grad_norm_(0.5)
        print(f"{model.clip_grad_norm_(0.1):.4f}")
        optimizer.step()
        save(model)
        """,
    ),
    Example(
        "a call that may also clip something else",
        """
        model = FSDP(mlp())
        model(batch(0)).sum().backward()
        for clipped in [model, mlp()][:1]:
            print(clipped.clip_grad_norm_(0.1).item())
        """,
        "fs_compat FS303",
        "torch",
    ),
]
