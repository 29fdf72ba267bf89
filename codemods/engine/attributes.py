"""Reading, writing and calling attributes."""

import ast

from codemods.engine import classes, containers, modules, variables, vocabulary
from codemods.engine.run import Action, Run, is_ruled_out, without_replaced
from codemods.engine.values import (
    NONE,
    RANK,
    SIZE,
    UNKNOWN,
    Arguments,
    Class,
    Const,
    Container,
    Function,
    Imported,
    Input,
    Key,
    Object,
    Outside,
    Shard,
    Super,
    Unit,
    Value,
    Values,
    arguments_of,
    bare,
    only,
)

_PROPERTIES = {"property", "functools.cached_property"}
_VIEWS = ("detach", "view", "t", "transpose", "permute", "squeeze", "unsqueeze", "flatten", "narrow", "contiguous")
_MOST_DOTS = 8
_SAME_TENSOR = {"data", "grad"}


def read(run: Run, owners: Values, name: Key, node: ast.AST) -> Values:
    """With no `name`, any attribute."""
    found: Values = set()
    for owner in owners - {NONE}:
        values = _read(run, owner, name, node) if isinstance(name, str) else _read_any(owner)
        if not isinstance(owner, Outside | Imported | Class | Super):
            run.note(Action.READ, [owner], str(name or ""), node, arguments_of(node, values))
        found |= values
    return found


def _read_any(owner: Value) -> Values:
    inner = bare(owner)
    if isinstance(inner, Class):
        return inner.get() | {UNKNOWN}
    if not isinstance(inner, Object):
        return {UNKNOWN}
    found = inner.get() | {UNKNOWN}
    if modules.is_module(inner):
        return {*modules.parts_of(inner)} or found
    if inner.cls:
        for cls in classes.lineage(inner.cls):
            found |= classes.bound(cls.get(), inner)
    return found


def _read(run: Run, owner: Value, name: str, node: ast.AST) -> Values:
    if isinstance(owner, Outside):
        return _read_outside(run, owner, name)
    if isinstance(owner, Imported):
        return variables.read_export(run, owner, name)
    if isinstance(owner, Input):
        return {owner}
    if isinstance(owner, Shard):
        return {Shard(owner.unit, is_detached=True) if name in _SAME_TENSOR else UNKNOWN}
    if modules.is_parameter(owner):
        return {owner if name in _SAME_TENSOR else UNKNOWN}
    if isinstance(owner, Unit) and name in ("module", "rank", "world_size"):
        return {owner.module if name == "module" else RANK if name == "rank" else UNKNOWN}
    inner = bare(owner)
    found: Values = set()
    for member in _members(inner, name):
        if isinstance(member, Function) and {"setter", "deleter"}.intersection(member.decorators):
            continue
        if isinstance(member, Function) and member.receiver and _PROPERTIES.intersection(member.decorators):
            found |= run.call({member}, arguments_of(node), node) or {UNKNOWN}
        else:
            found.add(member)
    if found or not isinstance(inner, Object):
        return found or {UNKNOWN}
    if name == "__class__" and inner.cls:
        return {inner.cls}
    if fallback := classes.bound(classes.defined(inner.cls, "__getattr__"), inner):
        return run.call(fallback, arguments_of(node, {Const(name)}), node)
    return modules.layer_attribute(inner, name) if modules.is_module(inner) else inner.get(name) | {UNKNOWN}


def _read_outside(run: Run, owner: Outside, name: str) -> Values:
    path = f"{owner.path}.{name}"
    found = set(run.outside_fields.get(path, ()))
    if owner.path.endswith(".parse_args()") and name in run.flags:
        return found | run.flags[name]
    return found | {Outside(path) if path.count(".") < _MOST_DOTS else UNKNOWN}


def _members(owner: Value, name: str) -> Values:
    """Those that the project set or defined."""
    if isinstance(owner, Super):
        cls = owner.receiver.cls if isinstance(owner.receiver, Object) else owner.cls
        return classes.bound(classes.defined(cls, name, after=owner.cls), owner.receiver)
    if isinstance(owner, Class):
        return classes.bound(classes.defined(owner, name), owner)
    if not isinstance(owner, Object):
        return set()
    if name in owner.fields:
        is_declared = name in classes.declared_fields(owner.cls)
        inherited = set() if is_declared else classes.bound(classes.defined(owner.cls, name), owner)
        return owner.fields[name] | inherited | (set() if modules.is_module(owner) else owner.get(name))
    return classes.bound(classes.defined(owner.cls, name), owner)


def write(run: Run, owners: Values, name: Key, values: Values, node: ast.AST) -> None:
    run.writers[str(name)].add(node)
    run.note(Action.WRITE, owners, str(name or ""), node, arguments_of(node, values))
    objects = [each for each in only(Object, map(bare, owners)) if not modules.is_parameter(each)]
    if name is None:
        modules.set_part(run, objects, None, values)
    for owner in owners - {NONE}:
        inner = bare(owner)
        if isinstance(inner, Object) and (setters := _setters(inner, name)):
            run.call(setters, arguments_of(node, values), node)
            continue
        if isinstance(inner, Object) and classes.defined(inner.cls, "__setattr__"):
            run.give_away({inner}, "setattr", node)
        elif isinstance(inner, Object) and inner in objects:
            if name is not None:
                _write_field(run, inner, name, values)
            if not classes.is_open(inner) or modules.is_module(inner):
                continue
        elif isinstance(owner, Outside):
            run.grow(run.outside_fields.setdefault(f"{owner.path}.{name}", set()), values)
        elif isinstance(owner, Class):
            run.put(owner, name, values)
        elif isinstance(owner, Imported):
            variables.write_export(run, owner, str(name), values)
        run.give_away(values, "setattr", node)  # Code that is not followed may read it there.


