"""From a comparison of two runs to a verdict."""

import dataclasses
import math

from codemods.verify import notes
from codemods.verify.probe.protocol import Comparison, Measure, Quantity
from codemods.verify.result import Result, Verdict, count, describe, fails
from codemods.verify.runs import Run


def judged(blank: Result, comparison: Comparison, original: Run, rewrite: Run) -> Result:
    result = dataclasses.replace(blank, comparison=comparison)
    result.not_compared = [*notes.what_did_not_run(original, rewrite), *comparison["not_compared"]]
    failures = failures_in(comparison)
    obstacles = comparison["obstacles"]
    if failures:
        first = failures[0]
        result.verdict = Verdict.DIFFERENT
        result.differences = [measure for measure in failures if measure["step"] == first["step"]]
        result.summary = f"First {when(first)}in {describe(first)}."
        if first["quantity"] == Quantity.APPLIED:
            result.summary += " It agreed after the backward pass, so look at clipping and unscaling."
        result.not_compared += obstacles
    elif obstacles:
        result.summary = obstacles[0]
        result.not_compared += obstacles[1:]
    else:
        _pass(result, comparison, original)
    return result


def failures_in(comparison: Comparison) -> list[Measure]:
    """The likeliest cause comes first."""
    order = [quantity.value for quantity in Quantity]
    failures = filter(fails, comparison["measures"])
    return sorted(failures, key=lambda measure: (measure["step"], order.index(measure["quantity"])))


def when(measure: Measure) -> str:
    if not measure["step"]:
        return ""
    return f"{'after' if measure['quantity'] == Quantity.OUTPUT else 'at'} step {measure['step']}, "


def add_faults_of_precision(comparison: Comparison, original: Run, rewrite: Run) -> None:
    """The limits for bfloat16 would hide these, yet the numbers have changed by more than the order of a sum."""
    if failures_in(comparison) or not any(measure["error"] for measure in comparison["measures"]):
        return
    for fault in original.journal.events("fairscale_fault"):
        if fault["of_precision"] and fault["text"] not in rewrite.values("fairscale_fault", "text"):
            measure = Measure(
                step=1 if original.journal.events("step") else 0,
                quantity=Quantity.PRECISION.value,
                name=fault["place"],
                rank=original.journal.ranks().get(fault["pid"], 0),
                error=math.inf,
                limit=0.0,
                detail="fairscale rounds to float16 here, and the rewrite does not. All else is within the tolerance",
            )
            comparison["measures"].append(measure)
            return


def leave_out_saved(comparison: Comparison, names: list[str], reason: str) -> None:
    kept = [m for m in comparison["measures"] if m["quantity"] != Quantity.SAVED or m["name"] not in names]
    comparison["measures"] = kept
    comparison["not_compared"] += [f"{name}: {reason}" for name in dict.fromkeys(names)]


def _pass(result: Result, comparison: Comparison, original: Run) -> None:
    things, events = [], []
    if skipped_or_taken := len(result.rows()):
        skipped = len(comparison["skipped"])
        things += ["losses", "gradients", "weights"]
        events.append(count(skipped_or_taken - skipped, "step"))
        if skipped:
            events.append(count(skipped, "skipped step"))
    if comparison["calls"]:
        things.append("outputs")
        events.append(count(len(comparison["calls"]), "call"))
    if saved := sum(measure["quantity"] == Quantity.SAVED for measure in result.measures):
        things.append(count(saved, "saved value"))
    if not things:
        result.summary = "The two runs have no step, module call or saved value in common."
        return
    extent = f"{_joined(events or ['no step or call'])} on {count(result.ranks, 'rank')}"
    if any(measure["error"] for measure in result.measures):
        result.verdict, how = Verdict.EQUAL, f"agree within the tolerance for {comparison['dtype']}"
    else:
        result.verdict, how = Verdict.IDENTICAL, "are the same bit for bit"
    result.summary = f"{_joined(things).capitalize()} {how}, over {extent}."
    result.scope = f"This rests on {extent}. Later events, such as a periodic evaluation, were not seen."
    if original.exit["ending"] == "finished" and not original.journal.events("left_loop", "more_calls"):
        result.scope = (
            f"This rests on {extent}: the whole script, with these arguments. "
            "Later events of a longer run, such as a periodic evaluation, were not seen."
        )


def _joined(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
