"""Whether version constraints, as pip, conda and Poetry write them, lie wholly below a release or wholly from it on."""

import re

_CLAUSE = re.compile(r"(===?|<=?|>=?|~=|!=|[=~^])?\s*v?(\d+(?:\.\d+)*)[^\s,|]*")


def stay_below(versions: str, minimum: tuple[int, int]) -> bool:
    if versions.lstrip().startswith("@"):
        return False
    versions = re.sub(r"(?<=[\w*])[= ](?=[a-zA-Z]).*|--hash.*", "", versions)  # conda's build string; pip's hashes.
    return all(
        any(
            _is_ceiling(operator, tuple(map(int, number.split("."))), minimum)
            for operator, number in _CLAUSE.findall(choice)
        )
        for choice in re.split(r"\|+", versions)
    )


def start_from(versions: str, minimum: tuple[int, int]) -> bool:
    if "|" in versions or "@" in versions:
        return False
    for operator, number in _CLAUSE.findall(versions):
        if operator not in ("<", "<=", "!=") and (*map(int, number.split(".")), 0) >= minimum:
            return True
    return False


def _is_ceiling(operator: str, version: tuple[int, ...], minimum: tuple[int, int]) -> bool:
    if operator in (">", ">=", "!="):
        return False
    if operator == "<":
        return (*version, 0, 0)[:3] <= (*minimum, 0)
    fixed = {"^": version[:1], "~=": version[:-1]}.get(operator, version)[:2]
    return fixed < minimum[: len(fixed)]
