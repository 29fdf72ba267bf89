"""Whether FSDP and the wrap functions can go to one of torch's two engines."""

import dataclasses

from codemods.analysis.models import Models
from codemods.analysis.outcomes import Target
from codemods.analysis.references import Reference
from codemods.analysis.review import Remark, Review
from codemods.analysis.sharding import advice, members, parameters, recomputed, shape, state, wrapping
from codemods.analysis.sharding.context import Context
from codemods.analysis.sharding.options import Options
from codemods.analysis.sharding.units import Units
from codemods.analysis.sharding.unused import Unused
from codemods.analysis.sharding.wrapping import NAMES, NO_CONTEXT
from codemods.report.catalog import attention, held_back

__all__ = ["NAMES", "NO_CONTEXT", "ShardingReview", "review_sharding"]


@dataclasses.dataclass
class ShardingReview(Review):
    mistakes: list[Remark] = dataclasses.field(default_factory=list)  # They are reported wherever the code goes.
    minimum_torch: tuple[int, int] = (2, 9)  # Before it, `fully_shard` sums gradients over gloo.


def review_sharding(models: Models, references: list[Reference], target: Target, is_reentrant: bool) -> ShardingReview:
    review, units = ShardingReview(), Units(models)
    context = Context(units, Options(units, target, review), target, review)
    wrapping.review_contexts(context)
    shape.review_shape(units, context.options, target, review)
    members.review_members(context)
    state.review_optimizers(context)
    parameters.review_parameters(context)
    if is_reentrant or "checkpoint_wrapper" in models.flow.helpers.values():
        recomputed.review_checkpoints(context)
    advice.note_differences(context)
    review.mistakes += advice.mistakes(context)

    sharder = "fully_shard" if context.is_fsdp2 else "FullyShardedDataParallel"
    if _needs_zero_gradients(context):
        sharder, review.minimum_torch = "shard", (2, 13)
        review.note(attention.NEEDS_NEWER_TORCH, units.sites[0], "the helper `shard` needs torch 2.13")
    elif not context.is_fsdp2:
        review.minimum_torch = (2, 8)
        if all(context.options.may_be("flatten_parameters", wanted) for wanted in (True, False)):
            _review_mixed_flattening(context)
    wrapping.rename(context, references, sharder)
    review.changes += context.options.changes(wrapping.review_casting(context))
    return review


def _needs_zero_gradients(context: Context) -> bool:
    """A flattened unit gave zero gradients to its unused parameters; an unflattened one gave none."""
    flattens = context.options.may_be("flatten_parameters", True)
    may_not_flatten = context.options.may_be("flatten_parameters", False)
    unused = Unused(context.units)
    if not context.is_fsdp2:
        if unused.parameters and may_not_flatten:
            message = "FSDP1 would give zero gradients to unused parameters that are not flattened"
            context.review.doubt(held_back.UNUSED_PARAMETERS, context.units.sites[0], message)
        return False
    if not flattens or not unused.parameters:
        return False
    if may_not_flatten:
        message = "some parameters may go unused, and only some units are flattened"
        context.review.doubt(held_back.UNUSED_PARAMETERS, context.units.sites[0], message)
    for cls in unused.units:
        context.review.doubt(held_back.UNUSED_PARAMETERS, cls, "a step may skip both a unit and other parameters")
    return True


def _review_mixed_flattening(context: Context) -> None:
    spellings = {entry.text if entry else "True" for entry in context.options.entries("flatten_parameters")}
    if len(spellings) > 1:
        message = "FSDP1 refuses a model in which only some units are flattened"
        context.review.doubt(held_back.OPTIONS, context.units.sites[0], message)
