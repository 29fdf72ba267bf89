"""Run both versions of a project, and reach a verdict."""

import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path

from codemods.report.patch import readable_lines
from codemods.verify import versions
from codemods.verify.copying import copy_project, copy_without_links, twins
from codemods.verify.environment import Environment, remove
from codemods.verify.probe.journal import Journal
from codemods.verify.probe.protocol import Comparison, Job, Measure, Quantity
from codemods.verify.request import Request, VerifyError, locate, writable_folders
from codemods.verify.result import Result, Verdict, count, describe, fails
from codemods.verify.runs import Run

ORIGINAL, REWRITE = "original", "rewrite"
_LARGEST_DIFFED_FILE = 1 << 20
_NO_ISOLATION = (
    "This system offers no isolation (a mount namespace, or Landlock of Linux 6.2), so compiled code and other "
    "programs can still change real files by their absolute paths. Data is copied, and of the project's neighbours "
    "only those that the script's arguments name."
)


def verify(
    request: Request,
    environment: Environment,
    announce: Callable[[str], None] = lambda _: None,
    warn: Callable[[str], None] = lambda _: None,
) -> Result:
    """Raises VerifyError if the comparison cannot be started."""
    scratch = Path(tempfile.mkdtemp(dir=environment.scratch, prefix=""))
    verification = _Verification(request, environment, scratch, announce)
    if environment.isolation == "none":
        warn(_NO_ISOLATION)
    result = verification.conclude()
    remove(scratch)  # After an error ranks may still be writing here, and the environment removes it once they end.
    return result


