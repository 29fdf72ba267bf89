"""Expressions, and the targets of assignments. An operand is either moved to a place that is followed, or noted."""

import ast

from codemods.engine import attributes, calls, conditions, containers, modules, syntax, variables
from codemods.engine.run import Action, Run, without_replaced
from codemods.engine.values import (
    NONE,
    RANK,
    SIZE,
    UNKNOWN,
    Const,
    Container,
    Function,
    Input,
    Object,
    Outside,
    Shard,
    Unit,
    Values,
    arguments_of,
    bare,
    key_of,
    only,
)


def evaluate(run: Run, node: ast.expr) -> Values:
    if isinstance(node, ast.Name):
        return conditions.narrowed(run, node, variables.read(run, node))
    if isinstance(node, ast.Attribute):
        return conditions.narrowed(run, node, attributes.read(run, run.evaluate(node.value), node.attr, node))
    if isinstance(node, ast.Call):
        return calls.evaluate(run, node)
    if isinstance(node, ast.Constant):
        return {Const(node.value) if node.value is None or isinstance(node.value, str | bool) else UNKNOWN}
    if isinstance(node, ast.Subscript):
        return _subscript(run, node)
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return {containers.display(run, node)}
    if isinstance(node, ast.Dict):
        return {containers.dict_display(run, node)}
    if isinstance(node, syntax.Comprehension):
        return {_comprehension(run, node)}
    if isinstance(node, ast.BinOp):
        return operate(run, node, run.evaluate(node.left), run.evaluate(node.right))
    if isinstance(node, ast.IfExp):
        return _choice(run, node)
    if isinstance(node, ast.BoolOp):
        return _short_circuit(run, node)
    if isinstance(node, ast.Lambda):
        function = run.functions[node] = Function(node, run.now.frame)
        return {function}
    if isinstance(node, ast.NamedExpr):
        assign(run, node.target, values := run.evaluate(node.value))
        return values
    if isinstance(node, ast.Yield | ast.YieldFrom):
        return _yield(run, node)
    return _other(run, node)


def _other(run: Run, node: ast.expr) -> Values:
    """Whatever has no meaning of its own here counts as a function from outside."""
    how = "operator"
    if isinstance(node, ast.JoinedStr | ast.FormattedValue):
        how = "format"
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        how = "bool"
    elif isinstance(node, ast.Compare):
        is_with_none = isinstance(node.comparators[0], ast.Constant) and node.comparators[0].value is None
        how = "bool" if is_with_none else "compare"
    operands: Values = set()
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr):
            operands |= run.evaluate(child)
    if how != "bool":
        for container in only(Container, operands):
            run.look_into(container, node)
    run.note(Action.PASS, [operand for operand in operands if not isinstance(operand, Outside)], how, node)
    return {UNKNOWN} | (operands & {RANK, SIZE})


def _subscript(run: Run, node: ast.Subscript) -> Values:
    owners, keys = run.evaluate(node.value), run.evaluate(node.slice)
    containers.use_as_key(run, keys, node.slice)
    if owners == {Outside("os.environ")} and keys & {Const("RANK"), Const("LOCAL_RANK")}:
        return {RANK}
    if isinstance(node.slice, ast.Slice):
        sequences: Values = {each for each in owners if isinstance(each, Container) or modules.is_module(bare(each))}
        found = containers.items_of(run, owners - sequences, None, node)
        if sequences:
            found.add(run.container(node, "list", containers.items_of(run, sequences, None, node)))
        return found
    tables = {table for table in only(Outside, owners) if table.path == "transformers.activations.ACT2FN"}
    layers: Values = {run.new_object(node, table.path) for table in tables}
    found = containers.items_of(run, owners - tables, containers.constant_key(node.slice, keys), node)
    return found | layers


def operate(run: Run, node: ast.BinOp | ast.AugAssign, left: Values, right: Values) -> Values:
    operands = left | right
    sequences = only(Container, operands)
    if isinstance(node.op, ast.Mult) and left and left == set(sequences):
        return {containers.combine(run, node, sequences)}
    is_joining = isinstance(node.op, ast.Add | ast.BitOr)
    others = operands.difference(sequences if is_joining else ())
    how = "format" if isinstance(node.op, ast.Mod) and only(Const, left) else "operator"
    run.note(Action.PASS, [operand for operand in others if not isinstance(operand, Outside)], how, node)
    found: Values = {RANK, SIZE}.intersection(run.unpacked(operands)) | set(only(Shard, operands))
    if sequences and how == "operator":
        found.add(containers.combine(run, node, sequences))
    if isinstance(node.op, ast.Add) and all(key_of({each}) is not None for each in operands):
        return {Const(f"{a.value}{b.value}") for a in only(Const, left) for b in only(Const, right)}
    if others - {NONE} or not sequences:
        found.add(UNKNOWN)
    return found