def _setters(owner: Object, name: Key) -> Values:
    members = only(Function, classes.defined(owner.cls, str(name)))
    return classes.bound({member for member in members if "setter" in member.decorators}, owner)


def _write_field(run: Run, owner: Object, name: Key, values: Values) -> None:
    held = owner.fields.setdefault(name, set())
    values = without_replaced(values, [unit for unit in only(Unit, held) if is_ruled_out(unit, run.now.conditions)])
    # `self.model = FSDP(self.model)` takes the module out, and a loop's next round puts it back. That is no growth.
    held |= values & {unit.module for unit in only(Unit, held)}
    run.grow(held, values)
    for unit in only(Unit, values):
        if unit.module in held and unit.module not in values and not unit.is_picked:
            held.remove(unit.module)
            unit.is_optional |= any(condition.frame is run.now.frame for condition in run.now.conditions)


def call_method(run: Run, receivers: Values, name: str, arguments: Arguments, site: ast.AST) -> Values:
    found: Values = set()
    of_torch: list[Object | Unit] = []
    for receiver in receivers - {NONE}:
        inner = bare(receiver)
        subject = receiver.receiver if isinstance(receiver, Super) else receiver
        if isinstance(receiver, Outside | Imported) or _is_own_method(receiver, name):
            node = site.func if isinstance(site, ast.Call) else site
            found |= run.call(read(run, {receiver}, name, node), arguments, site)
        elif isinstance(receiver, Container):
            found |= containers.call_method(run, receiver, name, arguments, site)
        elif isinstance(subject, Unit) or modules.is_module(subject):
            run.note(Action.METHOD, [subject], name, site, arguments)
            of_torch.append(subject)
        elif isinstance(inner, Object) and classes.defined(inner.cls, "__getattr__") and not name.startswith("__"):
            found |= run.call(read(run, {receiver}, name, site), arguments, site)
        else:
            run.note(Action.METHOD, [subject], name, site, arguments)
            found |= _call_other_method(run, subject, name, arguments, site)
    if not receivers:
        run.give_away(arguments.everything(), name, site)
    return found | modules.call_method(run, of_torch, name, arguments, site)


def _is_own_method(receiver: Value, name: str) -> bool:
    if isinstance(receiver, Unit) and name in ("forward", "module", "train"):
        return name == "module"  # FSDP has its own.
    inner = bare(receiver)
    if modules.is_module(inner) and not _members(inner, name):
        return modules.is_container(inner) and name in inner.fields
    return bool(_members(inner, name))


def _call_other_method(run: Run, receiver: Value, name: str, arguments: Arguments, site: ast.AST) -> Values:
    if isinstance(receiver, Object):
        found = _call_inherited_method(run, receiver, name, arguments, site)
        if found is not None:
            return found
    taker = f"{receiver.path}.{name}" if isinstance(receiver, Object) else f"?.{name}"
    run.give_away(arguments.everything(), taker, site, arguments)
    if isinstance(receiver, Shard) or modules.is_parameter(receiver):
        if name in ("numel", "nelement"):
            return {SIZE if isinstance(receiver, Shard) else UNKNOWN}
        if name == "detach" and isinstance(receiver, Shard):
            return {Shard(receiver.unit, is_detached=True)}
        # A rule that lets a shard's method through knows that it gives another shard.
        return {receiver if isinstance(receiver, Shard) or name.endswith("_") or name in _VIEWS else UNKNOWN}
    if isinstance(receiver, Input) and name in ("get", "setdefault", "values", "items", "reshape", *_VIEWS):
        return {receiver}
    return {UNKNOWN} | ({RANK, SIZE} & (arguments.everything() | {receiver}))


def _call_inherited_method(run: Run, receiver: Object, name: str, arguments: Arguments, site: ast.AST) -> Values | None:
    if receiver.path == vocabulary.NAMED_TUPLE and name in ("__iter__", "__getitem__"):
        row = run.container(site, "tuple")
        for index, field in enumerate(classes.declared_fields(receiver.cls)):
            run.put(row, index, receiver.get(field))
        return {row} if name == "__iter__" else row.get()
    if receiver.path == vocabulary.SCHEDULER and name == "__init__":
        run.put(receiver, "optimizer", arguments.get(0, "optimizer"))
        return {NONE}
    if receiver.cls and not receiver.path and name == "__init__":
        return {NONE}
    if "param_groups" in receiver.fields and name == "add_param_group":
        for groups in only(Container, receiver.fields["param_groups"]):
            run.put(groups, None, arguments.get(0, "param_group"))
        return {NONE}
    if "param_groups" in receiver.fields and name == "state_dict" and containers.holds_shards(run, receiver.get()):
        return {run.new_object(site, vocabulary.STATE)}
    return None
