"""Imports flow one way."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
_BASE = ["fs_compat._tables", "fs_compat._torch", "fs_compat._messages", "fs_compat._containers"]
_FACE = [f"fs_compat.{name}" for name in ["nn", "optim", "internal", "utils", "fair_dev"]]
_READING = ["codemods.files", "codemods.report", "fs_compat._tables"]
_RESULTS = [f"codemods.analysis.{name}" for name in ["changes", "outcomes", "references", "review"]]

# A package may import itself and what its row lists. The longest matching row applies.
ALLOWED = {
    "fs_compat": ["torch", "safetensors", "transformers"],
    "fs_compat._tables": [],
    "fs_compat._torch": ["torch", *_BASE],
    "fs_compat._shards": ["torch", *_BASE],
    "fs_compat._engines": ["torch", "fs_compat._shards", *_BASE],
    "fs_compat.convert": ["torch", "safetensors", "fs_compat._shards", "fs_compat._install", "fs_compat.plan", *_BASE],
    "fs_compat.plan": ["torch", "transformers", "fs_compat._shards", "fs_compat.policies", *_BASE],
    **{face: ["torch", "numpy", "fs_compat._engines", "fs_compat._shards", *_FACE, *_BASE] for face in _FACE},
    "codemods.report": ["fs_compat._tables"],
    "codemods.files": ["packaging", "pathspec", "tomlkit", "codemods.report"],
    "codemods.engine": _READING,
    "codemods.rules": ["codemods.engine", *_RESULTS, *_READING],
    "codemods.analysis": ["codemods.engine", *_READING],
    "codemods.analysis.plain_torch": ["codemods.rules", "codemods.analysis", "codemods.engine", *_READING],
    "codemods.helpers": ["torch", "fs_compat.nn.checkpoint._passes"],
    "codemods.editing": ["libcst", "ruff", "codemods.analysis", "codemods.engine", *_READING],
    "codemods.migrate": ["codemods.editing", "codemods.analysis", *_READING],
    "codemods.verify": ["codemods.migrate", *_READING],
    "codemods.verify.probe": ["torch", "fs_compat._torch"],
    "codemods.cli": ["codemods", "fs_compat.convert", "fs_compat.plan", "fs_compat.policies", "fs_compat._tables"],
    "codemods": [],
}


def within(module, package):
    return f"{module}.".startswith(f"{package}.")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)


@pytest.mark.parametrize("package", ["fs_compat", "codemods"])
def test_every_import_is_allowed(package):
    wrong = []
    for path in (ROOT / package).rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        row = max((name for name in ALLOWED if within(module, name)), key=len)
        wrong += [
            f"{module} imports {imported}"
            for imported in imports_of(path)
            if imported.partition(".")[0] not in sys.stdlib_module_names
            and not any(within(imported, allowed) for allowed in [row, *ALLOWED[row]])
        ]
    assert wrong == []


def import_graph(package):
    """For each module, those of the package that it imports anywhere: in functions and for type checking too."""
    paths = {}
    for path in (ROOT / package).rglob("*.py"):
        paths[".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")] = path
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for imported in imports_of(path):
            home = imported if imported in paths else imported.rpartition(".")[0]
            if home in paths and home != module:
                graph[module].add(home)
    return graph


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


@pytest.mark.parametrize("package", ["fs_compat", "codemods"])
def test_no_modules_import_each_other(package):
    assert cycle_in(import_graph(package)) is None


def test_a_planted_cycle_is_found():
    graph = import_graph("fs_compat")
    graph["fs_compat._engines.runner"].add("fs_compat._engines.tree")
    assert "fs_compat._engines.runner imports fs_compat._engines.tree" in cycle_in(graph)


@pytest.mark.parametrize("module", ["fs_compat", "fs_compat._tables.options", "codemods.cli", "codemods.migrate"])
def test_light_modules_load_no_heavy_library(module):
    heavy = ["torch", "libcst", "fairscale", "packaging", "pathspec", "tomlkit"]
    code = f"import sys, {module}; print(*{{*{heavy}}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == ""
