"""The end of a run's text: what changed, where each feature stands, and the next step."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from codemods.analysis.outcomes import Destination, Target
from codemods.cli.terminal import Palette, Style, clean
from codemods.migrate import Migration
from codemods.report.catalog.files import INSTALL_COMPAT
from codemods.report.findings import Severity
from codemods.report.places import in_order, shown

_LISTED_FILES = 40
_DESTINATIONS: dict[Destination, tuple[str, Style]] = {
    Destination.TORCH: ("plain torch", "green"),
    Destination.COMPAT: ("fs_compat", "cyan"),
    Destination.FAIRSCALE: ("stays on fairscale", "yellow"),
}


def summary_lines(migration: Migration, written: bool, argv: Sequence[str], paint: Palette) -> list[str]:
    changes = migration.changes
    checked = _count(len(migration.selection.requested), "Python file")
    if changes:
        verb = "Rewrote" if written else "Would rewrite"
        lines = [paint(f"{verb} {_count(len(changes), 'file')} ({checked} checked):", "bold")]
        for change in changes[:_LISTED_FILES]:
            lines.append(f"  {clean(shown(change.path))}{' (new)' if change.old is None else ''}")
        if len(changes) > _LISTED_FILES:
            lines.append(f"  and {len(changes) - _LISTED_FILES} more, which --output-format json lists")
    else:
        lines = [paint(f"Nothing {'was rewritten' if written else 'to rewrite'} ({checked} checked).", "bold")]
    if features := _feature_lines(migration, paint):
        lines += [paint("Features:", "bold"), *features]
    return [*lines, f"{paint('Next:', 'bold', 'green')} {clean(_next_step(migration, written, argv))}"]


def _feature_lines(migration: Migration, paint: Palette) -> list[str]:
    files: dict[tuple[str, Destination], set[Path]] = {}
    for outcome in migration.outcomes:
        files.setdefault((outcome.feature.value, outcome.destination), set()).update(outcome.paths)
    lines = []
    for feature, destination in sorted(files, key=lambda key: (key[0], list(Destination).index(key[1]))):
        label, colour = _DESTINATIONS[destination]
        if destination is Destination.COMPAT and any(each.holds_back == feature for each in migration.findings):
            label = "held back on fs_compat"
        lines.append(f"  {feature:<18} {paint(label, colour)} ({_count(len(files[feature, destination]), 'file')})")
    return lines


def _next_step(migration: Migration, written: bool, argv: Sequence[str]) -> str:
    findings = in_order(migration.findings)
    errors, actions = ([f for f in findings if f.kind.severity is level] for level in (Severity.ERROR, Severity.ACTION))
    if errors:
        return f"fix the {_count(len(errors), 'error')} above and run again (fs-migrate explain {errors[0].kind.code})."
    if migration.changes and not written:
        arguments = [argument for argument in argv if argument not in ("--check", "--diff")]
        if len(arguments) > 8:
            return f"run again without {'--diff' if '--diff' in argv else '--check'} to write the changes."
        return f"write the changes with: fs-migrate {shlex.join(arguments)}"
    if to_do := [finding for finding in actions if not finding.holds_back]:
        places = _count(len(to_do), "place")
        return f'see to the {places} marked "action" above (fs-migrate explain {to_do[0].kind.code}).'
    if actions:
        flags = " ".join(sorted({f"--accept {finding.holds_back}" for finding in actions}))
        return f"see to the reasons above (fs-migrate explain {actions[0].kind.code}), or pass {flags}."
    if migration.changes:
        first = "install fs-compat" if any(f.kind is INSTALL_COMPAT for f in findings) else "review the changes"
        return f"{first} and run your tests; to compare old and new training, see: fs-migrate verify --help"
    if migration.settings.target is Target.COMPAT and migration.outcomes:
        return "to go on to plain torch, run again with --target fsdp2."
    return "nothing to do."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
