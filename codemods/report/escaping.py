"""Users' text, made harmless for terminals and CI logs."""

import re

# Controls, line and paragraph separators, marks that reorder text, and the undecodable bytes of file names.
_INVISIBLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# CI runners obey `::name` at the start of a line, and `##[name]` or `##vso[name]` anywhere in it.
_WORKFLOW_COMMAND = re.compile(r"^\s*:(?=:)|#(?=#\w*\[)")


def clean(text: str) -> str:
    """One line that shows `text` and can do nothing else. Tabs stay."""
    visible = _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return _WORKFLOW_COMMAND.sub(lambda match: f"{match[0][:-1]}\\x{ord(match[0][-1]):02x}", visible)
