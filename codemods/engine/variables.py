"""Variables, and the names that files import from each other."""

import ast
import builtins

from codemods.engine import reaching, syntax
from codemods.engine.run import Moment, Run, is_ruled_out, without_replaced
from codemods.engine.syntax import Binding
from codemods.engine.values import UNKNOWN, Frame, Imported, Outside, Unit, Values, only

_DEEPEST_PACKAGE = 8


def file_frame(run: Run, module: syntax.Module) -> Frame:
    """A file runs when one of its names is first needed, so files that are only imported cost nothing."""
    if module not in run.files:
        frame = run.files[module] = Frame(module.tree, None)
        run.spend(len(module.source.text) // 16)  # For parsing it.
        with run.within(**Moment(frame)._asdict()):
            run.execute(module.tree.body)
    return run.files[module]


def bind(run: Run, node: ast.AST, name: str, values: Values) -> None:
    """`node` is a stored name, a def or a class."""
    scope, frame = syntax.scope_of(node), run.now.frame
    owner = scope.owner_of(name) if name in scope.declared else None
    while owner and frame.node is not owner.node and frame.outer:
        frame = frame.outer
    run.grow(frame.variables.setdefault(node, set()), values)


def read(run: Run, name: ast.Name) -> Values:
    module = syntax.module_of(name)
    bindings = reaching.bindings_for(name) or run.project.globals_named(module, name.id)
    is_from_library = all(getattr(binding.node, "name", "") == "*" for binding in bindings)
    if is_from_library and (not bindings or name.id in vars(builtins)):
        return {Outside(name.id)}
    return _read_all(run, _without_libraries(bindings), set())


def _read_all(run: Run, bindings: list[Binding], visited: set[ast.AST]) -> Values:
    run.spend(len(bindings) // 8)
    found: Values = set()
    made: dict[Unit, ast.AST] = {}
    for binding in sorted(bindings, key=lambda each: syntax.start(each.node)):
        values = _read_binding(run, binding, visited)
        units = [unit for unit in only(Unit, values) if not is_ruled_out(unit, run.now.conditions)]
        in_other_arm = [unit for unit, node in made.items() if reaching.exclusive(node, binding.node)]
        found = without_replaced(found, units) | without_replaced(values, in_other_arm)
        made.update(dict.fromkeys(units, binding.node))
    return found


def _read_binding(run: Run, binding: Binding, visited: set[ast.AST]) -> Values:
    node = binding.node
    if isinstance(node, ast.alias):
        return _read_import(run, node, binding.name, visited)
    if isinstance(node, ast.ExceptHandler | ast.MatchAs):
        return {UNKNOWN}
    frame: Frame | None = run.now.frame
    while frame:
        if node in frame.variables:
            return frame.variables[node]
        frame = frame.outer
    return file_frame(run, syntax.module_of(node)).variables.get(node, set())


def _read_import(run: Run, alias: ast.alias, name: str, visited: set[ast.AST]) -> Values:
    if alias.name == "*":
        return {Outside(syntax.imported_path(alias).replace("*", name))}
    if alias in visited:
        return set()
    visited.add(alias)
    exported = []
    for source in run.project.sources_of(alias):
        exported += [each for each in run.project.globals_named(source, alias.name) if each.node is not alias]
    is_submodule = run.project.is_local(alias)
    if is_submodule and all(getattr(binding.node, "name", "") == "*" for binding in exported):
        return {Imported(alias)}
    return _read_all(run, _without_libraries(exported), visited) if exported else {Outside(syntax.imported_path(alias))}


def _without_libraries(bindings: list[Binding]) -> list[Binding]:
    """A library's star import stands for any name. One that the project defines is taken to be the project's."""
    return [binding for binding in bindings if getattr(binding.node, "name", "") != "*"] or bindings


def _exports(run: Run, file: Imported, name: str) -> list[Binding]:
    bindings = []
    for module in run.project.modules_for(file.alias, file.attributes):
        bindings += run.project.globals_named(module, name)
    return _without_libraries(bindings)


def read_export(run: Run, file: Imported, name: str) -> Values:
    deeper = (*file.attributes, name)
    if bindings := _exports(run, file, name):
        return _read_all(run, _without_libraries(bindings), set())
    return {Imported(file.alias, deeper) if len(deeper) < _DEEPEST_PACKAGE else UNKNOWN}


def write_export(run: Run, file: Imported, name: str, values: Values) -> None:
    for binding in _exports(run, file, name):
        frame = file_frame(run, syntax.module_of(binding.node))
        run.grow(frame.variables.setdefault(binding.node, set()), values)
