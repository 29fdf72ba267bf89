"""torch's modules: their trees, their methods, and what calling one runs."""

import ast
import collections
from typing import TypeGuard

from codemods.engine import classes, containers, vocabulary
from codemods.engine.run import Action, Run
from codemods.engine.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Const,
    Container,
    Frame,
    Input,
    Key,
    Object,
    Outside,
    Shard,
    Unit,
    Value,
    Values,
    arguments_of,
    bare,
    key_of,
    only,
)

_WEIGHTS = "weight"  # One object stands for all the parameters of one of torch's layers,
_PARTS = "parts"  # and another for all of its submodules.
INSIDE_A_LAYER = "torch.nn._Part"
_ADDING = {"add_module", "register_module", "register_parameter", "register_buffer"}


def is_module(value: Value) -> TypeGuard[Object]:
    if not isinstance(value, Object):
        return False
    if classes.is_open(value):
        return bool(classes.defined(value.cls, "forward")) and value.path != "torch.autograd.Function"
    return vocabulary.is_module_class(value.path) or value.path == vocabulary.DDP


def is_parameter(value: Value) -> TypeGuard[Object]:
    return isinstance(value, Object) and value.path == vocabulary.PARAMETER


def is_container(module: Object) -> bool:
    return vocabulary.layer_name(module.path) in vocabulary.MODULE_CONTAINERS


def has_no_forward(module: Object) -> bool:
    return is_container(module) and "Sequential" not in module.path and not classes.defined(module.cls, "forward")


def is_unit_itself(module: Object) -> bool:
    return any(unit.module is module for unit in module.units)


def parts_of(value: Value) -> list[Object | Unit]:
    """A module's own submodules and parameters."""
    module = bare(value)
    held = module.get() if is_module(module) else set()
    return [part for part in held if isinstance(part, Unit) or is_module(part) or is_parameter(part)]


def tree(root: Value, *, into_units: bool = True) -> list[Value]:
    """A module, and all the modules and parameters below it, parents first."""
    found, seen = [root], {root}
    for value in found:
        below: list[Value] = [*parts_of(value)]
        if isinstance(value, Unit):
            below = [value.module] if into_units else []
        found += [part for part in below if part not in seen]
        seen.update(below)
    return found


def set_up_layer(run: Run, layer: Object, arguments: Arguments, site: ast.AST) -> None:
    """The constructor of one of torch's modules."""
    if is_container(layer):
        for index, values in enumerate(arguments.positional):
            is_ordered = vocabulary.layer_name(layer.path) == "Sequential"
            adopt(run, layer, index if is_ordered else None, values, site)
        adopt(run, layer, None, arguments.rest | arguments.named.get(), site)
        return
    if not vocabulary.has_no_parameters(layer.path):
        run.put(layer, _WEIGHTS, [run.new_object(site, vocabulary.PARAMETER, tag=layer)])
        part = run.new_object(site, INSIDE_A_LAYER, tag=layer)
        run.put(part, _WEIGHTS, layer.fields[_WEIGHTS])
        if "Transformer" in layer.path or "Attention" in layer.path or not vocabulary.layer_name(layer.path):
            run.put(layer, _PARTS, [part])
    run.put(layer, "inplace", arguments.named.get("inplace") | _inplace_by_position(layer, arguments))
    run.put(layer, _PARTS, [value for value in arguments.everything() if is_module(bare(value))])
    run.give_away(arguments.everything(), layer.path, site)


def _inplace_by_position(layer: Object, arguments: Arguments) -> Values:
    if not vocabulary.has_no_parameters(layer.path):
        return set()
    return arguments.everything() & {Const(True)}


def adopt(run: Run, parent: Object, key: Key, values: Values, site: ast.AST) -> None:
    """Put modules, or lists and dicts of them, into a container of modules."""
    for value in values - {NONE}:
        if isinstance(value, Container):
            run.look_into(value, site)
            for name, items in list(value.fields.items()):
                adopt(run, parent, name if isinstance(name, str) else None, items - set(only(Container, items)), site)
                adopt(run, parent, None, containers.items_of(run, set(only(Container, items)), 1, site), site)
        elif not isinstance(value, Const):  # A name beside its module.
            run.put(parent, key, [value])


def set_part(run: Run, parents: list[Object], key: Key, values: Values) -> None:
    """`parent.name = value`. Under a computed name, a module or its unit goes back where the module is."""
    places = collections.defaultdict(list)
    if key is None:
        for parent in parents:
            for name, held in parent.fields.items():
                for part in held:
                    places[bare(part)].append((parent, name))
    for value in values:
        module = bare(value)
        if is_module(module) and key is None and (module in places or module in parents):
            found = places[module]
        else:
            found = [(parent, key) for parent in parents]
        for parent, name in found:
            run.put(parent, name, [value])


