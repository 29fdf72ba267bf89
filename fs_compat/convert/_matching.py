"""Find several lists of sizes, each in its order, within one longer list."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

Assignment = tuple[tuple[int, ...], ...]  # for each group, the indices of its sizes
_Progress = tuple[int, ...]  # for each group, how many of its sizes have been placed
_MOST_STEPS = 500_000


class _Choice(NamedTuple):
    """The last link of a chain. Chains share their beginnings, so that a step copies nothing."""

    earlier: "_Choice | None"
    group: int
    position: int


def assignments(groups: Sequence[Sequence[Hashable]], sizes: Sequence[Hashable]) -> list[Assignment] | None:
    """Up to two ways to find each group's sizes among `sizes`, in order; None if that takes too long to tell.

    In a group, None fits any size. None of `sizes` is used twice, and some may stay unused.
    """
    finished = tuple(map(len, groups))
    ways: dict[_Progress, list[_Choice | None]] = {(0,) * len(groups): [None]}
    steps = 0
    for position, size in enumerate(sizes):
        next_ways: dict[_Progress, list[_Choice | None]] = {}
        for progress, chains in ways.items():
            may_skip = sum(finished) - sum(progress) < len(sizes) - position
            if may_skip:
                next_ways.setdefault(progress, []).extend(chains)
            for group, placed in enumerate(progress):
                if placed < finished[group] and groups[group][placed] in (None, size):
                    advanced = (*progress[:group], placed + 1, *progress[group + 1 :])
                    for chain in chains:
                        next_ways.setdefault(advanced, []).append(_Choice(chain, group, position))
        # Two ways are enough to show that the answer is ambiguous.
        ways = {progress: chains[:2] for progress, chains in next_ways.items()}
        steps += len(ways) * len(groups)
        if steps > _MOST_STEPS:
            return None
    return [_unwind(chain, len(groups)) for chain in ways.get(finished, [])]


def _unwind(choice: _Choice | None, group_count: int) -> Assignment:
    positions: list[list[int]] = [[] for _ in range(group_count)]
    while choice is not None:
        positions[choice.group].insert(0, choice.position)
        choice = choice.earlier
    return tuple(map(tuple, positions))
