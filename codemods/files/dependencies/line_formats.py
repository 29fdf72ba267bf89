"""Formats with one dependency a line: requirements files, setup.cfg and conda's environment.yml."""

import dataclasses
import re
from collections.abc import Iterator

from codemods.files.dependencies.entries import Entry, quoted, remove_lines, requirement_entry
from codemods.files.dependencies.requirement import Requirement, normalise
from codemods.files.text import Edit

_LOGICAL_LINE = re.compile(r"(?m)^([ \t]*)([^\s#](?:\\\n|[^\s]|[ \t]+(?=[^\s#]))*)")
_VIA_COMMENTS = re.compile(r"[^\n]*\n[ \t]+# via\b[^\n]*(\n[ \t]+#  [^\n]*)*")
_CFG_KEYS = {"install_requires", "setup_requires", "tests_require"}
_YAML_ITEM = re.compile(r"""-[ \t]+(["']?)(.*)\1""")
_CONDA = re.compile(r"(?:[\w./-]+::)?([\w.-]+)\s*(.*)")
_CONDA_NAMES = {"torch": "pytorch", "numpy": "numpy"}


def requirements_file(text: str) -> Iterator[Entry]:
    is_hashed = "--hash" in text  # pip then refuses any requirement without one, and a git URL has none.
    for line in _LOGICAL_LINE.finditer(text):
        if line[2].startswith("-") and not line[2].startswith(("-e", "--editable")):
            continue
        via = _VIA_COMMENTS.match(text, line.end())
        removal = remove_lines(text, line.start(), (via or line).end())
        specifier = line[2].replace("\\\n", " ")
        yield requirement_entry(
            specifier, line.span(2), removal, lambda new: None if is_hashed else new.line, f"\n{line[1]}"
        )


def setup_cfg(text: str) -> Iterator[Entry]:
    section = key = ""
    key_indent = 0
    for line in _LOGICAL_LINE.finditer(text):
        start, end = line.span(2)
        is_continuation = bool(key) and len(line[1]) > key_indent
        if line[2].startswith(";"):
            continue
        if not is_continuation:
            if line[2].startswith("["):
                section, key = line[2].strip("[] \t"), ""
                continue
            assignment = re.match(r"([^=:]*?)\s*[=:]\s*", line[2])
            key, key_indent = assignment[1].replace("-", "_") if assignment else "", len(line[1])
            start += assignment.end() if assignment else 0
        if start == end or not (section == "options.extras_require" or (section == "options" and key in _CFG_KEYS)):
            continue
        if is_continuation:
            removal, separator = remove_lines(text, start, end), f"\n{line[1]}"
        else:
            removal, separator = Edit(len(text[:start].rstrip(" \t")), end, ""), f"\n{line[1]}    "
        if is_continuation or ";" not in text[start:end]:
            entries = [requirement_entry(text[start:end], (start, end), removal, _cfg_value, separator)]
        else:  # On the key's own line, a semicolon may divide a list instead of starting a marker.
            entries = list(_semicolon_list(text, start, end))
        for entry in entries:
            yield dataclasses.replace(entry, group="" if key == "install_requires" else key)


def _cfg_value(new: Requirement) -> str | None:
    return new.standard and new.standard.replace("%", "%%")


def _semicolon_list(text: str, start: int, end: int) -> Iterator[Entry]:
    has_marker = re.search("""["']""", text[start:end])
    for item in re.compile(r"([^;\s](?:[^;]*[^;\s])?)(\s*;\s*)?").finditer(text, start, end):
        first = item.start() if item[2] else start + len(text[start : item.start()].rstrip("; \t"))
        entry = requirement_entry(item[1], item.span(1), Edit(first, item.end(), ""), _cfg_value, "; ")
        yield dataclasses.replace(entry, removal=None) if has_marker else entry


def conda_environment(text: str) -> Iterator[Entry]:
    conda: list[re.Match[str]] = []
    pip: list[re.Match[str]] = []
    pip_header = None
    inside = False
    for line in _LOGICAL_LINE.finditer(text):
        if not line[2].startswith("-"):
            inside = bool(re.fullmatch(r"""["']?dependencies["']?\s*:""", line[2])) or (inside and bool(line[1]))
        elif inside and re.fullmatch(r"""-\s+["']?pip["']?\s*:""", line[2]):
            pip_header = line
        elif inside and _YAML_ITEM.fullmatch(line[2]):
            (pip if pip_header and len(line[1]) > len(pip_header[1]) else conda).append(line)
    for line in pip:
        entry = _yaml_entry(text, line)
        if pip_header and len(pip) == 1 and entry.removal:  # conda fails on an empty `pip:`.
            entry = dataclasses.replace(
                entry, removal=[remove_lines(text, *each.span()) for each in (pip_header, line)]
            )
        yield entry
    for line in conda:
        entry = _yaml_entry(text, line)
        package = _CONDA.fullmatch(text[entry.start : entry.end].strip("\"'"))
        if not package:
            continue

        # fs-compat is no conda package, so it goes into the `pip:` list, of which conda reads only one.
        def spell(new: Requirement, indent: str = line[1]) -> str | None:
            if new.line in _CONDA_NAMES:
                return _CONDA_NAMES[new.line]
            item = f"- {_yaml_scalar(new.line, '')}"
            return f"{pip[0][1]}{item}\n" if pip else None if pip_header else f"pip:\n{indent}    {item}"

        elsewhere = pip[0].start() if pip else None
        span, removal = (entry.start, entry.end), [remove_lines(text, *line.span())]
        separator = f"\n{text[line.start() : entry.start]}"
        yield Entry(normalise(package[1]), package[2], *span, removal, spell, separator, elsewhere=elsewhere)


def _yaml_entry(text: str, line: re.Match[str]) -> Entry:
    item = _YAML_ITEM.fullmatch(text, *line.span(2))
    assert item is not None
    start, removal = item.start(1), remove_lines(text, *line.span())
    separator = f"\n{text[line.start() : start]}"
    return requirement_entry(
        item[2], (start, item.end()), removal, lambda new: _yaml_scalar(new.line, item[1]), separator
    )


def _yaml_scalar(value: str, quote: str) -> str | None:
    is_plain = not quote and re.match(r"[\w./]|-e", value) and not re.search(r": | #|:$", value)
    return value if is_plain else quoted(value, quote or '"')
