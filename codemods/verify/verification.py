"""Run both versions of a project, and reach a verdict."""

import dataclasses
import math
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path

from codemods.report.patch import readable_lines
from codemods.verify import notes, versions
from codemods.verify.environment import Environment, remove
from codemods.verify.probe.protocol import Comparison, Quantity
from codemods.verify.request import Request, VerifyError, locate, writable_folders
from codemods.verify.result import Result, Verdict, count, describe, fails
from codemods.verify.runner import Runner
from codemods.verify.runs import ORIGINAL, REWRITE, Run
from codemods.verify.verdict import add_faults_of_precision, failures_in, judged, leave_out_saved, when

_LARGEST_DIFFED_FILE = 1 << 20


def verify(
    request: Request,
    environment: Environment,
    announce: Callable[[str], None] = lambda _: None,
    warn: Callable[[str], None] = lambda _: None,
    original_environment: Environment | None = None,
) -> Result:
    """Raises VerifyError if the comparison cannot be started."""
    scratch = Path(tempfile.mkdtemp(dir=environment.scratch, prefix=""))
    verification = _Verification(request, original_environment or environment, environment, scratch, announce)
    if environment.isolation == "none":
        warn(notes.NO_ISOLATION)
    result = verification.conclude()
    remove(scratch)  # After an error ranks may still be writing here, and the environment removes it once they end.
    return result


