"""The options that decide a rewrite, from the command line and `[tool.fs-migrate]`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from codemods.analysis.outcomes import Target
from codemods.files import config
from codemods.files.dependencies.requirement import Requirement
from codemods.files.selection import project_of
from codemods.migrate import Settings
from fs_compat._tables.names import Feature

_TARGETS = [target.value for target in Target]
_FEATURES = [feature.value for feature in Feature]
_TYPES = {
    "target": (str, "a string"),
    "unsafe": (bool, "true or false"),
    "exclude": (list, "a list of strings"),
    "requirement": (str, "a string"),
    "accept": (list, "a list of strings"),
}


class SettingsError(Exception):
    """A message for `parser.error` or `print_error`."""


def add_rewrite_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("rewriting (also keys of [tool.fs-migrate] in pyproject.toml)")
    group.add_argument(
        "--target",
        choices=_TARGETS,
        help="fsdp2: torch's fully_shard (default); fsdp1: torch's FullyShardedDataParallel; "
        "compat: the same code, importing fs_compat",
    )
    group.add_argument(
        "--unsafe",
        action=argparse.BooleanOptionalAction,
        help="go to plain torch even where that cannot be proved safe, and mark each doubt with a TODO",
    )
    group.add_argument(
        "--accept",
        action="append",
        choices=_FEATURES,
        metavar="FEATURE",
        help=f"leave this on fs_compat without reporting why; may be repeated ({', '.join(_FEATURES)})",
    )
    group.add_argument(
        "--exclude",
        action="append",
        metavar="PATTERN",
        help="do not rewrite what this .gitignore pattern matches; may be repeated",
    )
    group.add_argument(
        "--requirement",
        metavar="SPEC",
        help="how dependency files should name fs-compat, such as 'fs-compat @ git+URL'",
    )


def settings_from(arguments: argparse.Namespace, paths: Sequence[Path]) -> Settings:
    """A flag overrides the table's key, except that lists add up. Raises SettingsError."""
    source, table = _table_for(paths)
    requirement = table.get("requirement") if arguments.requirement is None else arguments.requirement
    if requirement is not None:
        try:
            Requirement(requirement)
        except ValueError as error:
            raise SettingsError(str(error)) from None
    # The table's patterns are relative to its own folder, which may lie above the project.
    is_above = source is not None and any(
        project_of(path.resolve()) != source.parent for path in paths if os.path.exists(path)
    )
    patterns = [
        _anchored(pattern, source.parent) if source and is_above else pattern for pattern in table.get("exclude", [])
    ]
    return Settings(
        target=Target(arguments.target or table.get("target", Target.FSDP2.value)),
        unsafe=table.get("unsafe", False) if arguments.unsafe is None else arguments.unsafe,
        exclude=(*patterns, *(arguments.exclude or ())),
        requirement=requirement,
        source=source,
        accept=[Feature(name) for name in (*table.get("accept", ()), *(arguments.accept or ()))],
    )


def _anchored(pattern: str, folder: Path) -> str:
    return (
        str(folder / pattern.lstrip("/"))
        if "/" in pattern.rstrip("/") and not pattern.startswith(("**", "!"))
        else pattern
    )


def _table_for(paths: Sequence[Path]) -> tuple[Path | None, dict[str, Any]]:
    projects = {project_of(path.resolve()) for path in paths if os.path.exists(path)}
    found = [_nearest_table(project) for project in sorted(projects)] or [(None, {})]
    if any(table != found[0][1] for _, table in found):
        source = next(source for source, table in found if table)
        raise SettingsError(f"{source} has settings that not all the given paths share; run each project by itself")
    return found[0]


def _nearest_table(project: Path) -> tuple[Path | None, dict[str, Any]]:
    for path in config.candidates(project):
        try:
            if (table := config.table_in(path)) is not None:
                _validate(table)
                return path, table
        except ValueError as error:
            raise SettingsError(f"{path}: {error}") from None
    return None, {}


def _validate(table: dict[str, Any]) -> None:
    for key, value in table.items():
        if key not in _TYPES:
            raise ValueError(f"[tool.fs-migrate] has no key {key!r}; its keys are {', '.join(_TYPES)}")
        expected, description = _TYPES[key]
        items = value if isinstance(value, list) else []
        if not isinstance(value, expected) or not all(isinstance(item, str) for item in items):
            raise ValueError(f"{key} in [tool.fs-migrate] must be {description}")
    if table.get("target", _TARGETS[0]) not in _TARGETS:
        raise ValueError(f"target in [tool.fs-migrate] must be one of {', '.join(_TARGETS)}, not {table['target']!r}")
    for name in table.get("accept", ()):
        if name not in _FEATURES:
            raise ValueError(f"accept in [tool.fs-migrate] takes {', '.join(_FEATURES)}, not {name!r}")