def layer_attribute(module: Object, name: str) -> Values:
    """An attribute that the project did not set."""
    if name.isdigit() or is_container(module):
        return module.get(int(name) if name.isdigit() else name) or {UNKNOWN}
    if vocabulary.PARAMETER_NAME.fullmatch(name) and _WEIGHTS in module.fields:
        return module.fields[_WEIGHTS]
    if vocabulary.SUBMODULE_NAME.fullmatch(name) and not module.cls:
        return module.get(_PARTS) or {module}
    return module.fields.get(None, set()) | {UNKNOWN}


def call(run: Run, callee: Object | Unit, arguments: Arguments, site: ast.AST) -> Values:
    run.note(Action.CALL, [callee], "", site, arguments)
    module = bare(callee)
    unit = callee if isinstance(callee, Unit) else _unit_of(run, callee)
    if not isinstance(module, Object):
        run.give_away(arguments.everything(), "", site)
        return {UNKNOWN}
    if unit is None:
        return run_forward(run, module, arguments, site)
    mark: Values = {Input(unit)}
    named = Container(site, {key: held | mark for key, held in arguments.named.fields.items()}, kind="dict")
    marked = Arguments(named, [held | mark for held in arguments.positional], arguments.rest and arguments.rest | mark)
    run.look_into(arguments.named, site)
    with run.within(units=(*run.now.units, unit)):
        result = run_forward(run, module, marked, site) - mark
        run.note(Action.READ, [unit], "__result__", site, arguments_of(site, result))
    return result


def _unit_of(run: Run, module: Object) -> Unit | None:
    """The root that `self(x)` runs, in a method such as `generate`."""
    if run.now.units:
        return None
    return next((unit for unit in module.units_at(run.time) if unit.module is module), None)


def run_forward(run: Run, module: Object, arguments: Arguments, site: ast.AST) -> Values:
    for name in ("__call__", "forward"):
        if methods := module.fields.get(name) or classes.bound(classes.defined(module.cls, name), module):
            return run.call(methods, arguments, site) | {UNKNOWN}
    return _run_layer(run, module, arguments, site)


def _run_layer(run: Run, module: Object, arguments: Arguments, site: ast.AST) -> Values:
    """The forward that torch defines."""
    if module.path == vocabulary.DDP:
        return run.call(module.get("module"), arguments, site)
    if not is_container(module):
        run.give_away(arguments.everything(), module.path, site, arguments_of(site, {module}))
        return {UNKNOWN}
    # Each child runs in a frame of its own, as it would under a forward that the project wrote.
    passed = arguments.get(0)
    for key, children in list(module.fields.items()):
        with run.within(frame=run.make((site, module, key), lambda: Frame(site, None))):
            run.spend(1)
            if key is None:
                passed = _run_in_turn(run, children, passed, site)
            elif callees := {child for child in children if isinstance(key, int) or _may_be_module(child)}:
                passed = run.call(callees, arguments_of(site, passed), site)
    return passed | {UNKNOWN}


def _may_be_module(value: Value) -> bool:
    return is_module(bare(value)) or (isinstance(value, Outside) and vocabulary.is_foreign(value.path))


def _run_in_turn(run: Run, children: Values, first: Values, site: ast.AST) -> Values:
    passed = run.container(site, "list", first)
    run.repeat(
        site, children, lambda: run.put(passed, None, run.call(children, arguments_of(site, passed.get()), site))
    )
    return passed.get() - first


def call_method(run: Run, receivers: list[Object | Unit], name: str, arguments: Arguments, site: ast.AST) -> Values:
    """A method of `nn.Module`, of its containers or of FSDP, on all the modules that the receiver may be."""
    modules = only(Object, map(bare, receivers))
    if name in _ADDING or name == "__setitem__":
        set_part(run, modules, key_of(arguments.get(0, "name")), arguments.get(1, "module") or {UNKNOWN})
        return {NONE}
    found: Values = set()
    for receiver in receivers:
        module = bare(receiver)
        found |= _call_method(run, receiver, module, name, arguments, site) if is_module(module) else {UNKNOWN}
    return found


