"""How a rule makes itself known."""

import collections
from collections.abc import Callable
from typing import NamedTuple

from codemods.engine.roles import Role
from codemods.engine.run import Use
from codemods.rules.audit import Audit
from fs_compat._tables.names import Feature

Claim = Callable[[Audit, Use], bool]
Check = Callable[[Audit], None]
CLAIMS: dict[Role, list[Claim]] = collections.defaultdict(list)
CHECKS: dict[Feature, list[Check]] = collections.defaultdict(list)


class Example(NamedTuple):
    """`ends` is where the code goes, `torch` or `fs_compat`, and then the codes of its findings.

    The code may use the imports and the small functions of tests/support/legacy_programs.py.
    """

    name: str
    code: str
    ends: str = "torch"
    on_fsdp1: str = ""  # If it differs.
    runs: bool = True  # False if it hangs, raises or needs a GPU on fairscale too.


def claims(*roles: Role) -> Callable[[Claim], Claim]:
    """The function is asked about each use of such a subject. It returns True if it has dealt with the use."""

    def register(claim: Claim) -> Claim:
        for role in roles:
            CLAIMS[role].append(claim)
        return claim

    return register


def checks(*features: Feature) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        for feature in features or [Feature.SHARDING]:
            CHECKS[feature].append(check)
        return check

    return register
