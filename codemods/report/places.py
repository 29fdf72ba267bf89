"""Paths and findings in the form and order in which they are shown."""

import os
from collections.abc import Iterable
from pathlib import Path

from codemods.report.findings import Finding, Location, Severity


def shown(path: Path) -> str:
    """Relative to the working folder if it lies there, else absolute."""
    here = os.path.join(os.getcwd(), "")
    name = str(path)
    return "." if name + os.sep == here else name.removeprefix(here)


def position(location: Location) -> str:
    cell = "" if location.cell is None else f":cell {location.cell}"
    line = f":{location.line}:{max(location.column, 1)}" if location.line else ""
    return f"{shown(location.path)}{cell}{line}"


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Once each, the gravest last."""

    def key(finding: Finding) -> tuple[int, Path, int, int, int, str]:
        at = finding.location
        return list(Severity).index(finding.kind.severity), at.path, at.cell or 0, at.line, at.column, finding.kind.code

    return sorted(dict.fromkeys(findings), key=key)
