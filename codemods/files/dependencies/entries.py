"""One dependency where it stands in a file, and the edits that remove it or put another in its place."""

import dataclasses
import json
import re
from collections.abc import Callable

from codemods.files.dependencies.requirement import Requirement, normalise, parse
from codemods.files.text import Edit

_OWN_SYNTAX = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(?:\[[^\]]*\])?\s*([<>=!~:|].*|$)")
_LOCATED = re.compile(
    r"(?:/|egg=)(fairscale|fs[-_]compat)(?:\.git)?(?:-\d[^/\s]*|/archive/\S*)?/?(?=[@#&\[;\s]|$)", re.I
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """`spell` gives the text that names another requirement in this place, or None if this place cannot hold it."""

    name: str
    versions: str
    start: int
    end: int
    removal: list[Edit] | None = None  # None if only a person can tell what an edit would break.
    spell: Callable[[Requirement], str | None] = lambda _: None
    separator: str = ""  # What stands between this entry and a new one that is put before it.
    group: str = ""  # The extra or other list that it belongs to; empty if it is always installed.
    elsewhere: int | None = None  # Where fs-compat goes, if not in this entry's place.


def requirement_entry(
    specifier: str, span: tuple[int, int], removal: Edit, write: Callable[[Requirement], str | None], separator: str
) -> Entry:
    """An entry in pip's syntax. What `write` puts in its place gets its environment marker."""
    specifier = re.sub(r"\s--\w.*", "", specifier)  # pip's options for one requirement, such as hashes.
    body, _, marker = specifier.partition(";")

    def spell(new: Requirement) -> str | None:
        # After a URL, the semicolon needs a space before it.
        return write(Requirement(f"{new.line} ; {marker.strip()}") if marker and ";" not in new.line else new)

    removals = [removal] if not marker or parse(f"name;{marker}") else None
    if parsed := parse(specifier):
        return Entry(normalise(parsed.name), str(parsed.specifier), *span, removals, spell, separator)
    if located := _LOCATED.search(body):
        return Entry(normalise(located[1]), "", *span, removals, spell, separator)
    own = _OWN_SYNTAX.match(body)  # Such as `fairscale: gpu`, which some code of the project's takes apart.
    return Entry(normalise(own[1]), own[2], *span) if own else Entry("", "", *span)


def quoted(value: str | None, quote: str) -> str | None:
    """A string literal that Python, TOML and YAML all read alike."""
    if value is None:
        return None
    if "\\" not in value:
        for candidate in (quote, '"', "'"):
            if candidate not in value:
                return f"{candidate}{value}{candidate}"
    return json.dumps(value, ensure_ascii=False)


def line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def line_end(text: str, offset: int) -> int:
    end = text.find("\n", offset)
    return len(text) if end < 0 else end


def remove_lines(text: str, start: int, end: int) -> Edit:
    return Edit(line_start(text, start), min(line_end(text, end) + 1, len(text)), "")


def string_item(text: str, start: int, end: int, value: str, group: str) -> Entry:
    """The string literal at `start:end`, an item of a bracketed list in Python or TOML."""
    before, after = text[line_start(text, start) : start], text[end : line_end(text, end)]
    comma = re.compile(r"\s*,[ \t]*").match(text, end)
    if not before.strip() and re.fullmatch(r"\s*,?\s*(#.*)?", after):
        removal = remove_lines(text, start, end)
    elif comma and not re.fullmatch(r"\s*,\s*(#.*)?", after):
        removal = Edit(start, comma.end(), "")
    elif before.rstrip().endswith(","):
        removal = Edit(start - len(before) + len(before.rstrip()) - 1, end, "")
    else:
        removal = Edit(start, comma.end() if comma else end, "")
    quote = "'" if text[end - 1] == "'" else '"'
    separator = ", " if before.strip() else f",\n{before}"
    entry = requirement_entry(value, (start, end), removal, lambda new: quoted(new.standard, quote), separator)
    return dataclasses.replace(entry, group=group)
