"""Dependencies in pyproject.toml: lists of requirements, and the tables of Poetry and its like."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from codemods.files.config import load_toml
from codemods.files.dependencies.entries import Entry, line_start, remove_lines, string_item
from codemods.files.dependencies.requirement import Requirement, normalise

Route = tuple[str | int, ...]

_LISTS = re.compile(
    r"project\.(dependencies|optional-dependencies\..+)|dependency-groups\..+|build-system\.requires"
    r"|tool\.(?!fs-migrate).*\b(dependencies|requires|deps)(\..+)?"
)
_TABLES = re.compile(r"tool\.(poetry|pixi)\.(.+\.)?(dev-|pypi-)?dependencies")
_ALWAYS_INSTALLED = re.compile(r"(project|tool\.poetry|tool\.pixi)\.(pypi-)?dependencies")


def pyproject(text: str) -> Iterator[Entry]:
    """Raises ValueError for invalid TOML."""
    return _entries(text, (), load_toml(text))


def _entries(text: str, route: Route, container: Any) -> Iterator[Entry]:
    place = ".".join(map(str, route))
    group = "" if _ALWAYS_INSTALLED.fullmatch(place) else place
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        inner = (*route, key)
        if isinstance(key, str) and _TABLES.fullmatch(place):
            yield dataclasses.replace(_keyed(text, inner, value), group=group)
        elif (
            place == "tool.uv.sources" and normalise(str(key)) == "fairscale"
        ):  # It goes with the entry that it serves.
            yield dataclasses.replace(_keyed(text, inner, value), spell=lambda _: "")
        elif isinstance(value, dict | list):
            yield from _entries(text, inner, value)
        elif isinstance(key, int) and isinstance(value, str):
            is_poetry_extra = place.startswith("tool.poetry.extras.")  # These refer to dependencies by name alone.
            if (is_poetry_extra or _LISTS.fullmatch(place)) and (found := _find(text, inner, value)):
                entry = string_item(text, *found.span(), str(value), "" if is_poetry_extra else group)
                yield dataclasses.replace(entry, spell=lambda new: json.dumps(new.name)) if is_poetry_extra else entry


def _find(text: str, route: Route, value: Any, before: str = "") -> re.Match[str] | None:
    """tomlkit keeps a value's spelling but not its place. Among equal spellings, try which one holds this value."""
    matches = list(re.finditer(f"{before}(?P<value>{re.escape(value.as_string())})", text))
    if len(matches) == 1:
        return matches[0]
    for match in matches:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            changed = load_toml(f"{text[: match.start('value')]}0{text[match.end() :]}")
            for key in route:
                changed = changed[key]
            if changed == 0:
                return match
    return None


def _keyed(text: str, route: Route, value: Any) -> Entry:
    """`name = "version"` or `name = { version = ..., optional = true }`, on lines of its own."""
    name = str(route[-1])
    fields = value if isinstance(value, dict) else {"version": value}
    versions = str(fields.get("version", ""))
    key = rf"""(?m)^[ \t]*["']?{re.escape(name)}["']?[ \t]*=[ \t]*"""
    found = _find(text, route, value, key) if hasattr(value, "as_string") else None
    if not found:  # A table of its own, or dotted keys.
        start = max(text.find(f".{name}]") + 1, 0) or max(text.find(name), 0)
        return Entry(normalise(name), versions, start, start + len(name))

    def spell(new: Requirement) -> str | None:
        if new.poetry_fields is None or route[1] != "poetry" or isinstance(value, list):
            return None
        kept = {key: fields[key] for key in ("optional", "markers", "platform", "python") if key in fields}
        if list(new.poetry_fields | kept) == ["version"]:
            return f"{new.name} = {json.dumps(new.poetry_fields['version'])}"
        pairs = ", ".join(f"{key} = {json.dumps(item)}" for key, item in (new.poetry_fields | kept).items())
        return f"{new.name} = {{ {pairs} }}"

    start, end = found.end() - len(found[0].lstrip()), found.end()
    indent = text[line_start(text, start) : start]
    return Entry(normalise(name), versions, start, end, [remove_lines(text, start, end)], spell, f"\n{indent}")
