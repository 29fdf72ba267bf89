"""Dependencies in pyproject.toml: lists of requirements, and the tables of Poetry and its like."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from codemods.files.config import load_toml
from codemods.files.dependencies.entries import Entry, line_start, remove_lines, string_item
from codemods.files.dependencies.requirement import Requirement, normalise

_STRING = r'''"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?\'{3,5}|"(?:\\.|[^\\"\n])*"|'[^'\n]*\''''
_TOKEN = re.compile(rf"""#[^\n]*|{_STRING}|[^\s"'#=,.\[\]{{}}]+|\S|\n""", re.DOTALL)
_LISTS = re.compile(
    r"project\.(dependencies|optional-dependencies\..+)|dependency-groups\..+|build-system\.requires"
    r"|tool\.(?!fs-migrate).*\b(dependencies|requires|deps)(\..+)?"
)
_TABLES = re.compile(r"tool\.(poetry|pixi)\.(.+\.)?(dev-|pypi-)?dependencies")


def pyproject(text: str) -> Iterator[Entry]:
    """Raises ValueError for invalid TOML, so that the scan below meets only valid statements."""
    document = load_toml(text)
    table: list[str] = []
    for tokens in _statements(text):
        words = [token[0] for token in tokens]
        if words[0] == "[":
            table = _keys(words)
            if _TABLES.fullmatch(".".join(table[:-1])):  # A dependency with a table of its own.
                yield Entry(normalise(table[-1]), "", tokens[0].start(), tokens[-1].end(), None, lambda _: None, "")
            continue
        equals = words.index("=")
        route = [*table, *_keys(words[:equals])]
        if _TABLES.fullmatch(".".join(route[:-1])) and words[equals + 1] != "[":
            value: Any = document
            for key in route:
                value = value[key]
            yield _keyed(text, tokens, route, value)
        elif route[:3] == ["tool", "uv", "sources"] and len(route) == 4:  # Where a listed dependency comes from.
            span = tokens[0].start(), tokens[-1].end()
            yield Entry(
                normalise(route[3]), "", *span, [remove_lines(text, *span)], lambda _: "", "", elsewhere=span[0]
            )
        elif route[:3] == ["tool", "poetry", "extras"]:  # These refer to dependencies by name alone.
            for entry in _list_items(text, tokens[equals + 1 :]):
                yield dataclasses.replace(entry, spell=lambda new: json.dumps(new.name))
        elif _LISTS.fullmatch(".".join(route)):
            yield from _list_items(text, tokens[equals + 1 :])


def _statements(text: str) -> Iterator[list[re.Match[str]]]:
    tokens: list[re.Match[str]] = []
    depth = 0
    for token in _TOKEN.finditer(f"{text}\n"):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "\n" and tokens and not depth:
            yield tokens
            tokens = []
        elif token[0][0] not in "#\n":
            tokens.append(token)


def _keys(words: list[str]) -> list[str]:
    return [_string(word) if word[0] in "\"'" else word for word in words if word not in ("[", "]", ".")]


def _string(literal: str) -> str:
    return str(load_toml(f"value = {literal}")["value"])


def _list_items(text: str, tokens: list[re.Match[str]]) -> Iterator[Entry]:
    brackets = []
    for token in tokens:
        if token[0] in ("[", "{"):
            brackets.append(token[0])
        elif token[0] in ("]", "}"):
            brackets.pop()
        elif token[0][0] in "\"'" and brackets[-1:] == ["["]:
            yield string_item(text, *token.span(), _string(token[0]))


def _keyed(text: str, tokens: list[re.Match[str]], route: list[str], value: Any) -> Entry:
    """`name = "version"` or `name = { version = ..., optional = true }`."""
    fields = value if isinstance(value, dict) else {"version": value}
    start, end = tokens[0].start(), tokens[-1].end()

    def spell(new: Requirement) -> str | None:
        if new.poetry_fields is None or route[1] != "poetry" or tokens[1][0] != "=":
            return None
        kept = {key: fields[key] for key in ("optional", "markers", "platform", "python") if key in fields}
        pairs = ", ".join(f"{key} = {json.dumps(item)}" for key, item in {**new.poetry_fields, **kept}.items())
        return f"{new.name} = {{ {pairs} }}"

    indent = text[line_start(text, start) : start]
    versions = str(fields.get("version", ""))
    return Entry(normalise(route[-1]), versions, start, end, [remove_lines(text, start, end)], spell, f"\n{indent}")
