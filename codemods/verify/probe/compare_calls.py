"""Compare the outputs of the module calls that two runs made outside training."""

from __future__ import annotations

import math

import torch

from .calls import CallRecord
from .compare_steps import Steps
from .leaves import compare_leaf
from .protocol import Call, Comparison, Measure, Quantity
from .tolerances import least_precise

_SAME_WEIGHTS = 1e-5


def compare_calls(
    original: dict[int, list[CallRecord]],
    rewritten: dict[int, list[CallRecord]],
    steps: Steps,
    result: Comparison,
    got_as_far: bool,
) -> None:
    """Calls are matched by their order, on each rank and between each two steps."""
    last_step = len(result["losses"][0])
    worst: dict[tuple[int, str, str], Measure] = {}
    calls: dict[int, Call] = {}
    hollow: dict[str, str] = {}
    for rank in sorted({*original, *rewritten}):
        earlier = 0
        for step in range(last_step + 1):
            olds = [call for call in original.get(rank, []) if call["step"] == step]
            news = [call for call in rewritten.get(rank, []) if call["step"] == step]
            if len(olds) != len(news) and (got_as_far or step < last_step):
                result["obstacles"].append(_unequal_counts(len(olds), len(news), rank, step))
            for index, (old, new) in enumerate(zip(olds, news), earlier + 1):
                if len(olds) != len(news) and old["module"] != new["module"]:
                    break  # From here on, the order would match calls that have nothing to do with each other.
                if (problem := _why_it_shows_nothing(old)) and problem == _why_it_shows_nothing(new):
                    hollow.setdefault(old["module"], f"The output of {_name(old, index)} {problem} on both sides.")
                    continue
                measures = _compare_call(old, new, index, rank, steps)
                for measure in measures:
                    key = (step, measure["quantity"], measure["name"])
                    if key not in worst or measure["error"] > worst[key]["error"]:
                        worst[key] = measure
                call = calls.setdefault(
                    index, Call(call=index, step=step, module=old["module"], place=old["place"], error=0)
                )
                call["error"] = max([call["error"], *(measure["error"] for measure in measures)])
                result["drew_alike"] &= old["random_state"] == new["random_state"]
            earlier += len(olds)
    result["drew_alike"] &= _began_alike(original, rewritten)
    result["measures"] += worst.values()
    result["calls"] = [calls[key] for key in sorted(calls)]
    result["not_compared" if last_step or calls else "obstacles"] += hollow.values()


def _began_alike(original: dict[int, list[CallRecord]], rewritten: dict[int, list[CallRecord]]) -> bool:
    """Sums over all ranks do not depend on where shards are cut. Other random weights move one by about their norm."""
    totals, squares = [0.0, 0.0], 0.0
    for side, calls in enumerate([original, rewritten]):
        for own in calls.values():
            totals[side] += sum(call["weights"][0] for call in own)
            squares += sum(call["weights"][1] for call in own)
    return abs(totals[0] - totals[1]) <= _SAME_WEIGHTS * math.sqrt(squares)


def _why_it_shows_nothing(call: CallRecord) -> str:
    """Weights that were never loaded give NaN on both sides, whatever the rewrite does."""
    leaves = list(call["leaves"].values())
    floats = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel()]
    if floats and all(leaf.isnan().all() for leaf in floats):
        return "is all NaN"
    return "is None" if all(leaf is None for leaf in leaves) else ""


def _name(call: CallRecord, index: int) -> str:
    return f"call {index} ({', '.join(filter(None, [call['module'], call['place']]))})"


def _compare_call(old: CallRecord, new: CallRecord, index: int, rank: int, steps: Steps) -> list[Measure]:
    step = old["step"]
    name = _name(old, index)
    tolerance = steps.tolerance.at(step)
    limit = tolerance.later if any(steps.distances.values()) else tolerance.first
    found = []
    was, now = least_precise(old["dtypes"]), least_precise(new["dtypes"])
    if was != now:
        found.append((name, math.inf, 0.0, f"it computes in {now} in place of {was}"))
    for path in {**old["leaves"], **new["leaves"]}:
        if path in old["leaves"] and path in new["leaves"]:
            found.append((name + path, *compare_leaf(old["leaves"][path], new["leaves"][path], limit)))
        elif isinstance(old["leaves"].get(path, new["leaves"].get(path)), torch.Tensor):
            found.append(
                (name + path, math.inf, 0.0, f"only the {'original' if path in old['leaves'] else 'rewrite'} has it")
            )
    quantity = Quantity.OUTPUT.value
    return [
        Measure(step=step, quantity=quantity, name=name, rank=rank, error=error, limit=limit, detail=detail)
        for name, error, limit, detail in found
    ]


def _unequal_counts(old: int, new: int, rank: int, step: int) -> str:
    when = f" after step {step}" if step else ""
    return f"On rank {rank}{when}, the rewrite calls a module {new} times in place of {old}, so not all have a match."
