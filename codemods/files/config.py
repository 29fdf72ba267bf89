"""The `[tool.fs-migrate]` table of pyproject.toml."""

import re
from pathlib import Path
from typing import Any

from codemods.files.errors import SourceError
from codemods.files.ignored import repository_of
from codemods.files.source import read_text

_TABLE = re.compile(r"""(?m)^[ \t]*(\[[ \t]*)?(tool[ \t]*\.[ \t]*)?["']?fs[-_]migrate["']?[ \t]*[\].=]""")


def load_toml(text: str) -> Any:
    """tomlkit's document, whose values remember how they were spelled. Raises ValueError."""
    import tomlkit  # Most runs have no use for it.

    try:
        return tomlkit.parse(text)
    except tomlkit.exceptions.TOMLKitError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def table_in(path: Path) -> dict[str, Any] | None:
    """The table, if this file has one. Raises ValueError if it is malformed."""
    try:
        text = read_text(path).text
    except SourceError:  # The run itself reports a dependency file that it cannot read.
        return None
    if not _TABLE.search(text):
        return None
    tools = load_toml(text).unwrap().get("tool")
    if not isinstance(tools, dict):
        return None
    if "fs_migrate" in tools:
        raise ValueError("the table is spelled [tool.fs-migrate]")
    table = tools.get("fs-migrate")
    if not isinstance(table, dict | None):
        raise ValueError("tool.fs-migrate must be a table")
    return table


def candidates(project: Path) -> list[Path]:
    """Where a project's settings may stand, nearest first: its own folder, then those above it in its repository."""
    top = repository_of(project) or project
    return [folder / "pyproject.toml" for folder in (project, *project.parents) if folder.is_relative_to(top)]