def _choice(run: Run, node: ast.IfExp) -> Values:
    conditions.test(run, node.test)
    start = run.time
    found: Values = set()
    for outcome, arm in ((True, node.body), (False, node.orelse)):
        with run.within(conditions=conditions.assume(run, node.test, outcome)):
            found |= run.evaluate(arm)
    return without_replaced(found, [unit for unit in only(Unit, found) if unit.time > start])


def _short_circuit(run: Run, node: ast.BoolOp) -> Values:
    found: Values = set()
    is_and = isinstance(node.op, ast.And)
    with run.within():
        for operand in node.values[:-1]:
            values = run.evaluate(operand)
            run.note(Action.PASS, values, "bool", operand)
            if is_and:  # What it gives is false, so it is no module.
                found |= {value for value in values if not isinstance(value, Object | Unit)}
            else:
                found |= values - {NONE, Const(False)}
            run.now = run.now._replace(conditions=conditions.assume(run, operand, is_and))
        return found | run.evaluate(node.values[-1])


def _comprehension(run: Run, node: syntax.Comprehension) -> Container:
    kind = "dict" if isinstance(node, ast.DictComp) else "set" if isinstance(node, ast.SetComp) else "list"
    result = run.container(node, kind)

    def loop(clauses: list[ast.comprehension]) -> None:
        clause = clauses[0]
        items = containers.elements_of(run, run.evaluate(clause.iter), clause)

        def one_round() -> None:
            assign(run, clause.target, items)
            with run.within():
                for test in clause.ifs:
                    conditions.test(run, test)
                    run.now = run.now._replace(conditions=conditions.assume(run, test, True))
                if clauses[1:]:
                    loop(clauses[1:])
                elif isinstance(node, ast.DictComp):
                    containers.use_as_key(run, run.evaluate(node.key), node.key)
                    run.put(result, None, run.evaluate(node.value))
                else:
                    run.put(result, None, run.evaluate(node.elt))

        run.repeat(clause, items, one_round)

    loop(node.generators)
    return result


def _yield(run: Run, node: ast.Yield | ast.YieldFrom) -> Values:
    """A generator runs to its end when it is called."""
    values: Values = run.evaluate(node.value) if node.value else {NONE}
    if isinstance(node, ast.YieldFrom):
        values = containers.elements_of(run, values, node, "list")
    generator = run.container(run.now.frame.node, "list", values)
    generator.contexts = run.now.contexts
    run.grow(run.now.frame.result, [generator])
    return {UNKNOWN}


def assign(run: Run, target: ast.expr, values: Values) -> None:
    if isinstance(target, ast.Name):
        variables.bind(run, target, target.id, values)
    elif isinstance(target, ast.Attribute):
        attributes.write(run, run.evaluate(target.value), target.attr, values, target)
    elif isinstance(target, ast.Subscript):
        _assign_item(run, target, values)
    elif isinstance(target, ast.Starred):
        assign(run, target.value, {run.container(target, "list", values)})
    elif isinstance(target, ast.Tuple | ast.List):
        _unpack(run, target, values)


def _unpack(run: Run, target: ast.Tuple | ast.List, values: Values) -> None:
    rows: Values = set()
    for value in values:
        if isinstance(value, Object | Unit):
            rows |= run.call_method({value}, "__iter__", arguments_of(target), target)
        else:
            rows.add(UNKNOWN if containers.is_dict(value) else value)
    has_star = any(isinstance(item, ast.Starred) for item in target.elts)
    for index, item in enumerate(target.elts):
        assign(run, item, containers.items_of(run, rows, None if has_star else index, target, "unpack"))


def _assign_item(run: Run, target: ast.Subscript, values: Values) -> None:
    owners, keys = run.evaluate(target.value), run.evaluate(target.slice)
    containers.use_as_key(run, keys, target.slice)
    if isinstance(target.slice, ast.Slice):
        values = values | set(run.unpacked(values))
    for container in only(Container, owners):
        key = containers.constant_key(target.slice, keys)
        containers.store(run, container, key, values, containers.keyword_of(target))
    others = owners.difference(only(Container, owners), only(Outside, owners))
    if others:
        run.call_method(others, "__setitem__", arguments_of(target, keys, values), target)
    if only(Outside, owners):
        run.give_away(values - set(only(Input, values)), "setitem", target)