class _Verification:
    def __init__(
        self, request: Request, old: Environment, new: Environment, scratch: Path, announce: Callable[[str], None]
    ) -> None:
        self._request, self._old, self._new, self._announce = request, old, new, announce
        project, command = locate(request)
        writable = writable_folders(request, project)
        if request.alias:
            self._versions = versions.Versions({}, {}, needs_fairscale=False, notes=[])
            subject = "the same under fs_compat.install()"
        elif request.against is None:
            self._versions = versions.by_rewriting(request, project)
            subject = f"its rewrite for --target {request.settings.target.value}"
        else:
            self._versions = versions.by_revision(request.against, project, scratch)
            subject = f"the working tree, against {request.against}"
        self._runner = Runner(request, project, command, writable, self._versions, scratch)
        self._blank = Result(shlex.join(command), subject, _diff(self._versions), device=new.device)
        self._notes = list(self._versions.notes)

    def conclude(self) -> Result:
        self._check_environments()
        original = self._run(ORIGINAL, self._old)
        self._blank.ranks = original.ranks
        self._require_fairscale(original)
        result = self._failure(original, excused=original.raised_after_loop)
        if not result:
            rewrite = self._run(REWRITE, self._new, must_finish=original.exit["ending"] != "slow")
            result = self._failure(rewrite, excused=_fails_alike(original, rewrite), original=original)
            if not result:
                comparison = self._compare(original, rewrite)
                if self._share_seeds_if_needed(comparison, original):
                    return self.conclude()
                result = self._judge(comparison, original, rewrite, self._old)
                if self._old is not self._new:
                    result = self._with_cause(result, original, rewrite)
                if self._new.device == "cuda":
                    result.costs = (original.cost(), rewrite.cost())
            if not result.verdict.passes:
                result.fairscale_faults = notes.fairscale_faults(rewrite)
            result.doubts = notes.with_evidence(self._versions.doubts, original)
            self._notes += notes.on_imports(rewrite) + notes.on_writes(rewrite)
        if self._new.isolation == "none":
            self._notes.append(notes.NO_ISOLATION)
        result.notes = list(dict.fromkeys([*notes.on_writes(original), *self._notes]))
        if not result.verdict.passes:
            result.fairscale_faults = notes.fairscale_faults(original) or result.fairscale_faults
        return result

    def _check_environments(self) -> None:
        for environment in (self._old, self._new):
            if environment.device == "cuda" and not environment.installed["gpus"]:
                raise VerifyError(f"--device cuda needs a GPU, and the torch of {environment.python} sees none")
        if self._request.alias and not self._old.installed["fairscale"]:
            raise self._lack_of_fairscale()

    def _require_fairscale(self, original: Run) -> None:
        """Also where a `try` hides its absence, as the original would then not be the real one."""
        if original.values("no_fairscale", "place") or (
            original.failed and "named 'fairscale'" in original.last_words()
        ):
            raise self._lack_of_fairscale()

    def _lack_of_fairscale(self) -> VerifyError:
        command = self._old.install_command("--no-build-isolation", "fairscale==0.4.13")
        return VerifyError(f"the original needs fairscale, which {self._old.python} lacks: {command}")

    def _run(self, side: str, environment: Environment, *, must_finish: bool = False, why: str = "") -> Run:
        self._announce(f"Running the {side}{why}")
        run = self._runner.run(side, environment, must_finish)
        if run.failed and environment.device == "cuda" and run.ranks > (gpus := environment.installed["gpus"]):
            self._notes.append(f"There are {run.ranks} ranks and {count(gpus, 'GPU')}; see --ranks.")
        return run

    def _failure(self, run: Run, excused: bool, original: Run | None = None) -> Result | None:
        """Why the run has nothing to compare. A failure is `excused` if it may come of ending a loop early."""
        if run.lacked_room or (run.failed and not excused):
            summary, excerpts = run.failure()
            return dataclasses.replace(self._blank, summary=summary, excerpts=excerpts)
        events = run.journal.events
        if events("step"):
            return None
        summary = f"The {run.side} ended without a step of any torch.optim.Optimizer"
        if (events("optimizer") and events("backward")) or (original and original.journal.events("step")):
            return dataclasses.replace(self._blank, summary=f"{summary}.")
        if not events("call", "save"):
            return dataclasses.replace(self._blank, summary=f"{summary}, a call of a module, or a save.")
        return None

    def _compare(self, first: Run, second: Run) -> Comparison:
        self._announce("Comparing")
        got_as_far = {first.exit["ending"], second.exit["ending"]} in ({"finished"}, {"stopped"})
        return self._new.compare(first.folder, second.folder, got_as_far)

    def _share_seeds_if_needed(self, comparison: Comparison, original: Run) -> bool:
        failures = failures_in(comparison)
        starts_apart = any(m["quantity"] == Quantity.START for m in failures)
        if failures and not original.journal.events("step"):  # Then the start shows only in the first output.
            starts_apart = failures[0]["name"].startswith("call 1 ")
        if starts_apart and not self._runner.seeds and (seeds := _seeds_of_rank_0_if_ranks_differ(original)):
            self._runner.seeds = seeds
            self._notes.append(
                "The script seeds each rank differently before it builds the model, and the two sides cut their shards "
                "elsewhere, so their random starts differ. They were compared with rank 0's seed on every rank."
            )
            return True
        return False

    def _judge(self, comparison: Comparison, original: Run, rewrite: Run, environment: Environment) -> Result:
        """`environment` is the one in which this original ran."""
        if self._request.alias:
            if not original.journal.events("fairscale_imported"):
                comparison["obstacles"].insert(0, "Nothing imports fairscale, so both runs were of the same code.")
        elif (rewrite.job["watched"] or self._request.against is None) and not rewrite.journal.events("loaded"):
            same = "The script imports none of the changed files, so both runs were of the same code."
            comparison["obstacles"].insert(0, same)
        if any(map(fails, comparison["measures"])):
            repeat = self._run(ORIGINAL, environment, why=" again, to see whether it repeats itself")
            if unsteady := self._without_what_varies(comparison, original, repeat):
                if not (notes.fairscale_faults(original) and self._repeats_itself(rewrite)):
                    return unsteady
                self._notes.append("Two runs of the original differ too, while the rewrite repeats itself.")
        add_faults_of_precision(comparison, original, rewrite)
        return judged(self._blank, comparison, original, rewrite)

    def _repeats_itself(self, rewrite: Run) -> bool:
        """Then what varies in the original is fairscale's doing, and not the script's."""
        repeat = self._run(REWRITE, self._new, why=" again, to see whether it repeats itself")
        if repeat.failed or repeat.lacked_room:
            return False
        return all(measure["quantity"] == Quantity.SAVED for measure in failures_in(self._compare(rewrite, repeat)))

    def _without_what_varies(self, comparison: Comparison, original: Run, repeat: Run) -> Result | None:
        """Drop saved entries, such as times, in which the original differs from itself. Say so if its training does."""
        result = dataclasses.replace(self._blank, comparison=comparison)
        if repeat.lacked_room or (repeat.failed and not original.failed):
            sentence, result.excerpts = repeat.failure()
            result.summary = sentence
            if not repeat.lacked_room:
                result.summary = f"The script is not repeatable. When it ran again: {sentence}"
            return result
        between = self._compare(original, repeat)
        if training := [measure for measure in failures_in(between) if measure["quantity"] != Quantity.SAVED]:
            result.summary = (
                f"The script is not repeatable. Two runs of the original differ {when(training[0])}in "
                f"{describe(training[0])}. Look for a seed taken from the clock, or for files that one run leaves to "
                "the next."
            )
            return result
        # A GPU's kernels make every weight vary a little. Those must still be compared, and only numbers have a detail.
        on_gpu = self._new.device == "cuda"
        varying = [m for m in between["measures"] if m["error"] and (not on_gpu or fails(m) or m["detail"])]
        names = [measure["name"] for measure in varying if measure["quantity"] == Quantity.SAVED]
        leave_out_saved(comparison, names, "it differs between runs of the original.")
        return None

    def _with_cause(self, across: Result, original: Run, rewrite: Run) -> Result:
        """Tell the migration from the upgrade, by running the original in the new environment too."""
        old, new = (f"torch {environment.installed['torch']}" for environment in (self._old, self._new))
        self._notes.append(
            f"The original ran on {old} with fairscale {self._old.installed['fairscale']}, and the rewrite on {new}."
        )
        if across.verdict is not Verdict.DIFFERENT or not across.comparison:
            return across
        comparison, failures = across.comparison, failures_in(across.comparison)
        is_random = not comparison["drew_alike"] or failures[0]["quantity"] == Quantity.START
        self._runner.lend_fairscale(self._old)
        control = self._run(ORIGINAL, self._new, why=f" on {new}")
        if failure := self._failure(control, excused=_fails_alike(original, control), original=original):
            across.excerpts = failure.excerpts
            across.summary += f" The cause may be the migration or the upgrade, as the original does not run on {new}."
            if is_random:
                across.verdict = Verdict.UNKNOWN
                across.summary += " The two sides drew other random numbers, so load fixed weights and data, and retry."
            return across
        within = self._judge(self._compare(control, rewrite), control, rewrite, self._new)
        if within.verdict is Verdict.DIFFERENT:
            within.cause = "migration"
            within.summary += f" The cause is the migration: this is with both sides on {new}."
        if not within.verdict.passes:
            return within
        if all(measure["quantity"] == Quantity.SAVED and math.isinf(measure["error"]) for measure in failures):
            # Such as the keys of a scheduler's state.
            leave_out_saved(comparison, [m["name"] for m in failures], f"it differs between {old} and {new}.")
            return judged(self._blank, comparison, original, rewrite)
        if is_random:
            within.cause = "random numbers"
            within.scope += f" Both sides ran on {new}."
            within.summary += (
                f" That is with both sides on {new}: {old} initialises or draws random numbers differently, which is "
                "no fault of the migration."
            )
            within.not_compared.insert(
                0, f"The upgrade itself. The run on {old} differs {when(failures[0])}in {describe(failures[0])}."
            )
            return within
        across.cause = "upgrade"
        across.summary += f" The cause is the upgrade from {old}, not the migration: on {new} the two sides agree."
        return across


def _fails_alike(first: Run, second: Run) -> bool:
    ways = {(run.exit["ending"], run.last_words().partition(":")[0]) for run in (first, second)}
    return second.raised_after_loop and len(ways) == 1


def _seeds_of_rank_0_if_ranks_differ(run: Run) -> list[int]:
    ranks = run.journal.ranks()
    seeds = {ranks.get(event["pid"], 0): event["seeds"] for event in run.journal.events("seeded")}
    return seeds.get(0, []) if any(own != seeds.get(0) for own in seeds.values()) else []


def _diff(both: versions.Versions) -> list[str]:
    lines = []
    for name in both.original:
        old, new = both.original[name] or b"", both.rewritten[name] or b""
        if b"\0" in old + new or max(len(old), len(new)) > _LARGEST_DIFFED_FILE:
            old, new = (b"(%d bytes, not shown)\n" % len(data) for data in (old, new))
        lines += readable_lines(name, old, new)
    return lines
