"""What a result says beside its verdict."""

import dataclasses

from codemods.verify.result import Doubt
from codemods.verify.runs import ORIGINAL, Run

NO_ISOLATION = (
    "This system offers no isolation (a mount namespace, or Landlock of Linux 6.2), so compiled code and other "
    "programs can still change real files by their absolute paths. Data is copied, and of the project's neighbours "
    "only those that the script's arguments name."
)


def what_did_not_run(original: Run, rewrite: Run) -> list[str]:
    missed = []
    if run := next((run for run in (original, rewrite) if run.exit["ending"] != "finished"), None):
        why = {
            "stopped": "went on to train further",
            "cut": f"was about to {next(iter(run.values('cut', 'reason')), '')}",
            "crashed": f"then failed ({run.last_words()})",
            "slow": "then took too long",
        }[run.exit["ending"]]
        last = f"step {run.job['steps']}" if run.journal.events("step") else f"call {run.job['calls']}"
        missed.append(f"The rest of the script: after {last} the {run.side} {why}.")
    if original.journal.events("more_calls"):
        missed.append(f"The outputs of module calls after the first {original.job['calls']} in a row (--calls).")
    if original.journal.events("backward") and not original.journal.events("step"):
        missed.append("Gradients, since no torch.optim.Optimizer took a step.")
    if places := rewrite.unreached():
        missed.append(f"Rewritten code that did not run: {'; '.join(places)}.")
    return missed


def with_evidence(doubts: list[Doubt], original: Run) -> list[Doubt]:
    """The doubts' lines are the original's."""
    reached = {(event["file"], event["line"]) for event in original.journal.events("reached")}
    unwatched = original.values("unwatched", "file")
    found = []
    for doubt in doubts:
        ran = (doubt.file, doubt.line) in reached
        found.append(dataclasses.replace(doubt, ran=None if doubt.file in unwatched and not ran else ran))
    return found


def fairscale_faults(run: Run) -> list[str]:
    """Those that the original met, or that fs_compat warned of in the rewrite."""
    places: dict[str, str] = {}
    for event in run.journal.events("fairscale_fault" if run.side == ORIGINAL else "runtime_warning"):
        places.setdefault(event["text"], event["place"])
    return [f"{place}: {text}".removeprefix(": ") for text, place in places.items()]


def on_imports(rewrite: Run) -> list[str]:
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


def on_writes(run: Run) -> list[str]:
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
