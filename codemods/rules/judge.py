"""Put each use to the rules. One that no rule claims holds its feature back."""

from codemods import rules
from codemods.analysis.review import quote
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Legacy
from codemods.report.catalog import held_back
from codemods.report.findings import Kind
from codemods.rules.audit import Audit, place_of
from codemods.rules.registry import CHECKS, CLAIMS
from fs_compat._tables.names import Feature

NAMES = {
    Feature.SHARDING: {"FullyShardedDataParallel", "wrap", "auto_wrap", "enable_wrap", "default_auto_wrap_policy"},
    Feature.SHARDED_OPTIMIZER: {"OSS", "ShardedGradScaler", "ShardedDataParallel"},
}
_PARAMETERS = (
    *(Role.EARLY_PARAMETER, Role.PARAMETER, Role.RUNNING_PARAMETER, Role.SHARD, Role.PARAMETER_LIST, Role.SIZE),
)


def judge(audit: Audit, feature: Feature) -> None:
    rules.load()
    for role, use in audit.uses:
        if _feature_of(role, use, feature) is feature:
            answers = [claim(audit, use) for claim in CLAIMS[role]]  # All are asked, so their order does not count.
            if not any(answers):
                audit.doubt(_kind(role, use), place_of(use), _message(role, use))
    for check in CHECKS[feature]:
        check(audit)


def _feature_of(role: Role, use: Use, audited: Feature) -> Feature | None:
    if isinstance(use.subject, Legacy):
        return audited if use.subject.name in NAMES[audited] else None
    return Feature.SHARDED_OPTIMIZER if role in (Role.OSS, Role.SCALER) else Feature.SHARDING


def _kind(role: Role, use: Use) -> Kind:
    if role in _PARAMETERS:
        return held_back.PARAMETERS_BY_HAND
    if role is Role.CONTEXT:
        return held_back.WRAP_CONTEXT
    if role is Role.STATE or (role is Role.OPTIMIZER and use.action is not Action.PASS):
        return held_back.OPTIMIZER_STATE
    return held_back.ESCAPES if use.action is Action.PASS else held_back.MEMBER


def _message(role: Role, use: Use) -> str:
    if use.action is Action.PASS and use.name == "return":
        return f"{role.value} is returned to code that is not in sight"
    return f"no rule knows that {quote(place_of(use))} does the same with {role.value} on plain torch"
