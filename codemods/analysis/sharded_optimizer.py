"""Whether `OSS` can become `ZeroRedundancyOptimizer`, and the sharded scaler torch's own."""

import ast

from codemods.analysis import syntax
from codemods.analysis.changes import UseTorchName, ZeroCall
from codemods.analysis.escapes import Escapes
from codemods.analysis.flow.values import Box, External, Legacy, Made, Method, Value, only
from codemods.analysis.models import Models
from codemods.analysis.references import Reference
from codemods.analysis.review import Review, quote
from codemods.report.catalog import held_back

_TORCH_NAMES = {"OSS": "ZeroRedundancyOptimizer", "ShardedGradScaler": "ShardedGradScaler"}
NAMES = set(_TORCH_NAMES)
_OSS, _SCALER = "fairscale.OSS", "fairscale.ShardedGradScaler"
_MEMBERS = {
    _OSS: {"step", "zero_grad", "param_groups", "consolidate_state_dict", "state_dict", "load_state_dict"},
    _SCALER: {"scale", "step", "update", "unscale_", "get_scale", "is_enabled", "state_dict", "load_state_dict"},
}
_ONLY_IN_OSS = {"broadcast_buffer_size", "broadcast_fp16", "force_broadcast_object"}


def review_sharded_optimizer(models: Models, references: list[Reference]) -> Review:
    review, flow = Review(), models.flow
    for reference in references:
        review.changes.append(UseTorchName(reference.node, reference, _TORCH_NAMES[reference.name]))
    for call in models.calls_of("OSS"):
        is_direct = flow.of(call.func) == {Legacy("OSS")}
        if not is_direct or len(call.args) > 3 or any(isinstance(item, ast.Starred) for item in call.args):
            review.refuse(held_back.OPTIONS, call, "these arguments cannot be translated")
        for name in _ONLY_IN_OSS & flow.arguments[call].named.keys():
            review.refuse(held_back.OPTIONS, call, f"torch has no `{name}`")
        unpacked = flow.arguments[call].named.keys() - {item.arg for item in call.keywords}
        if unpacked & {"optim", "group", "params"} or (
            flow.arguments[call].more_named and not syntax.argument(call, 1, "optim")
        ):
            review.refuse(held_back.OPTIONS, call, "the optimizer's class or group may be among the unpacked options")
        for group in only(Box, flow.unboxed(flow.arguments[call].get(0, "params"))):
            listed = flow.read((group, "params")) if group.kind == "dict" else set()
            if not all(isinstance(each, Box) and _is_list(each.site) for each in listed):
                review.doubt(
                    held_back.OPTIONS, group.site, "torch would use up an iterator in a group, and train nothing"
                )
        review.changes.append(ZeroCall(call, is_constructor=True))
    for call in models.calls_of("ShardedGradScaler"):
        if call.args:
            review.refuse(held_back.OPTIONS, call, "torch's scaler takes its arguments in another order")
        for site in models.calls_of("OSS"):
            review.doubt(held_back.NO_EQUIVALENT, site, "torch's sharded scaler is not made for this optimizer")
    _review_members(models, review)
    for node, _, reason in Escapes(models).of(_is_tracked, _may_take):
        review.doubt(held_back.ESCAPES, node, f"{quote(node)} {reason}")
    return review


def _is_list(site: ast.AST) -> bool:
    made_by = syntax.last_name(site.func) if isinstance(site, ast.Call) else ""
    return isinstance(site, ast.List | ast.ListComp | ast.BinOp) or made_by in ("list", "sorted")


def _review_members(models: Models, review: Review) -> None:
    for node in models.every(ast.Attribute):
        for made in only(Made, models.flow.of(node.value)):
            call = syntax.call_of(node)
            if made.path in _MEMBERS and node.attr not in _MEMBERS[made.path]:
                review.refuse(held_back.NO_EQUIVALENT, node, f"{quote(node)} has no equivalent in torch")
            elif made.path == _OSS and node.attr == "consolidate_state_dict":
                rank = syntax.argument(call, 0, "recipient_rank") if call else node
                if rank and not isinstance(rank, ast.Constant):
                    review.refuse(held_back.NO_EQUIVALENT, node, "torch consolidates on one fixed rank only")
                elif call and call.keywords:
                    review.changes.append(ZeroCall(call, is_constructor=False))
            elif made.path == _OSS and node.attr == "state_dict" and call and (call.args or call.keywords):
                review.refuse(held_back.NO_EQUIVALENT, call, "torch's `state_dict` takes no arguments")


def _is_tracked(value: Value, _: ast.AST) -> bool:
    return (isinstance(value, Made) and value.path in _MEMBERS) or (isinstance(value, Legacy) and value.name in NAMES)


def _may_take(callee: Value, value: Value) -> bool:
    is_schedule = isinstance(callee, External) and callee.path.startswith("torch.optim.lr_scheduler.")
    receiver = callee.receiver if isinstance(callee, Method) else None
    return isinstance(value, Made) and (
        is_schedule or (isinstance(receiver, Made) and receiver.path.endswith("Scaler"))
    )
