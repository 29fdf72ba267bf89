"""The `[tool.fs-migrate]` table of pyproject.toml."""

import re
import sys
from pathlib import Path
from typing import Any

from codemods.files.errors import SourceError
from codemods.files.ignored import repository_of
from codemods.files.source import read_text

_TABLE = re.compile(r"""(?m)^[ \t]*(\[[ \t]*)?(tool[ \t]*\.[ \t]*)?["']?fs[-_]migrate["']?[ \t]*[\].=]""")


def load_toml(text: str) -> dict[str, Any]:
    """Raises ValueError. The parser is imported late, as most runs have no use for it."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text)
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
    tools = load_toml(text).get("tool")
    if not isinstance(tools, dict):
        return None
    if "fs_migrate" in tools:
        raise ValueError("the table is spelled [tool.fs-migrate]")
    table = tools.get("fs-migrate")
    if table is not None and not isinstance(table, dict):
        raise ValueError("tool.fs-migrate must be a table")
    return table


def candidates(project: Path) -> list[Path]:
    """Where a project's settings may stand, nearest first: its own folder, then those above it in its repository."""
    top = repository_of(project) or project
    return [folder / "pyproject.toml" for folder in (project, *project.parents) if folder.is_relative_to(top)]
