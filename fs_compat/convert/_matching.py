"""An optimizer saves positions, not names. Work out from the sizes which parameter each position was."""

from collections.abc import Hashable, Sequence

Assignment = tuple[tuple[int, ...], ...]
_MOST_STEPS = 500_000


def assignments(groups: Sequence[Sequence[Hashable]], slots: Sequence[Hashable]) -> list[Assignment] | None:
    """Up to two ways to find each group's sizes among `slots`, in order; None if that takes too long to tell.

    A size of None fits any slot. No slot is used twice, and some may stay unused.
    """
    wanted = sum(len(group) for group in groups)
    # For each count of sizes placed from each group, the ways there: chains of (earlier chain, group, slot).
    ways: dict[tuple[int, ...], list[object]] = {(0,) * len(groups): [None]}
    steps = 0
    for slot, size in enumerate(slots):
        after: dict[tuple[int, ...], list[object]] = {}
        for placed, chains in ways.items():
            if wanted - sum(placed) < len(slots) - slot:
                after.setdefault(placed, []).extend(chains)
            for index, (group, count) in enumerate(zip(groups, placed, strict=True)):
                if count < len(group) and group[count] in (None, size):
                    moved = (*placed[:index], count + 1, *placed[index + 1 :])
                    after.setdefault(moved, []).extend((chain, index, slot) for chain in chains)
        ways = {placed: chains[:2] for placed, chains in after.items()}
        if (steps := steps + len(ways) * len(groups)) > _MOST_STEPS:
            return None
    return [_unwind(chain, len(groups)) for chain in ways.get(tuple(len(group) for group in groups), [])]


def _unwind(chain: object, group_count: int) -> Assignment:
    groups: list[list[int]] = [[] for _ in range(group_count)]
    while isinstance(chain, tuple):
        chain, index, slot = chain
        groups[index].append(slot)
    return tuple(tuple(reversed(group)) for group in groups)
