"""Measure how far apart the records of two runs are."""

from __future__ import annotations

from typing import Any

from . import torch_private
from .compare_calls import compare_calls
from .compare_saves import compare_saves
from .compare_steps import Steps
from .journal import Journal
from .protocol import Comparison


def compare(original: str, rewritten: str, got_as_far: bool) -> Comparison:
    """Compare the runs in two folders. Unless they `got_as_far` as each other, one may lack the last records."""
    old, new = Journal(original), Journal(rewritten)
    old_calls, new_calls = _calls(old), _calls(new)
    dtypes = [dtype for calls in old_calls.values() for call in calls for dtype in call["dtypes"]]
    steps = Steps(_records(old, "step"), _records(new, "step"), dtypes)
    result = steps.compare()
    compare_calls(old_calls, new_calls, steps, result, got_as_far)
    compare_saves(_records(old, "save"), _records(new, "save"), steps, result, got_as_far)
    return result


def _calls(journal: Journal) -> dict[int, list[Any]]:
    calls = _records(journal, "call")
    if not journal.events("step"):
        return calls
    return {rank: [call for call in own if not call["with_gradients"]] for rank, own in calls.items()}


def _records(journal: Journal, kind: str) -> dict[int, list[Any]]:
    """By rank. What a launcher does counts as rank 0's."""
    ranks = journal.ranks()
    records: dict[int, list[Any]] = {}
    for event in journal.events(kind):
        record = torch_private.load_record(journal.folder / event["file"])
        records.setdefault(ranks.get(event["pid"], 0), []).append(record)
    return dict(sorted(records.items()))
