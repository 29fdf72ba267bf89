"""The module of helpers that a package gets."""

import ast
import itertools
import re
import sys
from pathlib import Path

from codemods.editing import layout
from codemods.editing.helpers import OPTIONAL, Helpers, Style
from codemods.engine import syntax
from codemods.engine.emitted import EMITTED, NewImport, import_statements
from codemods.files.source import Source, SourceError, load_source, read_source

_STEM = "_torch_helpers"
_HEAD = '"""Helpers on plain torch. fs-migrate wrote them, and they are yours to edit."""'


class HelperModule:
    """One that an earlier run wrote is extended. If it has been edited since, the new one gets another name."""

    def __init__(self, folder: Path) -> None:
        self.wanted: set[str] = set()
        for number in itertools.count(1):
            self.path = folder / f"{_STEM}{number if number > 1 else ''}.py"
            self.old = load_source(self.path, b"")
            if not self.path.is_symlink() and not self.path.exists() and not self.path.with_suffix("").exists():
                return
            if self._adopt():
                return

    def _adopt(self) -> bool:
        try:
            source = read_source(self.path)
            tree = source.parse()
        except SourceError:
            return False
        defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        options = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)} & OPTIONAL.keys()
        # A helper may stand there only because another one calls it, and then asks for no optional part.
        for wanted in (defined | options, (defined - OPTIONAL.keys()) | options):
            if _meaning(source.text) == _meaning(_text(wanted)):
                self.old, self.wanted = source, wanted
                return True
        return False

    def contents(self) -> tuple[Source, bytes]:
        text = _text(self.wanted)
        if _meaning(text) == _meaning(self.old.text):
            return self.old, self.old.data
        return self.old, (layout.formatted(load_source(self.path, text.encode())) or text).encode()


def _meaning(text: str) -> list[str]:
    """What a formatter leaves of it. A comment that the user added counts as an edit."""
    code = [each for each in ast.parse(text).body if not isinstance(each, syntax.Import)]
    return [*map(syntax.meaning, code), *re.findall(r"# (.*)", text)]


def _text(wanted: set[str]) -> str:
    imports = set()

    def spell(name: str) -> str:
        if name in EMITTED:
            imports.add(NewImport(EMITTED[name].module, EMITTED[name].name, name))
        return name

    code = Helpers(wanted, typed=True).text(spell, Style())
    sections: dict[bool, list[str]] = {True: [], False: []}
    for (_, module), lines in import_statements(imports):
        sections[module.partition(".")[0] in sys.stdlib_module_names] += lines
    paragraphs = [_HEAD, "from __future__ import annotations", *map("\n".join, sections.values())]
    gap = "\n\n\n" if code.startswith(("def ", "class ", "@")) else "\n\n"
    return "\n\n".join(filter(None, paragraphs)) + gap + code + "\n"