def _call_method(
    run: Run, receiver: Object | Unit, module: Object, name: str, arguments: Arguments, site: ast.AST
) -> Values:
    if name == "__init__":
        set_up_layer(run, module, arguments, site)
    elif name == "forward":
        if isinstance(receiver, Unit):
            return call(run, receiver, arguments, site)
        return _run_layer(run, module, arguments, site)
    elif name in ("append", "extend", "insert", "update") and is_container(module):
        adopt(run, module, None, arguments.get(int(name == "insert")), site)
    elif name == "apply":
        summoned = [Outside(vocabulary.SUMMONED)] if isinstance(receiver, Unit) else []
        with run.within(contexts=(*run.now.contexts, *summoned)):
            run.call(arguments.get(0, "fn"), arguments_of(site, _modules_in(run, receiver)), site)
    elif name == "summon_full_params":
        return {Outside(vocabulary.SUMMONED)}
    elif name in ("register_forward_hook", "register_forward_pre_hook"):
        run.call(arguments.get(0, "hook"), Arguments(Container(site), [{receiver}], {UNKNOWN}), site)
        return {UNKNOWN}
    elif (found := _contents(run, receiver, module, name, arguments, site)) is not None:
        return found
    elif name in ("local_state_dict", "gather_full_optim_state_dict", "get_shard_from_optim_state_dict"):
        run.give_away(arguments.everything(), name, site)
        return {run.new_object(site, vocabulary.STATE)}
    else:
        run.give_away(arguments.everything(), name, site)
        if name not in vocabulary.RETURN_SELF:
            return {UNKNOWN}
        _run_overrides(run, module, name, site)
    return {receiver}


def _run_overrides(run: Run, module: Object, name: str, site: ast.AST) -> None:
    """`train()` and `eval()` call each module's own `train`."""
    if name not in ("train", "eval"):
        return
    for part in only(Object, tree(module)):
        if part is not module or name == "eval":
            run.call(classes.bound(classes.defined(part.cls, "train"), part), arguments_of(site, {UNKNOWN}), site)


def _modules_in(run: Run, root: Value) -> Values:
    found = tree(root)
    run.spend(len(found))
    return {part for part in found if not is_parameter(part)}


def _contents(
    run: Run, receiver: Object | Unit, module: Object, name: str, arguments: Arguments, site: ast.AST
) -> Values | None:
    """For the methods that give submodules or parameters."""
    children: Values = {part for part in parts_of(module) if not is_parameter(part)}
    if name in ("__iter__", "keys") and module.path.endswith("Dict"):
        items: Values = {UNKNOWN}
    elif name in ("__getitem__", "__iter__", "values", "items") and is_container(module):
        items = (module.get(_exact_key(arguments.get(0))) & {*parts_of(module), UNKNOWN}) or {UNKNOWN}
    elif name in ("children", "named_children"):
        items = children
    elif name in ("modules", "named_modules"):
        items = _modules_in(run, receiver)
    elif name == "get_submodule":
        return _submodules(run, receiver, arguments.get(0, "target"))
    elif name in ("parameters", "named_parameters", "get_parameter"):
        items = _parameters(run, receiver)
    else:
        return None
    if name in ("__getitem__", "get_parameter"):
        return items
    if name.startswith("named_") or name == "items":
        return {containers.rows(run, site, {UNKNOWN}, items)}
    return {run.container(site, "list", items, tag=(name, receiver))}


def _exact_key(keys: Values) -> Key:
    if len(keys) == 1:
        for key in only(Const, keys):
            if isinstance(key.value, str) or (isinstance(key.value, int) and key.value >= 0):
                return key.value
    return None


def _submodules(run: Run, receiver: Object | Unit, names: Values) -> Values:
    path = key_of(names)
    if not isinstance(path, str):
        return _modules_in(run, receiver)  # An empty name means the receiver.
    found: Values = {receiver}
    for name in filter(None, path.split(".")):
        modules = only(Object, map(bare, found))
        found = set().union(*(module.fields.get(name) or layer_attribute(module, name) for module in modules))
    return found


def _parameters(run: Run, receiver: Object | Unit) -> Values:
    found: Values = set()
    for part in tree(receiver, into_units=False):
        run.spend(1)
        if isinstance(part, Unit):
            found.add(Shard(part))
        elif is_parameter(part):
            found.add(part)
    return found


def deep_copy(run: Run, value: Value, site: ast.AST, copies: dict[Value, Value]) -> Value:
    if value in copies or not isinstance(value, Object | Container):
        return copies.get(value, value)
    copy: Object | Container
    if isinstance(value, Container):
        copy = run.container(site, value.kind, tag=value.site)
        copy.keywords, copy.optional = value.keywords, value.optional
    else:
        original = value.original or value
        copy = run.new_object(site, value.path, value.cls, tag=original)
        copy.original, copy.is_checkpointed, copy.site = original, value.is_checkpointed, value.site
        copy.loop_depth = max(copy.loop_depth, value.loop_depth)
    copies[value] = copy
    for key, held in list(value.fields.items()):
        run.put(copy, key, [deep_copy(run, item, site, copies) for item in list(held)])
    return copy
