"""With parameters offloaded from a GPU, each backward on fairscale overwrote the gradients of the last one."""

from codemods.report.catalog import attention
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks


@checks()
def offload(audit: Audit) -> None:
    if audit.is_fsdp2 and audit.may_offload and audit.calls_named("backward"):
        audit.note(attention.OFFLOADED_ACCUMULATION, audit.units[0].site, "gradients add up under offload")


EXAMPLES = [Example("training", "fit(FSDP(mlp(), mixed_precision=True, cpu_offload=True))", "torch FS454", "torch")]
