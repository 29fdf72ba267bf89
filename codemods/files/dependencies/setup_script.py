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
_METADATA = {"name", "keywords", "packages", "description", "py_modules", "exclude", "include", "url", "project_urls"}


def setup_script(source: Source) -> Iterator[Entry]:
    tree = source.parse()
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    holders = _holders(tree, parents, _LISTS_DEPENDENCIES)
    always_installed = {"install_requires", *_holders(tree, parents, re.compile("install_requires"))}
    extras = [node for node in parents if _names_an_extra(node, parents[node])]
    tables_of_extras: set[str] = set()
    for node in extras:
        tables_of_extras.update(_labels(node, parents))
    # With `versions[name]` in the file, a name in a list may be a key.
    has_lookup = any(isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name) for node in parents)
    for node, parent in parents.items():
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str)) or node in extras:
            continue
        labels = set(_labels(node, parents))
        if {label.lower() for label in labels} & _METADATA:
            continue
        if isinstance(parent, ast.Subscript) and tables_of_extras.intersection(_names(parent.value)):
            continue
        group = "" if labels & always_installed else f"list {id(parent)}"
        entry = string_item(source.text, *_span(source, node), node.value, group)
        fixed = dataclasses.replace(entry, removal=None)
        if not any(label in holders or _LISTS_DEPENDENCIES.search(label) for label in labels):
            if entry.name == "fairscale":  # Code that looks for the entry, as in `listed.remove("fairscale")`.
                yield fixed
        elif "\n" in node.value.strip():  # A whole requirements file in one string.
            for listed in requirements_file(node.value):
                yield dataclasses.replace(fixed, name=listed.name, versions=listed.versions)
        elif (has_lookup and node.value == "fairscale") or not _is_plain_list(parent, parents):
            yield fixed
        elif isinstance(parent, ast.Tuple) and len(parent.elts) <= 2 and entry.removal:
            yield dataclasses.replace(entry, removal=_shorten_tuple(source, parent, node, entry))
        else:
            yield entry


def _names_an_extra(node: ast.AST, parent: ast.AST) -> bool:
    """`{"fairscale": [...]}` or `extras["fairscale"] = ...`, but not `{"fairscale": ">=0.4"}`."""
    if not (isinstance(node, ast.Constant) and node.value == "fairscale"):
        return False
    if isinstance(parent, ast.Dict) and node in parent.keys:
        return not isinstance(parent.values[parent.keys.index(node)], ast.Constant)
    return isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Store)


def _is_plain_list(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """Whether its items are taken as they stand, and not compared or given to a function of the project's own."""
    if not (isinstance(node, ast.List | ast.Tuple) or (isinstance(node, ast.Set) and len(node.elts) > 1)):
        return False
    user = parents[node]
    if isinstance(user, ast.Call):
        return ast.unparse(user.func).rpartition(".")[2] in ("extend", "update", "list", "sorted", "set")
    return not isinstance(user, ast.Compare | ast.comprehension | ast.For)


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


def _holders(tree: ast.Module, parents: dict[ast.AST, ast.AST], keyword: re.Pattern[str]) -> set[str]:
    """Variables of any name that are passed as dependencies, as in `install_requires=base + training`."""
    return {
        node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Name)
        and isinstance(node.ctx, ast.Load)
        and any(keyword.search(label) for label in _labels(node, parents))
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
