"""Decide which features of one group go to plain torch. A feature goes only if every use of it can."""

import ast
from collections.abc import Iterator
from pathlib import Path

from codemods.analysis import checkpointing, sharded_optimizer, sharding, syntax
from codemods.analysis.changes import Change, Member, Todo
from codemods.analysis.flow import library
from codemods.analysis.flow.evaluator import Flow
from codemods.analysis.flow.heap import TooTangledError
from codemods.analysis.flow.values import Box, Legacy, only
from codemods.analysis.models import Models
from codemods.analysis.naming import review_names
from codemods.analysis.outcomes import Target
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
    Feature.CHECKPOINTING: checkpointing.NAMES,
}
# Up to this many files, values are followed for the sake of advice even if the names alone hold everything back.
_SMALL_GROUP = 100
_MOST_BYTES = 5 * 2**20
_MOST_REASONS = 10
_OLDEST_TORCH = (2, 8)


class PlainTorch:
    def __init__(self, usage: Usage, staying: Staying, target: Target, unsafe: bool) -> None:
        self.features: list[Feature] = []
        self.changes: list[Change] = []
        self.findings: list[Finding] = []
        self.dead: dict[Reference, ast.AST] = {}
        self.star_importers: dict[syntax.Module, list[syntax.Module]] = {}
        self.minimum_torch: tuple[int, int] | None = None
        self._usage, self._staying, self._target, self._unsafe = usage, staying, target, unsafe
        self._sharding_needs = _OLDEST_TORCH
        self._followed: list[Path] = []
        self._other_target: Target | None = None  # One that would get the sharding through.

        candidates = [f for f in _KNOWN_NAMES if f in usage.features and f not in staying.features]
        reviews = {feature: self._review_names(feature) for feature in candidates}
        if candidates and (len(usage.paths) <= _SMALL_GROUP or any(not r.hazards for r in reviews.values())):
            try:
                reviews = self._review_with_values(candidates)
            except TooTangledError:
                for feature, review in reviews.items():
                    place = next(place for place in usage.places if place.feature is feature)
                    review.refuse(held_back.TOO_LARGE, place.node, "the code joined to this is too much to follow")
        for feature, review in reviews.items():
            self._conclude(feature, review)

    def _references(self, feature: Feature) -> list[Reference]:
        return [r for r in self._usage.references if r.feature is feature and r.symbol and r not in self.dead]

    def _review_names(self, feature: Feature) -> Review:
        return review_names(self._usage, self._staying, feature, _KNOWN_NAMES[feature], self._references(feature))

    def _review_with_values(self, candidates: list[Feature]) -> dict[Feature, Review]:
        project = self._usage.project
        self._followed = project.running_with(place.file for place in self._usage.places)
        if sum(path.stat().st_size for path in self._followed if path not in project.failures) > _MOST_BYTES:
            raise TooTangledError
        flow = Flow(project, project.load_all(self._followed), self._usage.references)
        broken = list(_never_worked(flow))
        self.findings += [remark.finding() for remark in in_order(broken)]
        dead = {syntax.function_of(remark.node) for remark in broken} & flow.uncalled
        self.dead = {r: f for r in self._usage.references for f in dead if syntax.contains(f, r.node)}
        models = Models(flow, dead)
        for module in flow.modules:
            for source in (source for star in module.star_imports for source in project.sources_of(star)):
                self.star_importers.setdefault(source, []).append(module)

        reviews: dict[Feature, Review] = {}
        for feature in candidates:
            review = reviews[feature] = self._review_names(feature)
            references = [r for r in self._references(feature) if r.name in _KNOWN_NAMES[feature]]
            for remark in broken:
                if models.runs(remark.node) and any(syntax.contains(remark.node, r.node) for r in references):
                    review.refuse(held_back.OPTIONS, remark.node, "this call cannot work, and its function is in use")
            if feature is Feature.SHARDING:
                self._add(review, self._review_sharding(models, references, review))
            elif feature is Feature.SHARDED_OPTIMIZER:
                self._add(review, sharded_optimizer.review_sharded_optimizer(models, references))
                self._tie_scaler_to_sharding(reviews)
            else:
                stays = Feature.SHARDING in self._usage.features and not self._passes(reviews.get(Feature.SHARDING))
                self._add(review, checkpointing.review_checkpointing(models, references, under_fs_compat=stays))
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
        review = sharding.review_sharding(models, references, self._target)
        self.findings += [remark.finding() for remark in in_order(review.mistakes)]
        self._sharding_needs = review.minimum_torch
        other = Target.FSDP1 if self._target is Target.FSDP2 else Target.FSDP2
        if review.hazards and not by_name.hazards and not sharding.review_sharding(models, references, other).hazards:
            self._other_target = other
        return review

    def _tie_scaler_to_sharding(self, reviews: dict[Feature, Review]) -> None:
        """Each library's scaler is made for its own shards."""
        scalers = [r.node for r in self._usage.references if r.name.endswith("GradScaler") and r not in self.dead]
        own, sharded = reviews[Feature.SHARDED_OPTIMIZER], reviews.get(Feature.SHARDING)
        if scalers and Feature.SHARDING in self._usage.features and self._passes(own) != self._passes(sharded):
            held = own if sharded is None or self._passes(own) else sharded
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
        suffix = f", so {feature.value} goes to fs_compat"
        if feature is Feature.SHARDING and self._other_target:
            suffix += f"; --target {self._other_target.value} would get through"
        hazards.sort(key=lambda hazard: hazard.is_doubt)
        self.findings += [hazard.finding(suffix) for hazard in hazards[:_MOST_REASONS]]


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
