"""A set has another order in each process."""

from codemods.analysis.review import Remark, quote
from codemods.engine.values import Container, only
from codemods.report.catalog import attention
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks


@checks()
def set_order(audit: Audit) -> None:
    for wrap in audit.roles.wraps.values():
        for loop in wrap.moment.loops:
            source = getattr(loop.node, "iter", None)
            if source and any(each.kind == "set" for each in only(Container, audit.run.seen[source])):
                message = f"modules are wrapped in the order of the set {quote(source)}"
                audit.mistakes.append(Remark(attention.SET_ORDER, source, message))


EXAMPLES = [
    Example(
        "names in a set",
        """
        net = nn.Sequential(mlp(), mlp())
        for name in {"0"}:
            net.add_module(name, FSDP(net.get_submodule(name)))
        fit(FSDP(net))
        """,
        "torch FS402",
    ),
]
