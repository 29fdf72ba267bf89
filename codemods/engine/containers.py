"""Lists, tuples, sets and dicts."""

import ast

from codemods.engine import syntax
from codemods.engine.run import Action, Run
from codemods.engine.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Const,
    Container,
    Input,
    Key,
    Keyword,
    Object,
    Shard,
    Unit,
    Value,
    Values,
    key_of,
    only,
)


def items_of(run: Run, owners: Values, key: Key, node: ast.AST, how: str = "getitem") -> Values:
    """What a subscript gives. `how` names the operation for the rules."""
    found: Values = set()
    for owner in owners - {NONE}:
        if isinstance(owner, Container):
            run.note(Action.ARRANGE, [owner], how, node)
            run.look_into(owner, node)
            is_exact = owner.kind == "dict" or (isinstance(key, int) and key >= 0)
            found |= owner.get(key if is_exact else None)
        elif isinstance(owner, Object | Unit):
            index: Values = {Const(key)} if key is not None else {UNKNOWN}
            found |= run.call_method({owner}, "__getitem__", Arguments(Container(node), [index]), node)
        else:
            run.note(Action.PASS, [owner], how, node)
            found.add(owner if isinstance(owner, Input) else UNKNOWN)
    return found


def elements_of(run: Run, owners: Values, node: ast.AST, how: str = "iter") -> Values:
    """What a loop gives."""
    found: Values = set()
    for owner in owners:
        if isinstance(owner, Container) and owner.kind == "dict":
            run.look_into(owner, node)
            found |= _keys(owner)
        elif isinstance(owner, Object | Unit):
            iterators = run.call_method({owner}, "__iter__", Arguments(Container(node)), node)
            found |= items_of(run, iterators - {owner}, None, node, how)
            if owner in iterators:
                found |= run.call_method({owner}, "__next__", Arguments(Container(node)), node)
        else:
            found |= items_of(run, {owner}, None, node, how)
    return found


def _keys(container: Container) -> Values:
    return {Const(key) if isinstance(key, str) else UNKNOWN for key in container.fields}


def rows(run: Run, site: ast.AST, *columns: Values) -> Container:
    """An iterator over tuples."""
    row = run.container(site, "tuple", tag="row")
    for index, column in enumerate(columns):
        run.put(row, index, column)
    return run.container(site, "list", {row}, tag="rows")


def copy_into(target: Container, source: Container) -> int:
    """Add a dict's entries to another, with the places where they are written. Return how many values are new."""
    growth = 0
    for key, values in list(source.fields.items()):
        if key in source.optional and key not in target.fields:
            target.optional.add(key)
        held = target.fields.setdefault(key, set())
        growth += len(values - held)
        held |= values
    for name, keywords in list(source.keywords.items()):
        target.keywords.setdefault(name, set()).update(keywords)
    return growth


def merge(run: Run, target: Container, sources: Values, node: ast.AST) -> None:
    """`target.update(source)`, for a dict that is being built."""
    had = set(target.fields)
    for source in sources - {NONE}:
        if isinstance(source, Container) and source.kind == "dict":
            run.opened.add(source)
            run.growth += copy_into(target, source)
        else:
            run.put(target, None, items_of(run, elements_of(run, {source}, node), 1, node))
    if len(sources) > 1:
        target.optional |= target.fields.keys() - had


def store(run: Run, container: Container, key: Key, values: Values, keyword: Keyword | None = None) -> None:
    if container.kind != "dict":
        key = None
    if key not in container.fields:
        container.optional.add(key)
    if keyword:
        container.keywords.setdefault(keyword.name, set()).add(keyword)
    run.put(container, key, values)


def combine(run: Run, node: ast.AST, operands: list[Container]) -> Container:
    """`a + b`, `a | b` or `a * 3`."""
    kinds = {operand.kind for operand in operands}
    result = run.container(node, "dict" if "dict" in kinds else "set" if "set" in kinds else "list")
    for operand in operands:
        if result.kind == "dict":
            merge(run, result, {operand}, node)
        else:
            run.put(result, None, elements_of(run, {operand}, node, "list"))
    return result


def call_method(run: Run, container: Container, name: str, arguments: Arguments, site: ast.AST) -> Values:
    first, is_dict = arguments.get(0), container.kind == "dict"
    if name in ("append", "add", "appendleft", "insert"):
        store(run, container, None, arguments.get(int(name == "insert")))
    elif name == "extend" or (name == "update" and not is_dict):
        store(run, container, None, elements_of(run, first, site, "list"))
    elif name == "update":
        had = set(container.fields)
        merge(run, container, first, site)
        merge(run, container, {arguments.named}, site)
        container.optional |= container.fields.keys() - had
    elif name == "copy":
        return {combine(run, site, [container])}
    elif name in ("get", "pop", "setdefault", "popleft"):
        return _take(run, container, name, arguments, site)
    elif name in ("keys", "values", "items"):
        keys, values = elements_of(run, {container}, site), container.get()
        if name == "items":
            return {rows(run, site, keys, values)}
        return {run.container(site, "list", keys if name == "keys" else values, tag=name)}
    else:
        run.give_away({container} | arguments.everything(), name, site)
        return {UNKNOWN}
    return {NONE}


def _take(run: Run, container: Container, name: str, arguments: Arguments, site: ast.AST) -> Values:
    key, default = key_of(arguments.get(0)), arguments.get(1)
    use_as_key(run, arguments.get(0), site)
    if name == "setdefault":
        store(run, container, key, default)
    found = items_of(run, {container}, key, site) | default
    if name == "get" and not default and (key not in container.fields or key in container.optional):
        found.add(NONE)
    return found


def use_as_key(run: Run, values: Values, node: ast.AST) -> None:
    """Only the values of a dict are followed."""
    run.give_away({value for value in values if not isinstance(value, Input)}, "hash", node)


def constant_key(node: ast.expr, values: Values) -> Key:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    return key_of(values)


def display(run: Run, node: ast.List | ast.Tuple | ast.Set) -> Container:
    kind = "tuple" if isinstance(node, ast.Tuple) else "set" if isinstance(node, ast.Set) else "list"
    container = run.container(node, kind)
    # Only a tuple keeps its items where they are.
    is_fixed = kind == "tuple" and not any(isinstance(item, ast.Starred) for item in node.elts)
    for index, item in enumerate(node.elts):
        if isinstance(item, ast.Starred):
            run.put(container, None, elements_of(run, run.evaluate(item.value), item, "list"))
        else:
            run.put(container, index if is_fixed else None, run.evaluate(item))
    return container


def dict_display(run: Run, node: ast.Dict) -> Container:
    container = run.container(node, "dict")
    for key_node, value in zip(node.keys, node.values, strict=True):
        if key_node is None:
            merge(run, container, run.evaluate(value), value)
            continue
        keys = run.evaluate(key_node)
        use_as_key(run, keys, key_node)
        key = constant_key(key_node, keys)
        run.put(container, key, run.evaluate(value))
        if isinstance(key, str) and isinstance(key_node, ast.Constant):
            container.keywords.setdefault(key, set()).add(Keyword(key, node, value))
    return container


def holds_shards(run: Run, values: Values) -> bool:
    return bool(only(Shard, run.unpacked(values)))


def keyword_of(target: ast.Subscript) -> Keyword | None:
    """For `options["key"] = value`."""
    statement, key = syntax.parent(target), target.slice
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return None
    if isinstance(key, ast.Constant) and isinstance(key.value, str):
        return Keyword(key.value, statement, statement.value)
    return None


def is_dict(value: Value) -> bool:
    return isinstance(value, Container) and value.kind == "dict"
