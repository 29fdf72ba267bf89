"""The catalog of finding codes as prose, for `fs-migrate explain` and for docs/findings.md."""

import textwrap
from collections.abc import Sequence

from codemods.report.findings import Kind, Severity

_EFFECTS = {Severity.NOTE: "note, exit 0", Severity.ACTION: "action, exit 1", Severity.ERROR: "error, exit 2"}
_INTRODUCTION = """\
# Findings

Each finding that `fs-migrate` prints has one of these codes, which keep their meaning between releases.
`fs-migrate explain CODE` prints the same text. A **note** leaves the exit code at 0, an **action** is left for a person
and makes it 1, and an **error** makes it 2.

This page is generated from `codemods/report/catalog/` by `fs-migrate explain --markdown > docs/findings.md`.
"""


def as_text(kind: Kind, width: int = 100) -> str:
    parts = [f"{kind.code} {kind.name} ({_EFFECTS[kind.severity]})"]
    parts += [_wrapped(paragraph, width) for paragraph in (kind.reason, f"What to do: {kind.advice}")]
    parts += [f"{title}:\n\n{textwrap.indent(code, '    ')}" for title, code in _examples(kind)]
    return "\n\n".join(parts)


def as_markdown(kinds: Sequence[Kind]) -> str:
    rows = [f"| [{k.code}](#{k.code.lower()}-{k.name}) | {k.name} | {k.severity.value} |" for k in kinds]
    parts = [_INTRODUCTION.rstrip(), "\n".join(["| Code | Name | Severity |", "|---|---|---|", *rows])]
    for kind in kinds:
        parts += [f"## {kind.code} {kind.name}", kind.reason, f"**What to do:** {kind.advice}"]
        parts += [f"{title}:\n\n```\n{code}\n```" for title, code in _examples(kind)]
    return "\n\n".join(parts)


def _examples(kind: Kind) -> list[tuple[str, str]]:
    examples = [("Before", kind.before), ("After", kind.after)]
    return [(title, textwrap.dedent(code).strip("\n")) for title, code in examples if code]


def _wrapped(text: str, width: int) -> str:
    return "\n".join(
        textwrap.fill(line, width, break_on_hyphens=False, break_long_words=False) for line in text.split("\n")
    )
