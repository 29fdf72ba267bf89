"""Evaluate statements and expressions over sets of values, to a fixed point."""

import ast
import collections
from collections.abc import Iterable, Iterator

from codemods.analysis import reaching, syntax
from codemods.analysis.flow import vocabulary
from codemods.analysis.flow.calls import anything, parameters
from codemods.analysis.flow.heap import Key
from codemods.analysis.flow.library import Library
from codemods.analysis.flow.objects import decorators
from codemods.analysis.flow.values import (
    ACTIVATION,
    PLAIN,
    UNKNOWN,
    Arguments,
    Box,
    Class,
    Const,
    External,
    Func,
    Imported,
    Instance,
    Legacy,
    Made,
    Result,
    Value,
    Values,
    core,
    only,
)  # fmt: skip
from codemods.analysis.project import Project
from codemods.analysis.references import Reference, helpers_in
from codemods.analysis.syntax import Binding, Function, Module

# A decorator may enter its class in a registry. In a framework that joins every class to every use, so there the
# registry's classes stay unknown, which holds back what is built from them.
_MOST_FILES_FOR_REGISTRIES = 30


class Flow(Library):
    def __init__(self, project: Project, modules: list[Module], references: list[Reference]) -> None:
        super().__init__()
        self.modules = modules
        self.uncalled: set[ast.AST] = set()
        self._project = project
        self._legacy: dict[ast.AST, str] = {reference.node: reference.name for reference in references}
        # They do what fairscale's names did, so a later run must judge their uses alike.
        self.helpers = {node: name for module in modules for node, name in helpers_in(module).items()}
        self._values: dict[ast.AST, Values] = {}
        self._solve()

    def of(self, node: ast.AST | None) -> Values:
        return self._values.get(node, set()) if node else set()

    def evaluated(self) -> Iterator[tuple[ast.AST, Values]]:
        return iter(self._values.items())

    def paths(self, node: ast.AST) -> set[str]:
        """The external names that an expression may be."""
        return {value.path for value in only(External, self.of(node))}

    def every(self, kind: type[syntax.Node]) -> Iterator[syntax.Node]:
        return (node for module in self.modules for node in module.all(kind))

    def _solve(self) -> None:
        functions: list[Function] = [*self.every(ast.FunctionDef), *self.every(ast.AsyncFunctionDef)]
        functions += self.every(ast.Lambda)
        classes = list(self.every(ast.ClassDef))
        # Definitions come first, so that no attribute looks missing only because its class has not been read yet.
        for function in functions:
            self.write(function, [Legacy(self.helpers[function]) if function in self.helpers else Func(function)])
        for cls in classes:
            self.write(cls, [Legacy(self.helpers[cls]) if cls in self.helpers else Class(cls)])
        for cls in classes:
            self._note_bases(cls)
        self._settle([*(module.tree for module in self.modules), *functions])
        # What nothing here builds or calls, code outside the project may, with any arguments. Entry points go first,
        # so that whatever they turn out to call gets their arguments and no others.
        words = collections.Counter(map(syntax.last_name, [*self.every(ast.Name), *self.every(ast.Attribute)]))
        for named in (False, True):
            for cls in classes:
                if not any(cls in self.lineage(other) for other in self.instances) and named == (cls.name in words):
                    self.construct(cls, anything(), cls)
            self._settle([])
            for function in functions:
                if function not in self.callers and named == (getattr(function, "name", "") in words):
                    self._call_from_outside(function)
            self._settle([])

    def _call_from_outside(self, function: Function) -> None:
        self.uncalled.add(function)
        cls, arguments = syntax.parent(function), anything()
        if isinstance(cls, ast.ClassDef) and "staticmethod" not in decorators(function):
            kin = {i for other, instances in self.instances.items() if cls in self.lineage(other) for i in instances}
            arguments.positional = [{Class(cls)} if "classmethod" in decorators(function) else set(kin)]
        self.bind_parameters(function, arguments, function)

    def _settle(self, units: list[ast.AST]) -> None:
        self.pending.update(dict.fromkeys(units))
        while self.pending:
            for unit in list(self.pending):
                del self.pending[unit]
                self.current = unit
                if isinstance(unit, ast.Lambda):
                    self.write(("return", unit), self._evaluate(unit.body))
                else:
                    self._visit_all(getattr(unit, "body", []))
        self.current = None

    def _visit_all(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self._visit(node)

    def _visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.expr):
            self._evaluate(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            values = self._evaluate(node.value) if node.value else set()
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, values)
        elif isinstance(node, ast.AugAssign):
            self._assign(node.target, self._combine(node, self._evaluate(node.target), self._evaluate(node.value)))
        elif isinstance(node, ast.Return):
            self.write(("return", self.current), self._evaluate(node.value) if node.value else [Const(None)])
        elif isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
            self._assign(node.target, self.elements(self._evaluate(node.iter)))
            self._visit_all([*node.ifs] if isinstance(node, ast.comprehension) else node.body + node.orelse)
        elif isinstance(node, ast.withitem):
            entered = self._evaluate(node.context_expr)
            self.write(("entered", node), entered)
            if node.optional_vars:
                self._assign(node.optional_vars, set().union(*map(self.items, only(Box, entered))) or {UNKNOWN})
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            self._define(node)
        elif isinstance(node, ast.ClassDef):
            self._note_bases(node)
            self._visit_all(node.body)
            for decorator in node.decorator_list:
                functions = only(Func, self._evaluate(decorator))
                for function in functions if len(self.modules) <= _MOST_FILES_FOR_REGISTRIES else ():
                    self.run(function, Arguments([{Class(node)}]), decorator)
        else:
            self._visit_all(list(ast.iter_child_nodes(node)))

    def _note_bases(self, cls: ast.ClassDef) -> None:
        bases = (base.value if isinstance(base, ast.Subscript) else base for base in cls.bases)
        self.write(("bases", cls), set().union(*map(self._evaluate, bases)))

    def _define(self, node: Function) -> Func:
        spec = node.args
        with_defaults = parameters(node)[len(spec.posonlyargs) + len(spec.args) - len(spec.defaults) :]
        for parameter, default in zip(with_defaults, [*spec.defaults, *spec.kw_defaults], strict=True):
            if default:
                self.write(("default", parameter), self._evaluate(default))
        self._visit_all(getattr(node, "decorator_list", []))
        return Func(node)

    def _assign(self, target: ast.expr, values: Values) -> None:
        if isinstance(target, ast.Name):
            self.write(target, values)
        elif isinstance(target, ast.Starred):
            self._assign(target.value, {self.box(target, values)})
        elif isinstance(target, ast.Tuple | ast.List):
            starred = any(isinstance(item, ast.Starred) for item in target.elts)
            for index, item in enumerate(target.elts):
                found = (self.items(value, None if starred else index) for value in values - {Const(None)})
                self._assign(item, set().union(*found))
        elif isinstance(target, ast.Attribute):
            for owner in self._evaluate(target.value):
                if isinstance(owner, Imported):
                    for binding in self._globals_of(owner, target.attr):
                        self.write(binding.node, values)
                elif isinstance(owner, Class):
                    self.put(owner.node, target.attr, values)
                elif isinstance(core(owner), Instance | Made) or self.is_module(owner):
                    self.put(self.store_of(owner), target.attr, values)
        elif isinstance(target, ast.Subscript):
            key = self._key(target.slice)
            for owner in self._evaluate(target.value):
                if isinstance(owner, Box):
                    self.put(owner, key, values)
                elif self.is_module(owner):
                    self.adopt(owner, values)

    def _key(self, node: ast.expr) -> Key:
        self._evaluate(node)
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, int | str) else None

    def _evaluate(self, node: ast.expr) -> Values:
        values = self._values[node] = {Legacy(self._legacy[node])} if node in self._legacy else self._compute(node)
        return values

    def _compute(self, node: ast.expr) -> Values:
        if isinstance(node, ast.Name):
            bindings = reaching.bindings_for(node) or self._project.globals_named(syntax.module_of(node), node.id)
            return set().union(*map(self._bound, bindings)) if bindings else {External(node.id)}
        if isinstance(node, ast.Attribute):
            return set().union(*(self._attribute_of(value, node) for value in self._evaluate(node.value)))
        if isinstance(node, ast.Call):
            callees = self._evaluate(node.func)
            arguments = self.arguments[node] = self._arguments(node)
            return self.call_all(callees, arguments, node)
        if isinstance(node, ast.Constant):
            is_kept = node.value is None or isinstance(node.value, str | bool)
            return {Const(node.value) if is_kept else PLAIN}
        if isinstance(node, ast.Subscript):
            owners, key = self._evaluate(node.value) - {Const(None)}, self._key(node.slice)
            if isinstance(node.slice, ast.Slice):
                return {self.box(node, self.get(v)) if isinstance(v, Box) else v for v in owners}
            return set().union(*(self.items(owner, key) for owner in owners))
        if isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict | syntax.Comprehension):
            return {self._display(node)}
        if isinstance(node, ast.IfExp):
            self._evaluate(node.test)
            return self._evaluate(node.body) | self._evaluate(node.orelse)
        if isinstance(node, ast.BoolOp):
            *others, last = map(self._evaluate, node.values)
            skipped: Values = {Const(None), Const(False)} if isinstance(node.op, ast.Or) else set()
            return (set().union(*others) - skipped) | last
        if isinstance(node, ast.BinOp):
            return self._combine(node, self._evaluate(node.left), self._evaluate(node.right))
        if isinstance(node, ast.NamedExpr):
            self._assign(node.target, values := self._evaluate(node.value))
            return values
        if isinstance(node, ast.Lambda):
            return {self._define(node)}
        if isinstance(node, ast.Yield | ast.YieldFrom):
            values = self._evaluate(node.value) if node.value else {Const(None)}
            given = values if isinstance(node, ast.Yield) else self.elements(values)
            self.write(("return", self.current), [self.box(syntax.function_of(node), given)])
            return {UNKNOWN}
        if isinstance(node, ast.Await | ast.Starred):
            return self._evaluate(node.value)
        self._visit_all(list(ast.iter_child_nodes(node)))
        if isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.Not):
            return self._combine(node, self.of(node.operand), set())
        return {PLAIN}

    def _combine(self, node: ast.AST, left: Values, right: Values) -> Values:
        both = left | right
        if modules := {value for value in left if self.is_module(value)}:  # `self.layers += [block]`
            for module in modules:
                self.adopt(module, right)
            return modules
        if boxes := only(Box, both):
            joined = Box(node, "dict" if any(box.kind == "dict" for box in boxes) else boxes[0].kind)
            for box in boxes:
                if joined.kind == "dict":
                    self.update(joined, Arguments([{box}]))
                else:
                    self.put(joined, None, self.get(box))
            return {joined}
        kept: Values = {value for value in both if value is ACTIVATION or isinstance(value, Result)}
        kept |= {ACTIVATION for made in only(Made, both) if vocabulary.is_parameter(made.path)}
        return kept or ({PLAIN} if all(v is PLAIN or isinstance(v, Const) for v in both) else {UNKNOWN})

    def _display(self, node: ast.List | ast.Tuple | ast.Set | ast.Dict | syntax.Comprehension) -> Box:
        is_dict, is_set = isinstance(node, ast.Dict | ast.DictComp), isinstance(node, ast.Set | ast.SetComp)
        box = Box(node, "dict" if is_dict else "set" if is_set else "list")
        if isinstance(node, syntax.Comprehension):
            self._visit_all([*node.generators, *([node.key] if isinstance(node, ast.DictComp) else [])])
            self.put(box, None, self._evaluate(node.value if isinstance(node, ast.DictComp) else node.elt))
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if key is None:
                    self.update(box, Arguments([self._evaluate(value)]))
                else:
                    self.put(box, self._key(key), self._evaluate(value))
        else:
            fixed = isinstance(node, ast.Tuple) and not any(isinstance(item, ast.Starred) for item in node.elts)
            for index, item in enumerate(node.elts):
                values = self._evaluate(item)
                self.put(
                    box, index if fixed else None, self.elements(values) if isinstance(item, ast.Starred) else values
                )
        return box

    def _arguments(self, call: ast.Call) -> Arguments:
        arguments, unpacked = Arguments(), False
        for item in call.args:
            values = self._evaluate(item)
            unpacked = unpacked or isinstance(item, ast.Starred)
            if unpacked:
                arguments.more_positional |= self.elements(values) if isinstance(item, ast.Starred) else values
            else:
                arguments.positional.append(values)
        for keyword in call.keywords:
            values = self._evaluate(keyword.value)
            if keyword.arg:
                arguments.named[keyword.arg] = values
                continue
            for value in values:
                for key in self.keys(value) if isinstance(value, Box) else [None]:
                    held = self.read((value, key)) if isinstance(value, Box) else self.items(value)
                    if isinstance(key, str):
                        arguments.named[key] = arguments.named.get(key, set()) | held
                    else:
                        arguments.more_named |= held
        return arguments

    def _bound(self, binding: Binding, depth: int = 0) -> Values:
        node = binding.node
        if not isinstance(node, ast.alias):
            return {UNKNOWN} if isinstance(node, ast.ExceptHandler | ast.MatchAs) else self.read(node)
        if node.name == "*":
            return {External(binding.name), External(syntax.imported_path(node).replace("*", binding.name))}
        sources = self._project.sources_of(node) if depth < 20 else []
        exported = [b for m in sources for b in self._project.globals_named(m, node.name) if b.node is not node]
        if exported:
            return set().union(*(self._bound(other, depth + 1) for other in exported))
        is_local = self._project.is_local(node)
        return {Imported(node) if is_local else External(syntax.imported_path(node))}

    def _globals_of(self, module: Imported, name: str) -> list[Binding]:
        holders = self._project.modules_for(module.alias, module.attributes)
        return [binding for holder in holders for binding in self._project.globals_named(holder, name)]

    def _attribute_of(self, value: Value, node: ast.Attribute) -> Values:
        if isinstance(value, Imported):
            if bindings := self._globals_of(value, node.attr):
                return set().union(*map(self._bound, bindings))
            deeper = (*value.attributes, node.attr)
            return {Imported(value.alias, deeper) if len(deeper) < 8 else UNKNOWN}
        return set() if value == Const(None) else self.read_attribute(value, node.attr, node)