class _Verification:
    def __init__(
        self, request: Request, environment: Environment, scratch: Path, announce: Callable[[str], None]
    ) -> None:
        self._request, self._environment, self._scratch, self._announce = request, environment, scratch, announce
        self._project, self._command = locate(request)
        self._writable = writable_folders(request, self._project)
        if request.against is None:
            self._versions = versions.by_rewriting(request, self._project)
            subject = f"its rewrite for --target {request.settings.target.value}"
        else:
            self._versions = versions.by_revision(request.against, self._project, scratch)
            subject = f"the working tree, against {request.against}"
        self._result = Result(
            shlex.join(self._command), subject, _diff(self._versions), notes=list(self._versions.notes)
        )
        self._uses_torchrun = {ORIGINAL: True, REWRITE: True}
        self._seeds: list[int] = []
        self._runs = 0

    def conclude(self) -> Result:
        result = self._result
        original = self._run(ORIGINAL)
        result.ranks = original.ranks
        self._require_fairscale(original)
        if self._has_trained(original, excused=original.raised_after_loop):
            rewrite = self._run(REWRITE, must_finish=original.exit["ending"] != "slow")
            if self._has_trained(rewrite, excused=rewrite.raised_after_loop and _fails_alike(original, rewrite)):
                comparison = self._compare(original, rewrite)
                if self._share_seeds_if_needed(comparison, original):
                    return self.conclude()
                self._judge(comparison, original, rewrite)
            result.notes += _notes_on_imports(rewrite) + _notes_on_writes(rewrite)
        if self._environment.isolation == "none":
            result.notes.append(_NO_ISOLATION)
        result.notes = list(dict.fromkeys([*_notes_on_writes(original), *result.notes]))
        if not result.verdict.passes:
            faults = {event["text"]: event["place"] for event in reversed(original.journal.events("fairscale_fault"))}
            result.fairscale_faults = [
                f"{place}: {text}".removeprefix(": ") for text, place in reversed(faults.items())
            ]
        return result

    def _run(self, side: str, *, must_finish: bool = False, again: bool = False) -> Run:
        self._announce(f"Running the {side}{' again, to see whether it repeats itself' * again}")
        self._runs += 1
        folder = self._scratch / str(self._runs)
        contents = self._versions.original if side == ORIGINAL else self._versions.rewritten
        isolation = self._environment.isolation
        if isolation == "none":
            copy = copy_without_links(self._project, folder / "tree", contents, self._writable, self._command)
        else:
            copy = copy_project(self._project, folder / "tree", contents, self._writable)
        job = Job(
            folder=str(folder),
            copy=str(copy),
            project=str(self._project),
            isolation=isolation,
            writable=[str(path) for path in self._writable],
            twins={} if isolation == "none" else twins(self._project, copy, root=folder / "root"),
            command=[_in_copy(argument, self._project, copy) for argument in self._command],
            ranks=self._request.ranks,
            steps=self._request.steps,
            timeout=self._request.timeout,
            torchrun=self._uses_torchrun[side],
            hide_fairscale=side == REWRITE and not self._versions.needs_fairscale,
            must_finish=must_finish,
            watched=self._versions.changed_lines(self._command[0]) if side == REWRITE else {},
            seeds=self._seeds,
        )
        run = Run(side, job, self._environment.run(job), Journal(folder))
        if run.exit["ending"] != "starts_own_ranks":
            return run
        self._uses_torchrun[side] = False
        if self._request.against is None:  # No rule changes how ranks are started.
            self._uses_torchrun[REWRITE] = False
        return self._run(side, must_finish=must_finish, again=again)

    def _require_fairscale(self, original: Run) -> None:
        """Also where a `try` hides its absence, as the original would then not be the real one."""
        if original.values("no_fairscale", "place") or (
            original.failed and "named 'fairscale'" in original.last_words()
        ):
            command = self._environment.install_command("--no-build-isolation", "fairscale==0.4.13")
            raise VerifyError(f"the original needs fairscale, which {self._environment.python} lacks: {command}")

    def _has_trained(self, run: Run, excused: bool) -> bool:
        """A failure is `excused` if it may come of ending the training loop early."""
        if run.failed and not excused:
            self._result.summary, self._result.excerpts = run.failure()
        elif not run.journal.events("step"):
            self._result.summary = f"The {run.side} ended without a step of any torch.optim.Optimizer."
        else:
            return True
        return False

    def _compare(self, first: Run, second: Run) -> Comparison:
        self._announce("Comparing")
        got_as_far = {first.exit["ending"], second.exit["ending"]} in ({"finished"}, {"stopped"})
        return self._environment.compare(first.folder, second.folder, got_as_far)

    def _share_seeds_if_needed(self, comparison: Comparison, original: Run) -> bool:
        starts_apart = any(fails(m) and m["quantity"] == Quantity.START for m in comparison["measures"])
        if starts_apart and not self._seeds and (seeds := _seeds_of_rank_0_if_ranks_differ(original)):
            self._seeds = seeds
            self._result.notes.append(
                "The script seeds each rank differently before it builds the model, and the two sides cut their shards "
                "elsewhere, so their random starts differ. They were compared with rank 0's seed on every rank."
            )
            return True
        return False

    def _judge(self, comparison: Comparison, original: Run, rewrite: Run) -> None:
        result = self._result
        result.comparison = comparison
        result.not_compared = [*_what_did_not_run(original, rewrite), *comparison["not_compared"]]
        unsteady = self._without_what_varies(comparison, original) if any(map(fails, comparison["measures"])) else None
        failures = _in_order([measure for measure in comparison["measures"] if fails(measure)])
        obstacles = comparison["obstacles"]
        if (rewrite.job["watched"] or self._request.against is None) and not rewrite.journal.events("loaded"):
            obstacles.insert(0, "The script imports none of the changed files, so both runs were of the same code.")
        if unsteady:
            result.summary = f"The script is not repeatable. {unsteady}"
        elif failures:
            result.verdict = Verdict.DIFFERENT
            result.differences = [measure for measure in failures if measure["step"] == failures[0]["step"]]
            result.summary = f"First at step {failures[0]['step']}, in {describe(failures[0])}."
            if failures[0]["quantity"] == Quantity.APPLIED:
                result.summary += " It agreed after the backward pass, so look at clipping and unscaling."
            result.not_compared += obstacles
        elif obstacles:
            result.summary = obstacles[0]
            result.not_compared += obstacles[1:]
        else:
            self._pass(comparison)

    def _without_what_varies(self, comparison: Comparison, original: Run) -> str | None:
        """Drop saved entries, such as times, in which the original differs from itself. Say so if its training does."""
        repeat = self._run(ORIGINAL, again=True)
        if repeat.failed and not original.failed:
            sentence, self._result.excerpts = repeat.failure()
            return f"When it ran again: {sentence}"
        differences = _in_order(
            [measure for measure in self._compare(original, repeat)["measures"] if measure["error"]]
        )
        if training := [m for m in differences if fails(m) and m["quantity"] != Quantity.SAVED]:
            return (
                f"Two runs of the original differ at step {training[0]['step']}, in {describe(training[0])}. "
                "Look for a seed taken from the clock, or for files that one run leaves to the next."
            )
        varying = [measure["name"] for measure in differences if measure["quantity"] == Quantity.SAVED]
        comparison["measures"] = [
            m for m in comparison["measures"] if m["quantity"] != Quantity.SAVED or m["name"] not in varying
        ]
        self._result.not_compared += [
            f"{name}: it differs between runs of the original." for name in dict.fromkeys(varying)
        ]
        return None

    def _pass(self, comparison: Comparison) -> None:
        result = self._result
        saved = sum(measure["quantity"] == Quantity.SAVED for measure in result.measures)
        things = (
            f"Losses, gradients, weights and {count(saved, 'saved value')}"
            if saved
            else "Losses, gradients and weights"
        )
        extent = f"over {count(len(result.rows()), 'step')} on {count(result.ranks, 'rank')}"
        if any(measure["error"] for measure in result.measures):
            result.verdict = Verdict.EQUAL
            result.summary = f"{things} agree within the tolerance for {comparison['dtype']}, {extent}."
        else:
            result.verdict = Verdict.IDENTICAL
            result.summary = f"{things} are the same bit for bit, {extent}."


