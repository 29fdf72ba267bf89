"""Decide whether one group's sharding and sharded optimizer go to plain torch: only if every use of them can."""

import ast
import functools

from codemods.analysis.changes import Change, Todo
from codemods.analysis.naming import review_names
from codemods.analysis.never_worked import broken_calls, is_never_named
from codemods.analysis.outcomes import Choices, Target
from codemods.analysis.references import Reference, helpers_in
from codemods.analysis.review import Review, in_order
from codemods.analysis.staying import Staying
from codemods.analysis.usage import Usage
from codemods.engine import syntax
from codemods.engine.follow import Follower, follow
from codemods.engine.roles import Role, Roles
from codemods.engine.run import Use
from codemods.report.catalog import held_back
from codemods.report.findings import Finding
from codemods.rules.audit import Audit
from codemods.rules.judge import NAMES, judge
from fs_compat._tables.names import Feature

# Up to this size, values are followed for the sake of advice even if the names alone hold everything back.
_SMALL_BYTES = 50 * 2**10
_EFFORT_IF_UNSAFE = 10


class PlainTorch:
    def __init__(
        self, usage: Usage, staying: Staying, candidates: list[Feature], choices: Choices, *, is_reentrant: bool
    ) -> None:
        """`is_reentrant` says that the group's checkpointing goes to the helper."""
        self.features: list[Feature] = []
        self.changes: list[Change] = []
        self.minimum_torch: tuple[int, int] | None = None
        self._usage, self._staying, self._candidates = usage, staying, candidates
        self._target, self._unsafe, self._is_reentrant = choices.target, choices.unsafe, is_reentrant

        broken = broken_calls([reference for reference in usage.references if reference.feature in candidates])
        self.findings: list[Finding] = [remark.finding() for remark in in_order(broken)]
        functions = {syntax.function_of(remark.node) for remark in broken}
        self._dead_functions = {function for function in functions if is_never_named(usage.project, function)}
        self.dead: dict[Reference, ast.AST] = {}
        for reference in usage.references:
            for function in self._dead_functions:
                if reference.feature in candidates and syntax.contains(function, reference.node):
                    self.dead[reference] = function

        reviews = {feature: self._review_names(feature) for feature in candidates if self._references(feature)}
        for remark in broken:
            if Feature.SHARDING in reviews and syntax.function_of(remark.node) not in self._dead_functions:
                reviews[Feature.SHARDING].refuse(held_back.OPTIONS, remark.node, "this call cannot work, and is in use")
        self._tie_scaler_to_sharding(reviews)
        audits = {}
        for feature, review in reviews.items():
            if review.passes(self._unsafe) or self._is_small:
                audits[feature] = self._audit(feature, self._target)
        advice = self._advice(reviews, audits)
        for feature, audit in audits.items():
            self._add(reviews[feature], audit)
        self._tie_scaler_to_sharding(reviews)
        for feature, review in reviews.items():
            if review.passes(self._unsafe):
                self._go_to_torch(feature, review, audits[feature].minimum_torch)
            else:
                self.findings += review.reasons_to_hold_back(feature, advice if feature is Feature.SHARDING else "")

    @property
    def _is_small(self) -> bool:
        paths = set(self._usage.paths) - self._usage.project.failures.keys()
        return sum(path.stat().st_size for path in paths) <= _SMALL_BYTES

    def _references(self, feature: Feature) -> list[Reference]:
        return [r for r in self._usage.references if r.feature is feature and r.symbol and r not in self.dead]

    def _review_names(self, feature: Feature) -> Review:
        references = self._references(feature)
        review = review_names(self._usage, self._staying, feature, NAMES[feature], references)
        names = {reference.name for reference in references}
        for reference in references:
            if reference.name in ("wrap", "auto_wrap") and "enable_wrap" not in names:
                message = "there is no `enable_wrap` among the files joined to this one"
                review.doubt(held_back.WRAP_CONTEXT, reference.node, message)
        return review

    @functools.cached_property
    def _run(self) -> Follower:
        usage = self._usage
        legacy: dict[ast.AST, str] = {each.node: each.name for each in usage.references if each.name}
        for module in usage.project.load_all(usage.project.loaded.intersection(usage.paths)):
            legacy |= helpers_in(module)
        seeds: list[ast.AST] = [each.node for feature in self._candidates for each in self._references(feature)]
        effort = _EFFORT_IF_UNSAFE if self._unsafe else 1
        return follow(usage.project, legacy, seeds, self._dead_functions, effort)

    @functools.cached_property
    def _roles(self) -> tuple[Roles, list[tuple[Role, Use]]]:
        self._run.budget = float("inf")  # The rules ask it questions too.
        roles = Roles(self._run)
        return roles, list(roles.uses())

    def _audit(self, feature: Feature, target: Target) -> Audit:
        references = [each for each in self._references(feature) if each.name in NAMES[feature]]
        is_followed = self._run.is_complete or self._unsafe
        roles, uses = self._roles if is_followed else (Roles(self._run), [])
        has_helpers = any(isinstance(node, ast.FunctionDef) for node in self._run.legacy)
        audit = Audit(
            run=self._run,
            roles=roles,
            uses=uses,
            references=references,
            target=target,
            has_reentrant_checkpoints=self._is_reentrant or has_helpers,
        )
        if not self._run.is_complete:
            place = self._references(feature)[0].node
            audit.doubt(held_back.TOO_LARGE, place, "the code that leads to and from this is too much to follow")
        if references and is_followed:
            judge(audit, feature)
        return audit

    def _advice(self, by_name: dict[Feature, Review], audits: dict[Feature, Audit]) -> str:
        audit = audits.get(Feature.SHARDING)
        if audit is None or audit.passes(self._unsafe) or by_name[Feature.SHARDING].hazards:
            return ""
        other = Target.FSDP1 if self._target is Target.FSDP2 else Target.FSDP2
        return "" if self._audit(Feature.SHARDING, other).hazards else f"; --target {other.value} would get through"

    def _add(self, review: Review, audit: Audit) -> None:
        review.hazards += audit.hazards
        review.notes += audit.notes
        review.changes += audit.changes
        self.findings += [remark.finding() for remark in in_order(audit.mistakes)]
        for change in audit.changes:
            if not self._staying.may_edit(change.node):
                review.refuse(held_back.ESCAPES, change.node, "this would have to change, and may not")

    def _tie_scaler_to_sharding(self, reviews: dict[Feature, Review]) -> None:
        """Each library's scaler is made for its own shards."""
        scalers = [r.node for r in self._usage.references if r.name.endswith("GradScaler") and r not in self.dead]
        if not scalers or Feature.SHARDING not in self._usage.features:
            return
        passing = [review for review in reviews.values() if review.passes(self._unsafe)]
        if len(passing) == 1:
            passing[0].refuse(held_back.NO_EQUIVALENT, scalers[0], "the gradient scaler and FSDP must move together")

    def _go_to_torch(self, feature: Feature, review: Review, minimum_torch: tuple[int, int]) -> None:
        self.features.append(feature)
        self.changes += review.changes
        for hazard in in_order(review.hazards):
            self.findings.append(hazard.finding(" (rewritten anyway, and marked TODO)"))
            if self._staying.may_edit(hazard.node):
                self.changes.append(
                    Todo(hazard.node, f"{hazard.kind.name}; see `fs-migrate explain {hazard.kind.code}`")
                )
        self.findings += [note.finding() for note in in_order(review.notes)]
        self.minimum_torch = max(minimum_torch, self.minimum_torch or minimum_torch)
