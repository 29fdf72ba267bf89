"""Every public name of the installed fairscale, from its source: some modules do not import on today's torch."""

import ast
import functools
import importlib.util
from pathlib import Path

ROOT = Path(importlib.util.find_spec("fairscale").origin).parent


def statements(body):
    """Those that run when the module is imported, or may."""
    for statement in body:
        if isinstance(statement, ast.If | ast.Try):
            yield from statements(statement.body + statement.orelse)
        else:
            yield statement


def names_of(statement):
    """Each name that it binds, and whether it imports that from another of fairscale's modules."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name, False
    elif isinstance(statement, ast.Assign | ast.AnnAssign):
        for target in getattr(statement, "targets", None) or [statement.target]:
            if isinstance(target, ast.Name):
                yield target.id, False
    elif isinstance(statement, ast.ImportFrom) and (statement.level or statement.module.startswith("fairscale")):
        for alias in statement.names:
            yield alias.asname or alias.name, True


@functools.cache
def public_names():
    """Module path -> name -> whether the module only imports it."""
    found = {}
    for file in sorted(ROOT.rglob("*.py")):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix("__init__").rstrip(".")
        found[module] = {}
        for statement in statements(ast.parse(file.read_text(encoding="utf-8")).body):
            for name, is_imported in names_of(statement):
                if name[0] not in "_*":
                    found[module][name] = is_imported
    return found
