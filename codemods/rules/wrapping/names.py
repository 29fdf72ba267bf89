"""What each of fairscale's sharding names becomes."""

import ast

from codemods.analysis.changes import UseHelper, UseTorchName
from codemods.engine import syntax
from codemods.engine.conditions import FSDP
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Legacy
from codemods.report.catalog import attention, held_back
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks, claims

_DEFAULT_POLICY = "default_auto_wrap_policy"
_CLASS_TESTS = {"isinstance", "issubclass", "typing.cast"}


@claims(Role.LEGACY)
def calls_and_tests(audit: Audit, use: Use) -> bool:
    return use.action is Action.CALL or (use.action is Action.PASS and use.name == "isinstance")


@checks()
def rename(audit: Audit) -> None:
    sharder, unit_class = ("shard", "FSDPModule") if audit.is_fsdp2 else ("shard_fsdp1", "FSDP")
    for reference in audit.references:
        node = reference.node
        if reference.name == FSDP and _is_used_as_class(node):
            audit.changes.append(UseTorchName(node, reference, unit_class))
        elif reference.name == FSDP:
            audit.changes.append(UseHelper(node, reference, sharder))
        elif reference.name == _DEFAULT_POLICY:
            audit.changes.append(UseTorchName(node, reference, "size_based_auto_wrap_policy"))
        elif reference.name != "auto_wrap":
            audit.changes.append(UseTorchName(node, reference, reference.name))
    classes_in_sight = {reference.node for reference in audit.references if _is_used_as_class(reference.node)}
    for use in audit.uses_of(Role.LEGACY):
        if use.name == "isinstance" and use.subject == Legacy(FSDP) and classes_in_sight.isdisjoint(ast.walk(use.node)):
            audit.refuse(held_back.DYNAMIC_NAME, use.node, "FSDP is used as a class under another name")


@checks()
def needs_newer_torch(audit: Audit) -> None:
    if not audit.is_fsdp2 or not audit.units:
        return
    major, minor = (2, 13) if audit.may_be("flatten_parameters", True) else (2, 9)
    audit.minimum_torch = major, minor
    audit.note(attention.NEEDS_NEWER_TORCH, audit.units[0].site, f"the helper `shard` needs torch {major}.{minor}")


def _is_used_as_class(node: ast.AST) -> bool:
    if syntax.is_annotation(node):
        return True
    if isinstance(syntax.parent(node), ast.Tuple | ast.BinOp):
        node = syntax.parent(node)
    call = syntax.call_taking(node)
    return call is not None and syntax.qualified_name(call.func) in _CLASS_TESTS


EXAMPLES = [
    Example(
        "FSDP as a class under another name",
        """
        wrappers = (FSDP, nn.parallel.DistributedDataParallel)
        print(isinstance(FSDP(mlp()), wrappers))
        """,
        "fs_compat FS204",
    ),
    Example(
        "each name, and FSDP in an annotation",
        """
        with enable_wrap(wrapper_cls=FSDP):
            model: FSDP = wrap(auto_wrap(mlp(), default_auto_wrap_policy))
        fit(model)
        """,
        "torch FS456",
        "torch",
    ),
]
