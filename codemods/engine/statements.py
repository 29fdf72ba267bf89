"""Statements. Every arm of every test runs, and a loop goes round until it finds nothing new."""

import ast
import dataclasses

from codemods.engine import classes, conditions, containers, expressions, modules, syntax, variables, vocabulary
from codemods.engine.run import Action, Run
from codemods.engine.values import (
    NONE,
    UNKNOWN,
    Class,
    Container,
    Frame,
    Function,
    Input,
    Legacy,
    Object,
    Outside,
    Shard,
    Value,
    Values,
    arguments_of,
    only,
    paths,
)

_DATACLASS = {"dataclasses.dataclass", "dataclasses.dataclass()"}


def execute(run: Run, statements: list[ast.stmt]) -> None:
    with run.within():
        for statement in statements:
            run.spend(1)
            _execute(run, statement)
            # What follows `if done: return` stands in that test's other arm.
            if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return | ast.Continue | ast.Break):
                run.now = run.now._replace(conditions=conditions.assume(run, statement.test, False))


def _execute(run: Run, node: ast.stmt) -> None:
    if isinstance(node, ast.Expr):
        run.evaluate(node.value)
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        if node.value:
            values = run.evaluate(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                expressions.assign(run, target, values)
    elif isinstance(node, ast.AugAssign):
        _augment(run, node)
    elif isinstance(node, ast.Return):
        run.grow(run.now.frame.result, run.evaluate(node.value) if node.value else [NONE])
    elif isinstance(node, ast.If):
        conditions.test(run, node.test)
        for outcome, arm in ((True, node.body), (False, node.orelse)):
            with run.within(conditions=conditions.assume(run, node.test, outcome)):
                execute(run, arm)
    elif isinstance(node, syntax.Loop):
        _loop(run, node)
    elif isinstance(node, ast.With | ast.AsyncWith):
        _with(run, node)
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        _define(run, node)
    elif isinstance(node, ast.Delete):
        for target in node.targets:
            _delete(run, target)
    elif isinstance(node, ast.Assert):
        conditions.test(run, node.test)
    elif not isinstance(node, syntax.Import):
        _other(run, node)


def _other(run: Run, node: ast.AST) -> None:
    """`try`, `match`, `raise` and whatever Python adds next."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            _execute(run, child)
        elif isinstance(child, ast.expr):
            run.give_away(run.evaluate(child), type(node).__name__.lower(), child)
        else:
            _other(run, child)


def _augment(run: Run, node: ast.AugAssign) -> None:
    targets, values = run.evaluate(node.target), run.evaluate(node.value)
    in_place: Values = set()
    for target in targets:
        if isinstance(target, Container):
            in_place.add(target)
            run.call_method({target}, "update" if target.kind == "dict" else "extend", arguments_of(node, values), node)
        elif isinstance(target, Input | Shard) or modules.is_module(target) or modules.is_parameter(target):
            in_place.add(target)
            name = "extend" if modules.is_module(target) else "add_"
            run.call_method({target}, name, arguments_of(node, values), node)
    result = expressions.operate(run, node, targets - in_place, values) if targets - in_place else set()
    if isinstance(node.target, ast.Name) or result:
        expressions.assign(run, node.target, result | in_place)


def _loop(run: Run, node: syntax.Loop) -> None:
    items = set() if isinstance(node, ast.While) else containers.elements_of(run, run.evaluate(node.iter), node)

    def one_round() -> None:
        if isinstance(node, ast.While):
            conditions.test(run, node.test)
        else:
            expressions.assign(run, node.target, items)
        execute(run, node.body)

    run.repeat(node, items, one_round)
    execute(run, node.orelse)


def _with(run: Run, node: ast.With | ast.AsyncWith) -> None:
    exits: Values = set()
    with run.within():
        for item in node.items:
            managers = run.evaluate(item.context_expr)
            entered: Values = set()
            contexts: list[Value] = [*managers]
            for manager in managers:
                if isinstance(manager, Container):  # From `contextmanager`.
                    entered |= manager.get()
                    contexts += manager.contexts[len(run.now.contexts) :]
                else:
                    entered |= run.call_method({manager}, "__enter__", arguments_of(item), item.context_expr)
                if isinstance(manager, Object) and classes.defined(manager.cls, "__exit__"):
                    exits.add(manager)
            if len(managers) > 1:  # Gradients may then stay on.
                contexts = [each for each in contexts if not paths([each]) & vocabulary.WITHOUT_GRADIENTS]
            if item.optional_vars:
                expressions.assign(run, item.optional_vars, entered)
            run.now = run.now._replace(contexts=(*run.now.contexts, *contexts))
        execute(run, node.body)
    if exits:
        run.call_method(exits, "__exit__", arguments_of(node, {UNKNOWN}, {UNKNOWN}, {UNKNOWN}), node)


def _delete(run: Run, target: ast.expr) -> None:
    if isinstance(target, ast.Attribute):
        run.note(Action.WRITE, owners := run.evaluate(target.value), target.attr, target)
        for owner in only(Object, owners):
            deleters = [f for f in only(Function, classes.defined(owner.cls, target.attr)) if "deleter" in f.decorators]
            run.call(classes.bound(set(deleters), owner), arguments_of(target), target)
    elif isinstance(target, ast.Subscript):
        run.call_method(run.evaluate(target.value), "pop", arguments_of(target, run.evaluate(target.slice)), target)


def _define(run: Run, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
    values: Values
    if node in run.legacy:  # A helper that an earlier run wrote.
        values = {Legacy(run.legacy[node])}
    elif isinstance(node, ast.ClassDef):
        values = {_class(run, node)}
    else:
        function = run.functions[node] = Function(node, run.now.frame)
        values = {function}
    for decorator in reversed(node.decorator_list):
        values = _decorate(run, values, decorator)
    variables.bind(run, node, node.name, values)


def _decorate(run: Run, values: Values, node: ast.expr) -> Values:
    if syntax.last_name(node) in ("setter", "deleter") and isinstance(node, ast.Attribute):
        return {dataclasses.replace(function, decorators=(node.attr,)) for function in only(Function, values)}
    decorators = run.evaluate(node)
    known = paths(decorators) & {*vocabulary.SAME_FUNCTION_DECORATORS, *_DATACLASS}
    if not known or not all(isinstance(each, Outside) or each is UNKNOWN for each in decorators):
        return run.call(decorators, arguments_of(node, values), node)
    found: Values = set()
    for value in values:
        if isinstance(value, Function):
            value = run.functions[value.node] = dataclasses.replace(value, decorators=(*value.decorators, *known))
        elif isinstance(value, Class):
            value.declared = _annotated_names(value.site)
        found.add(value)
    return found


def _class(run: Run, node: ast.ClassDef) -> Class:
    cls = run.make(node, lambda: Class(node))
    bases = [base.value if isinstance(base, ast.Subscript) else base for base in node.bases]
    cls.bases = [value for base in bases for value in run.evaluate(base) or {UNKNOWN} if value is not cls]
    for keyword in node.keywords:
        if paths(run.evaluate(keyword.value)) != {"abc.ABCMeta"}:
            cls.bases.append(UNKNOWN)
    if vocabulary.NAMED_TUPLE in paths(cls.bases):
        cls.declared = _annotated_names(node)
    frame = run.make((node, "body"), lambda: Frame(node, run.now.frame, result={cls}))
    with run.within(frame=frame):
        execute(run, node.body)
    for name, bindings in syntax.inner_scope(node).bindings.items():
        for binding in bindings:
            if binding.node in frame.variables:
                run.put(cls, name, frame.variables[binding.node])
    run.instances.setdefault(cls, [])
    if only(Function, classes.defined(cls, "__init_subclass__", after=cls)):
        run.give_away({cls}, "__init_subclass__", node)
    return cls


def _annotated_names(node: ast.AST) -> list[str]:
    body: list[ast.stmt] = getattr(node, "body", [])
    return [syntax.last_name(item.target) for item in body if isinstance(item, ast.AnnAssign)]
