"""Dependencies in setup.py, which is read and never run."""

import ast
import dataclasses
import re
from collections.abc import Iterator

from codemods.files.dependencies.entries import Entry, string_item
from codemods.files.dependencies.line_formats import requirements_file
from codemods.files.source import Source
from codemods.files.text import Edit

_LISTS_DEPENDENCIES = re.compile(r"req|dep(s|end)|extra", re.IGNORECASE)
_METADATA = {"name", "keywords", "packages", "description", "py_modules", "exclude", "include"}


def setup_script(source: Source) -> Iterator[Entry]:
    tree = source.parse()
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    holders = _holders(tree, parents)
    for node, parent in parents.items():
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
            continue
        labels = set(_labels(node, parents))
        if labels & _METADATA or not any(label in holders or _LISTS_DEPENDENCIES.search(label) for label in labels):
            continue
        if isinstance(parent, ast.Subscript | ast.Compare) or (isinstance(parent, ast.Dict) and node in parent.keys):
            continue  # The name of an extra.
        entry = string_item(source.text, *_span(source, node), node.value)
        if "\n" in node.value.strip():  # A whole requirements file in one string.
            for listed in requirements_file(node.value):
                yield dataclasses.replace(listed, start=entry.start, end=entry.end, removal=None, spell=lambda _: None)
        elif isinstance(parent, ast.Tuple) and len(parent.elts) <= 2:
            yield dataclasses.replace(entry, removal=_shorten_tuple(source, parent, node, entry))
        elif isinstance(parent, ast.List | ast.Tuple) or (isinstance(parent, ast.Set) and len(parent.elts) > 1):
            yield entry
        else:  # An argument, or part of a computed string: only a person can tell what else depends on it.
            yield dataclasses.replace(entry, removal=None, spell=lambda _: None)


def _labels(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> Iterator[str]:
    """The keywords, keys and variables that the value of `node` ends up under, within its statement."""
    while not isinstance(node, ast.stmt) and node in parents:
        child, node = node, parents[node]
        if isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Dict) and child in node.values:
            key = node.keys[node.values.index(child)]
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                yield key.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in ("append", "extend", "insert", "add", "update"):
                yield from _names(node.func.value)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from _names(target)
        elif isinstance(node, ast.Return):
            function: ast.AST = node
            while not isinstance(function, ast.FunctionDef) and function in parents:
                function = parents[function]
            yield getattr(function, "name", "")


def _names(node: ast.AST) -> Iterator[str]:
    return (part.id for part in ast.walk(node) if isinstance(part, ast.Name))


def _holders(tree: ast.Module, parents: dict[ast.AST, ast.AST]) -> set[str]:
    """Variables of any name that are passed as dependencies, as in `install_requires=base + training`."""
    return {
        node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Name)
        and isinstance(node.ctx, ast.Load)
        and any(_LISTS_DEPENDENCIES.search(label) for label in _labels(node, parents))
    }


def _span(source: Source, node: ast.expr) -> tuple[int, int]:
    def offset(line: int, column: int) -> int:
        start = source.line_starts[line - 1]
        return start + len(source.text[start : start + column].encode()[:column].decode())

    return offset(node.lineno, node.col_offset), offset(node.end_lineno or 1, node.end_col_offset or 0)


def _shorten_tuple(source: Source, parent: ast.Tuple, node: ast.expr, entry: Entry) -> list[Edit] | None:
    """A tuple of one needs its comma, and a tuple of none its brackets."""
    start, end = _span(source, parent)
    others = [source.text[slice(*_span(source, item))] for item in parent.elts if item is not node]
    if re.search(r",\s*\)$", source.text[start:end]) and "\n" in source.text[start:end]:
        return entry.removal
    return [Edit(start, end, f"({''.join(f'{other},' for other in others)})")]
