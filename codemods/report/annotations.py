"""Findings as the workflow commands that GitHub Actions turns into annotations."""

from pathlib import Path

from codemods.report.escaping import clean
from codemods.report.findings import Finding, Location, Severity
from codemods.report.places import shown

_LEVELS = {Severity.NOTE: "notice", Severity.ACTION: "warning", Severity.ERROR: "error"}


def annotate_finding(finding: Finding) -> str:
    kind, at = finding.kind, finding.location
    cell = "" if at.cell is None else f"cell {at.cell}, line {at.line}: "
    return _command(_LEVELS[kind.severity], at, f"{kind.code} {kind.name}", [cell + finding.message, kind.advice])


def annotate_change(path: Path, line: int, *, written: bool) -> str:
    message = "Rewritten." if written else "fs-migrate would rewrite this file."
    return _command("notice" if written else "warning", Location(path, line, 1), "fs-migrate", [message])


def _command(level: str, at: Location, title: str, lines: list[str]) -> str:
    properties = {"title": title, "file": shown(at.path)}
    if at.line and at.cell is None:  # A cell's lines are not the file's.
        properties |= {"line": str(at.line), "col": str(max(at.column, 1))}
    listed = ",".join(
        f"{key}={_data(value).replace(':', '%3A').replace(',', '%2C')}" for key, value in properties.items()
    )
    return f"::{level} {listed}::{'%0A'.join(map(_data, lines))}"


def _data(text: str) -> str:
    return clean(text).replace("%", "%25")
