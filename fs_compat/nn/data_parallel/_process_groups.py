"""A unit's process group, which may be a stand-in on one rank, and is lost in a pickle."""

from typing import Any, Protocol

import torch.distributed as dist

from fs_compat._torch.support import require_distributed

_LOST_GROUP = "MISSING"  # fairscale's mark for a process group that was pickled.


class Group(Protocol):
    """All that a unit asks of its group until it has to communicate."""

    def rank(self) -> int: ...

    def size(self) -> int: ...


class Member(Protocol):
    """A unit, which remembers the rank that its shards were cut for."""

    process_group: Any
    rank: int
    world_size: int


class CopyableGroup:
    """Carries a process group through a deep copy. A pickle cannot, and gets fairscale's mark instead."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def __deepcopy__(self, memo: object) -> Group:
        return self.group

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (_LOST_GROUP,)


def checked_group(given: Group | None) -> Group:
    if given is None:
        return _default_group()
    if not callable(getattr(given, "rank", None)) or not callable(getattr(given, "size", None)):
        raise TypeError(f"process_group must be a process group that this rank belongs to, not {given!r}")
    return given


def _default_group() -> Group:
    require_distributed()
    if not dist.is_initialized() or dist.group.WORLD is None:
        raise RuntimeError(
            "FullyShardedDataParallel needs a process group. Call torch.distributed.init_process_group first, "
            "or pass process_group=DummyProcessGroup(rank=0, size=1) to run in a single process."
        )
    return dist.group.WORLD


def live_group(unit: Member) -> dist.ProcessGroup:
    """The group to communicate on, for a unit of several ranks."""
    group = unit.process_group
    if group == _LOST_GROUP:
        group = _default_group()
    if not isinstance(group, dist.ProcessGroup):
        raise RuntimeError(
            f"This unit is split over {unit.world_size} ranks, but its process group is a {type(group).__name__}, "
            "which cannot communicate. Set process_group to a real group."
        )
    if group.rank() != unit.rank or group.size() != unit.world_size:
        raise RuntimeError(
            f"This unit holds the shards of rank {unit.rank} of {unit.world_size}, but its process group says rank "
            f"{group.rank()} of {group.size()}. Set process_group to the right group, or move weights by state_dict()."
        )
    return group


def have_same_ranks(first: Member, second: Member) -> bool:
    return first.process_group is second.process_group or _global_ranks(first) == _global_ranks(second)


def _global_ranks(unit: Member) -> list[int]:
    if unit.world_size == 1:  # A stand-in cannot say, and need not.
        return []
    return dist.get_process_group_ranks(live_group(unit))
