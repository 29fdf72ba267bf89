"""Code that may get a sharded model, by an import that could not be followed."""

import ast
import re

from codemods.analysis.review import quote
from codemods.engine import syntax, vocabulary
from codemods.engine.follow import leads_to_unit
from codemods.engine.project import Project
from codemods.engine.values import Class, Function, Object, only
from codemods.files.roles import PROJECT_MARKERS
from codemods.files.selection import project_of, select
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, checks
from fs_compat._tables.names import Feature

_IMPORTS_BY_NAME = ("import_module", "__import__", "spec_from_file_location", "run_path", "run_module", "load_source")


@checks(Feature.SHARDING, Feature.SHARDED_OPTIMIZER)
def importers(audit: Audit) -> None:
    project, names, stems = audit.run.project, set(), set()
    for module, leading in audit.run.reach.names.items():
        giving = {name for name in leading if _gives_a_model(audit, module, name)}
        names |= giving
        if giving:
            stems.add(module.path.parent.name if module.path.stem == "__init__" else module.path.stem)
    for module in project.load_all(project.mentioning(names)):
        _check(audit, module, names, [alias for alias in module.all(ast.alias) if _is_unresolved(project, alias)])
    for module in _outside_the_project(project, names, stems):
        aliases = [alias for alias in module.all(ast.alias) if not stems.isdisjoint(_parts(alias))]
        _check(audit, module, names, aliases)
    for path in project.mentioning(names, list(project.failures)):
        audit.doubt(held_back.ESCAPES, audit.references[0].node, f"{path.name} may use this, and cannot be read")


def _gives_a_model(audit: Audit, module: syntax.Module, name: str) -> bool:
    """Whether other code could get a sharded model through a name, or have one of its own sharded."""
    frame = audit.run.files.get(module)
    if frame is None:
        return False
    for binding in module.scope.bindings.get(name, []):
        for value in frame.variables.get(binding.node, ()):
            if isinstance(value, Class) or leads_to_unit(value):
                return True
            if isinstance(value, Function):
                wraps = any(syntax.contains(value.node, reference.node) for reference in audit.references)
                if (wraps and value.node.args.args) or any(map(leads_to_unit, audit.run.results.get(value.node, ()))):
                    return True
    return False


def _outside_the_project(project: Project, names: set[str], stems: set[str]) -> list[syntax.Module]:
    """A folder with its own `setup.cfg` may be part of a larger project."""
    around = project_of(project.root.parent)
    if not names or around == project.root or not any((around / marker).exists() for marker in PROJECT_MARKERS):
        return []
    outer = Project(select([around], []), None)
    others = [path for path in outer.paths if not path.is_relative_to(project.root)]
    return outer.load_all(outer.mentioning(names, outer.mentioning(stems, others)))


def _parts(alias: ast.alias) -> list[str]:
    return [*syntax.imported_path(alias).split("."), *alias.name.split(".")]


def _is_unresolved(project: Project, alias: ast.alias) -> bool:
    is_known = _parts(alias)[0] in vocabulary.KNOWN_LIBRARIES
    return not is_known and not project.sources_of(alias) and not project.is_local(alias)


def _check(audit: Audit, module: syntax.Module, names: set[str], suspects: list[ast.alias]) -> None:
    is_dynamic = any(word in module.reads or word in module.attributes for word in _IMPORTS_BY_NAME)
    imported = {syntax.bound_name(alias) for alias in module.all(ast.alias)}
    suspected = {syntax.bound_name(alias) for alias in suspects}
    nodes: list[ast.AST] = [alias for alias in suspects if alias.name in names]
    for name in names:
        for attribute in module.attributes.get(name, []):
            head = syntax.dotted(attribute).partition(".")[0]
            is_lost = head not in imported and head != "self" and not only(Object, audit.run.seen[attribute.value])
            if head in suspected or (is_dynamic and is_lost):
                nodes.append(attribute)
        if "*" in suspected and name not in module.scope.bindings:
            nodes += module.reads.get(name, [])
    if is_dynamic:
        for constant in module.all(ast.Constant):
            if re.split("[.:]", str(constant.value))[-1] in names:
                nodes.append(constant)
    for node in nodes:
        audit.doubt(held_back.ESCAPES, node, f"{quote(node)} may reach the model, by an import that cannot be followed")


_NETS = """
        # file: nets/__init__.py
        # file: nets/model.py
        def build():
            return FSDP(mlp())
        # file: other.py
        from nets.model import build

        def pretrain():
            fit(build())
        """
EXAMPLES = [
    Example(
        "through sys.path",
        """
        import sys

        sys.path.append(os.path.join(os.path.dirname(__file__), "nets"))
        from model import build

        fit(build())"""
        + _NETS,
        "fs_compat FS202",
    ),
    Example(
        "through import_module",
        """
        import importlib

        fit(importlib.import_module("nets.model").build())"""
        + _NETS,
        "fs_compat FS202",
    ),
    Example(
        "from a file that cannot be read",
        """
        from nets.model import build

        print "Python 2", build()"""
        + _NETS,
        "fs_compat FS202",
        runs=False,
    ),
]