def _fails_alike(original: Run, rewrite: Run) -> bool:
    ways = {(run.exit["ending"], run.last_words().partition(":")[0]) for run in (original, rewrite)}
    return len(ways) == 1


def _in_order(measures: list[Measure]) -> list[Measure]:
    order = [quantity.value for quantity in Quantity]
    return sorted(measures, key=lambda measure: (measure["step"], order.index(measure["quantity"])))


def _in_copy(argument: str, project: Path, copy: Path) -> str:
    """An absolute path into the project, alone or after `=`, becomes the same path in the copy."""
    option, equals, value = ("", "", argument) if argument.startswith("/") else argument.partition("=")
    if value.startswith("/"):
        path = Path(value)
        for folder in reversed([path, *path.parents]):
            if folder.resolve() == project:
                return f"{option}{equals}{copy / path.relative_to(folder)}{'/' * value.endswith('/')}"
    return argument


def _seeds_of_rank_0_if_ranks_differ(run: Run) -> list[int]:
    ranks = run.journal.ranks()
    seeds = {ranks.get(event["pid"], 0): event["seeds"] for event in run.journal.events("seeded")}
    return seeds.get(0, []) if any(own != seeds.get(0) for own in seeds.values()) else []


def _what_did_not_run(original: Run, rewrite: Run) -> list[str]:
    missed = []
    if run := next((run for run in (original, rewrite) if run.exit["ending"] != "finished"), None):
        why = {
            "stopped": "went on to train further",
            "cut": f"was about to {next(iter(run.values('cut', 'reason')), '')}",
            "crashed": f"then failed ({run.last_words()})",
            "slow": "then took too long",
        }[run.exit["ending"]]
        missed.append(f"The rest of the script: after step {run.job['steps']} the {run.side} {why}.")
    if places := rewrite.unreached():
        missed.append(f"Rewritten code that did not run: {'; '.join(places)}.")
    return missed


def _notes_on_imports(rewrite: Run) -> list[str]:
    notes = []
    if places := rewrite.values("no_fairscale", "place"):
        notes.append(f"The rewrite looked for fairscale, which was hidden from it, at {', '.join(places)}.")
    if rewrite.journal.events("fairscale_imported"):
        notes.append("The rewrite still uses fairscale. `fs-migrate --check` says where.")
    if rewrite.journal.events("lent_fs_compat"):
        notes.append(
            "The rewrite needs fs_compat, which the training environment lacks. It ran with this command's own."
        )
    return notes


def _notes_on_writes(run: Run) -> list[str]:
    def places(kind: str) -> str:
        paths = run.values(kind, "path")
        return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if paths[3:] else "")

    notes = []
    advice = "Give it a path inside the project, or let it change the real files with --writable FOLDER."
    if refused := places("refused"):
        notes.append(f"The script may not write to {refused}. {advice}")
    elif run.job["isolation"] != "none" and (complaint := run.complaint_of_refusal()):
        notes.append(f"The script may write only to its copy, where large files are read-only ({complaint}). {advice}")
    if turned := places("turned"):
        notes.append(f"The real files are unchanged; the script wrote to private copies of {turned}.")
    if outside := places("wrote_outside"):
        notes.append(f"The script wrote outside its copy, where a later run could see it: {outside}.")
    return notes


def _diff(both: versions.Versions) -> list[str]:
    lines = []
    for name in both.original:
        old, new = both.original[name] or b"", both.rewritten[name] or b""
        if b"\0" in old + new or max(len(old), len(new)) > _LARGEST_DIFFED_FILE:
            old, new = (b"(%d bytes, not shown)\n" % len(data) for data in (old, new))
        lines += readable_lines(name, old, new)
    return lines
