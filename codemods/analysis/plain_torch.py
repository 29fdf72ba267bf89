"""Decide whether one group's sharding and sharded optimizer go to plain torch: only if every use of them can."""

import ast
from collections.abc import Iterator

from codemods.analysis import sharded_optimizer, sharding, syntax
from codemods.analysis.changes import Change, Member, Todo
from codemods.analysis.flow import library
from codemods.analysis.flow.evaluator import Flow
from codemods.analysis.flow.heap import TooTangledError
from codemods.analysis.flow.values import Box, Legacy, only
from codemods.analysis.models import Models
from codemods.analysis.naming import review_names
from codemods.analysis.outcomes import Choices, Target
from codemods.analysis.references import Reference
from codemods.analysis.review import Remark, Review, in_order, quote
from codemods.analysis.staying import Staying
from codemods.analysis.usage import Usage
from codemods.report.catalog import attention, held_back
from codemods.report.findings import Finding
from fs_compat._tables.names import Feature

_KNOWN_NAMES = {
    Feature.SHARDING: sharding.NAMES,
    Feature.SHARDED_OPTIMIZER: sharded_optimizer.NAMES,
}
# Up to this size, values are followed for the sake of advice even if the names alone hold everything back.
_SMALL_BYTES = 50 * 2**10
_MOST_BYTES = 5 * 2**20
_OLDEST_TORCH = (2, 8)


