"""`wrap` does nothing unless an `enable_wrap` of the same library has been entered."""

import ast

from codemods.engine import syntax
from codemods.engine.roles import Role
from codemods.engine.run import Use
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit, is_method
from codemods.rules.registry import Example, checks, claims

_TORCHS_OWN = ("torch.distributed.fsdp.wrap.wrap", "torch.distributed.fsdp.wrap.enable_wrap")


@claims(Role.CONTEXT)
def entering(audit: Audit, use: Use) -> bool:
    return is_method(use, "__enter__")


@checks()
def contexts(audit: Audit) -> None:
    for use in audit.run.calls_of("enable_wrap"):
        assert use.arguments is not None
        if use.arguments.positional or use.arguments.rest or "wrapper_cls" not in use.arguments.named.fields:
            audit.refuse(held_back.WRAP_CONTEXT, use.node, "torch's `enable_wrap` needs `wrapper_cls`, and keywords")
        for path in _TORCHS_OWN:
            for other in audit.calls_named(path):
                audit.doubt(held_back.WRAP_CONTEXT, other.node, "torch's own context is in use too; they would meet")
    for module in audit.run.files:
        for node in [*module.attributes.get("wrapper_config", []), *module.binders.get("wrapper_config", [])]:
            if isinstance(node, ast.Attribute) or isinstance(syntax.scope_of(node).node, ast.ClassDef):
                audit.refuse(held_back.WRAP_CONTEXT, node, "torch's `wrap` does not read `wrapper_config`")


EXAMPLES = [
    Example(
        "a context",
        """
        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(nn.Sequential(wrap(mlp()), mlp()))
        fit(model)
        """,
    ),
    Example("no wrapper class", "with enable_wrap():\n    wrap(mlp())", "fs_compat FS301", runs=False),
    Example(
        "torch's own wrap under fairscale's context",
        """
        from torch.distributed.fsdp.wrap import wrap as torch_wrap

        with enable_wrap(wrapper_cls=FSDP):
            model = FSDP(nn.Sequential(torch_wrap(nn.Tanh()), mlp()))
        fit(model)
        """,
        "fs_compat FS301",
    ),
    Example(
        "a class with its own wrapper_config",
        """
        class Block(nn.Linear):
            wrapper_config = {"reshard_after_forward": False}

        with enable_wrap(wrapper_cls=FSDP):
            model = wrap(nn.Sequential(wrap(Block(8, 8)), mlp()))
        fit(model)
        """,
        "fs_compat FS301",
    ),
]
