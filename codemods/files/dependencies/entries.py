"""One dependency where it stands in a file, and the edits that remove it or put another in its place."""

import dataclasses
import json
import re
from collections.abc import Callable

from codemods.files.dependencies.requirement import Requirement, normalise
from codemods.files.text import Edit

_NAMED = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(?:\[[^\]]*\])?\s*([<>=!~(@;].*|--hash.*)?", re.DOTALL)
_LOCATED = re.compile(
    r"(?:/|egg=)(fairscale|fs[-_]compat)(?:\.git)?(?:-\d[^/\s]*|/archive/\S*)?/?(?=[@#&\[;\s]|$)", re.I
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """`spell` gives the text for `start:end` that names fs-compat instead, or None if this place cannot hold it."""

    name: str
    versions: str
    start: int
    end: int
    removal: list[Edit] | None
    spell: Callable[[Requirement], str | None]
    separator: str  # What stands between this entry and a new one that is put before it.
    elsewhere: int | None = None  # Where `spell`'s text goes, if not in this entry's place.


def split(specifier: str) -> tuple[str, str, str]:
    """A requirement's normalised name (empty if it has none), its versions and its environment marker."""
    body, _, marker = specifier.partition(";")
    if named := _NAMED.fullmatch(body):
        return normalise(named[1]), named[2] or "", marker.strip()
    located = _LOCATED.search(body)
    return normalise(located[1]) if located else "", "", marker.strip()


def with_marker(specifier: str | None, marker: str) -> str | None:
    """After a URL, the semicolon needs a space before it."""
    return f"{specifier} ; {marker}" if specifier and marker and ";" not in specifier else specifier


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


def string_item(text: str, start: int, end: int, value: str) -> Entry:
    """The string literal at `start:end`, an item of a bracketed list in Python or TOML."""
    name, versions, marker = split(value)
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
    return Entry(
        name, versions, start, end, [removal], lambda new: quoted(with_marker(new.standard, marker), quote), separator
    )
