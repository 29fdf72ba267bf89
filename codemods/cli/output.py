"""A finished run in each output format."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from codemods.cli.summary import summary_lines
from codemods.cli.terminal import Palette, Style, clean
from codemods.files.ignored import repository_of
from codemods.migrate import Migration
from codemods.report.annotations import annotate_change, annotate_finding
from codemods.report.catalog.files import SKIPPED
from codemods.report.findings import Finding, Kind, Location, Severity
from codemods.report.places import in_order, position, shown

_COLOURS: dict[Severity, Style] = {Severity.NOTE: "cyan", Severity.ACTION: "yellow", Severity.ERROR: "red"}
_DIFF_COLOURS: dict[str, Style] = {"+": "green", "-": "red", "@": "cyan"}
_EXCERPT_WIDTH = 160
_LISTED_SKIPS = 20
_LISTED_NOTES = 5
_MAIN_REASONS = 3


@dataclasses.dataclass(frozen=True)
class Run:
    migration: Migration
    written: bool
    exit_code: int
    quiet: bool
    verbose: bool
    argv: Sequence[str]

    @property
    def findings(self) -> list[Finding]:
        ordered = in_order(self.migration.findings)
        return [finding for finding in ordered if not (self.quiet and finding.kind.severity is Severity.NOTE)]


def print_text(run: Run, stream: TextIO) -> None:
    """What must be done, then the features that are held back, then notes, then the summary."""
    advised: set[Kind] = set()

    def show(finding: Finding, margin: str = "") -> None:
        target = sys.stderr if finding.kind.severity is Severity.ERROR else stream
        lines = finding_lines(finding, Palette(target), with_advice=finding.kind not in advised)
        advised.add(finding.kind)
        print(*(margin + line for line in (lines[:1] if run.quiet else lines)), sep="\n", file=target, flush=True)

    for severity in (Severity.ERROR, Severity.ACTION):
        for finding in run.findings:
            if finding.kind.severity is severity and (run.quiet or not finding.holds_back):
                show(finding)
    if run.quiet:
        return
    for feature, reasons in _reasons_by_feature(run.migration.findings):
        listed = reasons if run.verbose else _main_reasons(reasons)
        print(Palette(stream)(f"Held back on fs_compat, where it works as before: {feature}", "bold"), file=stream)
        for finding in listed:
            show(
                dataclasses.replace(finding, message=finding.message.replace(f", so {feature} goes to fs_compat", "")),
                "  ",
            )
        if len(listed) < len(reasons):
            print(f"  and {len(reasons) - len(listed)} more, which --verbose lists", file=stream)
        print(f'  To leave it there, pass --accept {feature}, or set accept = ["{feature}"].', file=stream)
    notes = [finding for finding in run.findings if finding.kind.severity is Severity.NOTE]
    for kind in dict.fromkeys(note.kind for note in notes):
        alike = [note for note in notes if note.kind is kind]
        listed = alike if run.verbose else alike[: _LISTED_SKIPS if kind is SKIPPED else _LISTED_NOTES]
        for note in listed:
            show(note)
        if len(listed) < len(alike):
            what = "skipped paths" if kind is SKIPPED else f"of {kind.code}"
            print(f"and {len(alike) - len(listed)} more {what}, which --verbose lists", file=stream)
    gap = [""] if run.findings else []
    print(*gap, *summary_lines(run.migration, run.written, run.argv, Palette(stream)), sep="\n", file=stream)


def _reasons_by_feature(findings: Sequence[Finding]) -> Iterator[tuple[str, list[Finding]]]:
    for feature in sorted({finding.holds_back for finding in findings} - {""}):
        yield feature, [finding for finding in dict.fromkeys(findings) if finding.holds_back == feature]


def _main_reasons(reasons: list[Finding]) -> list[Finding]:
    """The first of each kind. The analysis gives the gravest first."""
    if len(reasons) <= _MAIN_REASONS:
        return reasons
    firsts: dict[Kind, Finding] = {}
    for finding in reasons:
        firsts.setdefault(finding.kind, finding)
    return list(firsts.values())[:_MAIN_REASONS]


def finding_lines(finding: Finding, paint: Palette, *, with_advice: bool = True) -> list[str]:
    kind, at = finding.kind, finding.location
    label = paint(f"{kind.code} {kind.severity.value}:", "bold", _COLOURS[kind.severity])
    lines = [f"{paint(clean(position(at)), 'bold')}: {label} {clean(finding.message)}"]
    if at.source_line.strip():
        code, indent = _excerpt(at)
        bar = paint("    |", "blue")
        lines += [f"{bar} {code}", f"{bar} {' ' * indent}{paint('^', _COLOURS[kind.severity])}"]
    return [*lines, f"    {paint('help:', 'blue')} {kind.advice}"] if with_advice else lines


def _excerpt(at: Location) -> tuple[str, int]:
    """The part of the line around the column, and how far along it the column is."""
    column = max(at.column - 1, 0)
    start = max(column - _EXCERPT_WIDTH // 2, 0) if len(at.source_line) > _EXCERPT_WIDTH else 0
    part = at.source_line[start : start + _EXCERPT_WIDTH].replace("\t", " ")
    return clean(part.strip()), len(clean(part[: column - start].lstrip()))


def print_json(run: Run, stream: TextIO) -> None:
    migration = run.migration
    document = {
        "format": 1,
        "target": migration.settings.target.value,
        "written": run.written,
        "exit_code": run.exit_code,
        "changed": [shown(change.path) for change in migration.changes],
        "features": [
            {
                "feature": each.feature.value,
                "destination": each.destination.value,
                "paths": list(map(shown, each.paths)),
            }
            for each in migration.outcomes
        ],
        "findings": [
            {
                "code": finding.kind.code,
                "name": finding.kind.name,
                "severity": finding.kind.severity.value,
                "path": shown(finding.location.path),
                "cell": finding.location.cell,
                "line": finding.location.line or None,
                "column": max(finding.location.column, 1) if finding.location.line else None,
                "source": finding.location.source_line,
                "message": finding.message,
                "advice": finding.kind.advice,
            }
            for finding in run.findings
        ],
    }
    # A CI runner obeys `##[command]` even inside a JSON string.
    print(json.dumps(document, indent=2).replace("##", "#\\u0023").replace("\x7f", "\\u007f"), file=stream)


def print_github(run: Run, stream: TextIO) -> None:
    for change in run.migration.changes:
        pairs = enumerate(zip((change.old or b"").splitlines(), change.new.splitlines(), strict=False), start=1)
        first = next((number for number, (old, new) in pairs if old != new), 1)
        print(annotate_change(change.path, first, written=run.written), file=stream)
    for finding in run.findings:
        print(annotate_finding(finding), file=stream)


FORMATS: dict[str, Callable[[Run, TextIO], None]] = {"text": print_text, "json": print_json, "github": print_github}


def print_patch(migration: Migration) -> None:
    """Exact bytes for a pipe or a file, and cleaned, coloured lines for a terminal."""
    from codemods.report.patch import patch, readable_lines

    changes, here = migration.changes, Path.cwd()
    base = here if all(change.path.is_relative_to(here) for change in changes) else migration.selection.root
    top = repository_of(base) or base
    paint = Palette(sys.stdout)
    for change in changes:
        name = change.path.relative_to(base).as_posix()
        if sys.stdout.isatty():
            lines = readable_lines(name, change.old or b"", change.new)
            print(*(paint(line, "bold") for line in lines[:2]), sep="\n")
            for line in lines[2:]:
                print(paint(line, _DIFF_COLOURS[line[0]]) if line[:1] in _DIFF_COLOURS else line)
        else:
            sys.stdout.buffer.write(patch(name, change.path.relative_to(top).as_posix(), change.old, change.new))
    sys.stdout.flush()
