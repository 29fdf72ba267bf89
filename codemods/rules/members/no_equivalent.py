"""Members of fairscale's FSDP that no rewrite exists for, so that --unsafe cannot help."""

from codemods.engine.roles import Role
from codemods.engine.run import Use
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, claims

_MEMBERS = {
    *("local_metadata_dict", "consolidate_shard_weights", "set_gradient_divide_factors", "assert_state"),
    *("append_shared_param", "non_shared_params", "params_with_grad", "_reset_lazy_init", "_lazy_init"),
}


@claims(Role.UNIT)
def no_equivalent(audit: Audit, use: Use) -> bool:
    if use.name not in _MEMBERS:
        return False
    audit.refuse(held_back.NO_EQUIVALENT, use.node, f"torch has no `{use.name}`")
    return True


EXAMPLES = [Example("metadata", "print(sorted(FSDP(mlp()).local_metadata_dict()))", "fs_compat FS201")]
