"""The probe is loaded by bare interpreters, in whichever order a script imports things."""

import ast
import graphlib
from pathlib import Path

from codemods.verify import probe

FILES = sorted(Path(probe.__file__).parent.glob("*.py"))


def test_no_import_is_circular():
    graph = {}
    for file in FILES:
        graph[file.stem] = set()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                graph[file.stem].update([node.module] if node.module else [alias.name for alias in node.names])
    assert "instruments" in graph["child"]  # Imports inside functions count too.
    graphlib.TopologicalSorter(graph).prepare()
