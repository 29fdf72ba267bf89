"""Calls. Each chain of calls gets its own frame, so that a helper does not mix up its callers' objects."""

import ast

from codemods.engine import classes, containers, library, modules, syntax, wrapping
from codemods.engine.run import Action, Run, without_replaced
from codemods.engine.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Class,
    Const,
    Container,
    Frame,
    Function,
    Keyword,
    Legacy,
    Object,
    Outside,
    Partial,
    Unit,
    Value,
    Values,
    only,
)


def evaluate(run: Run, node: ast.Call) -> Values:
    is_method = isinstance(node.func, ast.Attribute) and node.func not in run.legacy
    callees = run.evaluate(node.func.value if isinstance(node.func, ast.Attribute) and is_method else node.func)
    found: Values = set()
    for arguments in _alternatives(run, node):
        if is_method:
            found |= run.call_method(callees, syntax.last_name(node.func), arguments, node)
        else:
            found |= run.call(callees, arguments, node)
    return found


def _alternatives(run: Run, node: ast.Call) -> list[Arguments]:
    """The call's arguments, once for each dict that `**options` may be."""
    own = Arguments(Container(node, kind="dict"))
    is_unpacked = False
    for item in node.args:
        if isinstance(item, ast.Starred):
            is_unpacked = True
            own.rest |= containers.elements_of(run, run.evaluate(item.value), item, "list")
        elif is_unpacked:
            own.rest |= run.evaluate(item)
        else:
            own.positional.append(run.evaluate(item))
    alternatives = [own]
    for keyword in node.keywords:
        values = run.evaluate(keyword.value)
        if keyword.arg is None:
            dicts = [_as_dict(run, value, keyword.value) for value in values - {NONE}]
            alternatives = [_with_more(each, more) for each in alternatives for more in dicts] or alternatives
            run.spend(len(alternatives))
            continue
        for each in alternatives:
            each.named.fields[keyword.arg] = set(values)
            each.named.keywords[keyword.arg] = {Keyword(keyword.arg, node, keyword.value)}
    return alternatives


def _as_dict(run: Run, value: Value, node: ast.expr) -> Container:
    if isinstance(value, Container) and value.kind == "dict":
        run.opened.add(value)
        return value
    return Container(node, {None: containers.items_of(run, {value}, None, node)}, kind="dict")


def _with_more(arguments: Arguments, more: Container) -> Arguments:
    named = Container(arguments.named.site, kind="dict")
    containers.copy_into(named, arguments.named)
    containers.copy_into(named, more)
    return Arguments(named, arguments.positional, arguments.rest)


def call(run: Run, callees: Values, arguments: Arguments, site: ast.AST) -> Values:
    found: Values = set()
    inside_units = {unit.module for unit in only(Unit, callees) if unit.is_picked}  # They run as part of those.
    for callee in list(callees - inside_units):
        found |= _call(run, callee, arguments, site)
    if not callees:
        run.give_away(arguments.everything(), "", site)
    return found


def _call(run: Run, callee: Value, arguments: Arguments, site: ast.AST) -> Values:
    if isinstance(callee, Function):
        return _enter(run, callee, arguments, site)
    if isinstance(callee, Class):
        return {classes.construct(run, callee, arguments, site)}
    if isinstance(callee, Outside):
        return library.call(run, callee.path, arguments, site)
    if isinstance(callee, Legacy):
        return wrapping.call(run, callee.name, arguments, site)
    if isinstance(callee, Partial):
        callee.was_called = True
        merged = _with_more(callee.arguments, arguments.named)
        joined = Arguments(merged.named, merged.positional + arguments.positional, merged.rest | arguments.rest)
        return call(run, callee.callees - {callee}, joined, site)
    if isinstance(callee, Unit) or modules.is_module(callee):
        return modules.call(run, callee, arguments, site)
    if isinstance(callee, Object):
        return run.call_method({callee}, "__call__", arguments, site)
    if isinstance(callee, Const):
        return set()
    run.note(Action.CALL, [callee], "", site, arguments)
    run.look_into(arguments.named, site)
    run.give_away(arguments.everything(), "", site)
    return {UNKNOWN}


def _enter(run: Run, function: Function, arguments: Arguments, site: ast.AST) -> Values:
    node = function.node
    run.project_calls.add(site)
    if function.receiver is not None:
        arguments = arguments.after({function.receiver})
    for earlier_site, frame in run.now.calls:
        if earlier_site is site and frame.node is node and not _is_deeper_module(frame, function):
            frame.is_recursive = True
            with run.within(frame=frame):
                _bind(run, function, arguments, site)
            return set(frame.result)

    frame = run.make((site, function, arguments.places), lambda: Frame(node, function.frame))
    contexts = (*run.now.contexts, *map(Outside, function.decorators))
    start = run.time
    results = run.results[node]
    with run.within(frame=frame, calls=(*run.now.calls, (site, frame)), contexts=contexts):
        _bind(run, function, arguments, site)
        _run_body(run, node)
        if frame.is_recursive:
            run.repeat(node, set(), lambda: _run_body(run, node))
    result = without_replaced(set(frame.result), [unit for unit in only(Unit, frame.result) if unit.time > start])
    results |= result
    return result


def _is_deeper_module(frame: Frame, function: Function) -> bool:
    """One forward may serve a module and its child. That ends with the tree, unlike a constructor's recursion."""
    if getattr(function.node, "name", "") != "forward" or not function.node.args.args:
        return False
    return function.receiver not in frame.variables.get(function.node.args.args[0], ())


def _run_body(run: Run, node: syntax.Function) -> None:
    if isinstance(node, ast.Lambda):
        run.grow(run.now.frame.result, run.evaluate(node.body))
    else:
        run.execute(node.body)


def _bind(run: Run, function: Function, arguments: Arguments, site: ast.AST) -> None:
    spec, named = function.node.args, arguments.named
    ordered = [*spec.posonlyargs, *spec.args]
    defaults = [*[None] * (len(ordered) - len(spec.defaults)), *spec.defaults, *spec.kw_defaults]
    variables = run.now.frame.variables
    for index, (parameter, default) in enumerate(zip([*ordered, *spec.kwonlyargs], defaults, strict=True)):
        held = variables.setdefault(parameter, set())
        if index < min(len(ordered), len(arguments.positional)):
            run.grow(held, arguments.positional[index])
            continue
        is_given = parameter.arg in named.fields and parameter.arg not in named.optional
        run.grow(held, named.fields[parameter.arg] if is_given else named.get(parameter.arg))
        for keyword in named.keywords.get(parameter.arg, ()):
            run.read_keywords.setdefault(keyword, site)
        if not is_given and index < len(ordered):
            run.grow(held, arguments.rest)
        if default and not is_given:
            with run.within(frame=function.frame):
                run.grow(held, run.evaluate(default))
    if spec.vararg:
        extra = run.container(spec.vararg, "list", arguments.rest.union(*arguments.positional[len(ordered) :]))
        variables[spec.vararg] = {extra}
    if spec.kwarg:
        variables[spec.kwarg] = {_other_keywords(run, spec, named)}


def _other_keywords(run: Run, spec: ast.arguments, named: Container) -> Container:
    assert spec.kwarg is not None
    others = Container(spec.kwarg, kind="dict")
    containers.copy_into(others, named)
    for parameter in [*spec.args, *spec.kwonlyargs]:
        others.fields.pop(parameter.arg, None)
        others.keywords.pop(parameter.arg, None)
    container = run.container(spec.kwarg, "dict")
    run.growth += containers.copy_into(container, others)
    return container
