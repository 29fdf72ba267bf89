"""Why a file cannot be read or written."""

import errno
from pathlib import Path

from codemods.report.catalog import files as codes
from codemods.report.findings import Finding, Kind, Location


class SourceError(Exception):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return f"{self.finding.location.path}: {self.finding.message}"


def about_file(kind: Kind, path: Path, message: str, line: int = 0) -> Finding:
    return Finding(kind, Location(path, line, 1 if line else 0), message)


def cannot_read(path: Path, error: OSError) -> Finding:
    if error.errno == errno.ELOOP:
        return about_file(codes.LINK_LOOP, path, "this symbolic link is part of a loop")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return about_file(codes.MISSING_PATH, path, "no such file or folder")
    return about_file(codes.UNREADABLE, path, f"cannot be read: {error.strerror}")
