"""Measure how far apart the records of two runs are."""

from typing import Any

import torch

from .compare_saves import compare_saves
from .compare_steps import Steps
from .journal import Journal
from .protocol import Comparison


def compare(original: str, rewritten: str, got_as_far: bool) -> Comparison:
    """Compare the runs in two folders. Unless they `got_as_far` as each other, one may lack the last saves."""
    journals = [Journal(original), Journal(rewritten)]
    steps = Steps(*(_records(journal, "step") for journal in journals))
    result = steps.compare()
    old_saves, new_saves = (_records(journal, "save") for journal in journals)
    compare_saves(old_saves, new_saves, steps, result, got_as_far)
    return result


def _records(journal: Journal, kind: str) -> dict[int, list[Any]]:
    """By rank. What a launcher does counts as rank 0's."""
    ranks = journal.ranks()
    records: dict[int, list[Any]] = {}
    for event in journal.events(kind):
        record = torch.load(journal.folder / event["file"], mmap=True, weights_only=True)
        records.setdefault(ranks.get(event["pid"], 0), []).append(record)
    return dict(sorted(records.items()))