class PlainTorch:
    def __init__(
        self, usage: Usage, staying: Staying, candidates: list[Feature], choices: Choices, *, is_reentrant: bool
    ) -> None:
        """`is_reentrant` says that the group's checkpointing goes to the helper."""
        self.features: list[Feature] = []
        self.changes: list[Change] = []
        self.findings: list[Finding] = []
        self.dead: dict[Reference, ast.AST] = {}
        self.minimum_torch: tuple[int, int] | None = None
        self._usage, self._staying, self._is_reentrant = usage, staying, is_reentrant
        self._target, self._unsafe = choices.target, choices.unsafe
        self._sharding_needs = _OLDEST_TORCH
        self._followed = usage.project.running_with(place.file for place in usage.places)
        self._other_target: Target | None = None  # One that would get the sharding through.

        reviews = {feature: self._review_names(feature) for feature in candidates}
        self._tie_scaler_to_sharding(reviews)
        if self._size <= _SMALL_BYTES or any(map(self._passes, reviews.values())):
            try:
                reviews = self._review_with_values(candidates)
            except TooTangledError:
                for feature, review in reviews.items():
                    place = next(place for place in usage.places if place.feature is feature)
                    review.refuse(held_back.TOO_LARGE, place.node, "the code joined to this is too much to follow")
        for feature, review in reviews.items():
            self._conclude(feature, review)

    @property
    def _size(self) -> int:
        return sum(path.stat().st_size for path in self._followed if path not in self._usage.project.failures)

    def _references(self, feature: Feature) -> list[Reference]:
        return [r for r in self._usage.references if r.feature is feature and r.symbol and r not in self.dead]

    def _review_names(self, feature: Feature) -> Review:
        references = self._references(feature)
        review = review_names(self._usage, self._staying, feature, _KNOWN_NAMES[feature], references)
        if all(reference.name in ("wrap", "auto_wrap") for reference in references):
            for reference in references:
                review.doubt(held_back.WRAP_CONTEXT, reference.node, sharding.NO_CONTEXT)
        return review

    def _review_with_values(self, candidates: list[Feature]) -> dict[Feature, Review]:
        project = self._usage.project
        if self._size > _MOST_BYTES:
            raise TooTangledError
        flow = Flow(project, project.load_all(self._followed), self._usage.references)
        broken = list(_never_worked(flow))
        self.findings += [remark.finding() for remark in in_order(broken)]
        dead = {syntax.function_of(remark.node) for remark in broken} & flow.uncalled
        references = [reference for reference in self._usage.references if reference.feature in candidates]
        self.dead = {r: f for r in references for f in dead if syntax.contains(f, r.node)}
        models = Models(flow, dead)

        reviews: dict[Feature, Review] = {}
        for feature in candidates:
            review = reviews[feature] = self._review_names(feature)
            references = [r for r in self._references(feature) if r.name in _KNOWN_NAMES[feature]]
            for remark in broken:
                if models.runs(remark.node) and any(syntax.contains(remark.node, r.node) for r in references):
                    review.refuse(held_back.OPTIONS, remark.node, "this call cannot work, and its function is in use")
            if feature is Feature.SHARDING:
                self._add(review, self._review_sharding(models, references, review))
            else:
                self._add(review, sharded_optimizer.review_sharded_optimizer(models, references))
        self._tie_scaler_to_sharding(reviews)
        return reviews

    def _passes(self, review: Review | None) -> bool:
        return review is not None and review.passes(self._unsafe)

    def _add(self, review: Review, more: Review) -> None:
        review.hazards += more.hazards
        review.notes += more.notes
        review.changes += more.changes
        for change in more.changes:
            if not self._staying.may_edit(change.node):
                review.refuse(held_back.ESCAPES, change.node, "this would have to change, and may not")
            elif isinstance(change, Member):
                users = self._usage.project.importers[syntax.module_of(change.node).path].difference(self._followed)
                for path in users:
                    review.doubt(held_back.ESCAPES, change.node, f"{path.name} may bring other objects here")
        if more.changes:
            for path in self._usage.project.failures.keys() & set(self._followed):
                review.doubt(held_back.ESCAPES, more.changes[0].node, f"{path.name} may use this, and cannot be read")

    def _review_sharding(self, models: Models, references: list[Reference], by_name: Review) -> Review:
        review = sharding.review_sharding(models, references, self._target, self._is_reentrant)
        self.findings += [remark.finding() for remark in in_order(review.mistakes)]
        self._sharding_needs = review.minimum_torch
        other = Target.FSDP1 if self._target is Target.FSDP2 else Target.FSDP2
        may_pass = review.hazards and not by_name.hazards
        if may_pass and not sharding.review_sharding(models, references, other, self._is_reentrant).hazards:
            self._other_target = other
        return review

    def _tie_scaler_to_sharding(self, reviews: dict[Feature, Review]) -> None:
        """Each library's scaler is made for its own shards."""
        scalers = [r.node for r in self._usage.references if r.name.endswith("GradScaler") and r not in self.dead]
        own, sharded = reviews.get(Feature.SHARDED_OPTIMIZER), reviews.get(Feature.SHARDING)
        if scalers and Feature.SHARDING in self._usage.features and self._passes(own) != self._passes(sharded):
            held = own if self._passes(own) else sharded
            assert held is not None
            held.refuse(held_back.NO_EQUIVALENT, scalers[0], "the gradient scaler and FSDP must move together")

    def _conclude(self, feature: Feature, review: Review) -> None:
        hazards = in_order(review.hazards)
        if not self._references(feature) and any(reference.feature is feature for reference in self.dead):
            return
        if review.passes(self._unsafe):
            self.features.append(feature)
            self.changes += [
                *review.changes,
                *(
                    Todo(hazard.node, f"{hazard.kind.name}; see `fs-migrate explain {hazard.kind.code}`")
                    for hazard in hazards
                    if self._staying.may_edit(hazard.node)
                ),
            ]
            self.findings += [hazard.finding(" (rewritten anyway, and marked TODO)") for hazard in hazards]
            self.findings += [note.finding() for note in in_order(review.notes)]
            needs = self._sharding_needs if feature is Feature.SHARDING else _OLDEST_TORCH
            self.minimum_torch = max(needs, self.minimum_torch or needs)
            return
        advice = ""
        if feature is Feature.SHARDING and self._other_target:
            advice = f"; --target {self._other_target.value} would get through"
        self.findings += review.reasons_to_hold_back(feature, advice)


def _never_worked(flow: Flow) -> Iterator[Remark]:
    for call in flow.every(ast.Call):
        names = {legacy.name for legacy in only(Legacy, flow.of(call.func))}
        has_module = call.args or syntax.keyword(call, "module") or syntax.has_unpacking(call)
        if names & {*library.SHARDING_CALLS, "checkpoint_wrapper"} and not has_module:
            yield Remark(attention.NEVER_WORKED, call, f"{quote(call)} is given no module")
        elif "enable_wrap" in names and call.args and not syntax.has_unpacking(call):
            is_dict = only(Box, flow.of(call.args[0]))
            is_policy = "policy" in syntax.text_of(call.args[0]).lower()
            if is_dict or not (is_policy or syntax.keyword(call, "wrapper_cls")):
                yield Remark(attention.NEVER_WORKED, call, f"{quote(call)} takes a policy there, not options")
