"""What is known inside each arm of a test."""

import ast

from codemods.engine import classes, modules, reaching, syntax, vocabulary
from codemods.engine.run import Action, Run, is_ruled_out
from codemods.engine.values import NONE, Class, Condition, Const, Legacy, Object, Outside, Shard, Unit, Value, Values

FSDP = "FullyShardedDataParallel"
# `hasattr` with one of these asks whether a model is sharded.
ONLY_ON_FSDP = {"clip_grad_norm_", "summon_full_params", "local_state_dict"}


def test(run: Run, node: ast.expr) -> None:
    run.note(Action.PASS, run.evaluate(node), "bool", node)


def assume(run: Run, node: ast.expr, outcome: bool) -> tuple[Condition, ...]:
    """The conditions in force in one arm of a test that has just been evaluated."""
    return (*run.now.conditions, *_conditions(run, node, outcome))


def _conditions(run: Run, node: ast.expr, outcome: bool) -> list[Condition]:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return _conditions(run, node.operand, not outcome)
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) == outcome:
        return [condition for part in node.values for condition in _conditions(run, part, outcome)]
    condition = Condition(node, outcome, run.now.frame, _setting(run, node))
    if isinstance(node, ast.Call) and len(node.args) == 2 and syntax.dotted(node.args[0]):
        subject, asked = node.args
        excluded = [value for value in run.seen[subject] if _answer(run, node, value, asked) == (not outcome)]
        condition = condition._replace(subject=subject, excluded=frozenset(excluded))
    return [condition]


def _setting(run: Run, node: ast.expr) -> object:
    """`args.fsdp` comes out the same way wherever it is tested, until something sets such an attribute."""
    if isinstance(node, ast.Attribute) and len(owners := run.seen[node.value]) == 1:
        if isinstance(next(iter(owners)), Outside | Object):
            return frozenset(owners), node.attr, len(run.writers[node.attr])
    elif isinstance(node, ast.Name) and len(bindings := reaching.bindings_for(node)) == 1:
        is_global = syntax.scope_of(bindings[0].node).outer is None
        return bindings[0], None if is_global else run.now.frame
    elif isinstance(node, ast.Compare) and isinstance(node.comparators[0], ast.Constant) and len(node.ops) == 1:
        return _setting(run, node.left), type(node.ops[0]), node.comparators[0].value
    return node, run.now.frame


def _answer(run: Run, call: ast.Call, value: Value, asked: ast.expr) -> bool | None:
    """What `isinstance` or `hasattr` says of a value; None if that is not known."""
    if not isinstance(value, Unit) and not modules.is_module(value):
        return None
    questions = run.unpacked(run.seen[asked])
    if run.seen[call.func] == {Outside("hasattr")}:
        if all(isinstance(each, Const) and each.value in ONLY_ON_FSDP for each in questions):
            return isinstance(value, Unit)
    elif run.seen[call.func] == {Outside("isinstance")}:
        answers = {is_instance(value, cls) for cls in questions if not hasattr(cls, "keywords")}
        if answers == {False} or (True in answers and len(run.seen[asked]) == 1):
            return True in answers
    return None


def is_instance(value: Object | Unit, cls: Value) -> bool | None:
    if cls == Legacy(FSDP):
        return isinstance(value, Unit) and (None if value.is_automatic else True)
    if isinstance(cls, Outside) and cls.path in (vocabulary.DDP, "torch.nn.DataParallel"):
        return isinstance(value, Object) and value.path == cls.path
    if cls == Outside(vocabulary.MODULE):
        return True
    if isinstance(value, Unit):
        return False if isinstance(cls, Class | Outside) else None
    if isinstance(cls, Class):
        return bool(value.cls and cls in classes.lineage(value.cls))
    if isinstance(cls, Outside) and (name := vocabulary.layer_name(cls.path)):
        own = vocabulary.layer_name(value.path)
        if own == name or (own and "_" not in own + name and name not in own):
            return own == name
    return None


def narrowed(run: Run, node: ast.expr, values: Values) -> Values:
    """Without the values that the enclosing tests rule out."""
    conditions = run.now.conditions
    for condition in conditions:
        if condition.excluded and condition.frame is run.now.frame and _is_same(condition.subject, node):
            values = values - condition.excluded
    if conditions:
        for value in list(values):
            unit = value.unit if isinstance(value, Shard) else value
            if isinstance(unit, Unit) and is_ruled_out(unit, conditions):
                values = (values - {value}) | {unit.module if unit is value else NONE}
    return values


def _is_same(subject: ast.expr | None, node: ast.expr) -> bool:
    if isinstance(subject, ast.Attribute) and isinstance(node, ast.Attribute):
        return subject.attr == node.attr and _is_same(subject.value, node.value)
    if isinstance(subject, ast.Name) and isinstance(node, ast.Name):
        return subject.id == node.id and reaching.bindings_for(subject) == reaching.bindings_for(node)
    return False
