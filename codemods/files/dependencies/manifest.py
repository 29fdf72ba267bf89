"""One dependency file of any format."""

import re
from collections.abc import Sequence
from pathlib import Path

from codemods.files.config import load_toml
from codemods.files.dependencies import line_formats
from codemods.files.dependencies.entries import Entry
from codemods.files.dependencies.mentions import IGNORE_COMMENT
from codemods.files.dependencies.pyproject import pyproject
from codemods.files.dependencies.requirement import Requirement
from codemods.files.dependencies.setup_script import setup_script
from codemods.files.errors import SourceError, about_file
from codemods.files.source import Source, load_source, read_source, read_text
from codemods.files.text import Edit
from codemods.report.catalog import files as codes
from codemods.report.findings import Location

# fairscale as an item in a layout that no reader knows, such as a YAML list in brackets.
_STRAY = re.compile(r"""(?im)^[^#\n]*?[\[,]\s*["']?(fairscale)\s*["'<>=~,\]]""")
# Common packages that install torch or numpy with them.
_SUPPLIERS = {
    "torch": ("pytorch", "torchvision", "torchaudio", "lightning", "pytorch-lightning"),
    "numpy": ("torchvision", "transformers", "scipy", "pandas", "matplotlib", "scikit-learn"),
}


class Manifest:
    def __init__(self, path: Path, data: bytes | None = None) -> None:
        """`data` stands in for the file's bytes when an earlier step has rewritten them. Raises SourceError."""
        self.path = path
        if path.suffix == ".py":
            self.source = read_source(path) if data is None else load_source(path, data)
        else:
            self.source = read_text(path)
        self.entries = [entry for entry in _entries(self.source) if not self._is_ignored(entry)]

    def named(self, *names: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.name in names]

    def locate(self, entry: Entry) -> Location:
        return self.source.locate_offset(entry.start)

    @property
    def includes_others(self) -> bool:
        return bool(re.search(r"(?m)^[ \t-]*(-r|--requirement)\b", self.source.text))

    def supplies(self, name: str, group: str = "") -> bool:
        """Whether installing `group` installs the package."""
        return any(entry.group in ("", group) for entry in self.named(name, *_SUPPLIERS.get(name, ())))

    def declares(self, compat: Requirement | None, group: str | None = None) -> bool:
        """Whether fs-compat is installed with `group`, or without one, with any."""
        if compat and not compat.standard and compat.line in self.source.text:
            return True
        entries = self.named("fs-compat", compat.name if compat else "fs-compat")
        return any(group is None or entry.group in ("", group) for entry in entries)

    def edited(
        self, compat: Requirement | None, orphans: Sequence[str], settings: Sequence[Edit], *, keep_fairscale: bool
    ) -> bytes | None:
        """The file with these beside fairscale or in its place. None if any entry is beyond us: others may need it."""
        edits = []
        for entry in self.named("fairscale"):
            if entry.removal is None:
                return None
            wanted = [Requirement(name) for name in orphans if not self.supplies(name, entry.group)]
            if compat and not self.declares(compat, entry.group):
                wanted.append(compat)
            texts = []
            for requirement in wanted:
                if (text := entry.spell(requirement)) is None:
                    return None
                if requirement is compat and entry.elsewhere is not None:
                    edits.append(Edit(entry.elsewhere, entry.elsewhere, text))
                elif text:
                    texts.append(text)
            if keep_fairscale:
                texts.append(self.source.text[entry.start : entry.end])
            edits += [Edit(entry.start, entry.end, entry.separator.join(texts))] if texts else entry.removal
        return self._render([*edits, *settings])

    def _is_ignored(self, entry: Entry) -> bool:
        end = self.source.text.find("\n", entry.end)
        return bool(IGNORE_COMMENT.search(self.source.text[entry.end : None if end < 0 else end]))

    def _render(self, edits: Sequence[Edit]) -> bytes | None:
        """The edited bytes, if they are still valid."""
        text = self.source.text
        last = max(edits, key=lambda edit: edit.end, default=None)
        if last and last.end == len(text) and not last.text and not text.endswith("\n") and last.start:
            edits = [*edits, Edit(last.start - 1, last.start, "")] if text[last.start - 1] == "\n" else edits
        try:
            data = self.source.render(_merged(edits))
            if self.path.suffix == ".py":
                load_source(self.path, data).parse()
            elif self.path.suffix == ".toml":
                load_toml(load_source(self.path, data, strict=False).text)
        except (SourceError, ValueError):
            return None
        return data


def _merged(edits: Sequence[Edit]) -> list[Edit]:
    """Neighbouring removals may claim the same comma or line end."""
    merged: list[Edit] = []
    for edit in sorted(edits, key=lambda edit: edit.start):
        if merged and edit.start < merged[-1].end and not edit.text:
            merged[-1] = Edit(merged[-1].start, max(edit.end, merged[-1].end), merged[-1].text)
        else:
            merged.append(edit)
    return merged


def _entries(source: Source) -> list[Entry]:
    suffix, text = source.path.suffix, source.text
    if suffix == ".py":
        return list(setup_script(source))
    if suffix == ".cfg":
        return list(line_formats.setup_cfg(text))
    if suffix == ".toml":
        try:
            return list(pyproject(text))
        except ValueError as error:
            raise SourceError(about_file(codes.SYNTAX_ERROR, source.path, f"is not valid TOML: {error}")) from None
    if suffix in (".yml", ".yaml"):
        strays = [Entry("fairscale", "", *match.span(1)) for match in _STRAY.finditer(text)]
        return [*line_formats.conda_environment(text), *strays]
    return list(line_formats.requirements_file(text))
