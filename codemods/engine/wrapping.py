"""What fairscale's own calls do."""

import ast

from codemods.engine import containers, library, modules
from codemods.engine.conditions import FSDP
from codemods.engine.run import Action, Run
from codemods.engine.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Const,
    Container,
    Function,
    Legacy,
    Object,
    Outside,
    Partial,
    Unit,
    Value,
    Values,
    arguments_of,
    bare,
    only,
)

CONTEXT, OSS = "fairscale.enable_wrap", "fairscale.OSS"
SCALER = "fairscale.ShardedGradScaler"
NOT_OPTIONS = ("module", "wrapper_cls", "auto_wrap_policy")


def call(run: Run, name: str, arguments: Arguments, site: ast.AST) -> Values:
    run.note(Action.CALL, [Legacy(name)], name, site, arguments)
    given = arguments.get(0, "module") - {NONE}
    if name == FSDP:
        return _shard_all(run, given, arguments, site)
    if name == "wrap":
        return _wrap(run, given, arguments, site)
    if name == "auto_wrap":
        return _auto_wrap(run, given, arguments, site)
    if name == "checkpoint_wrapper":
        for module in given:
            if isinstance(module, Object | Unit):
                module.is_checkpointed = True
        return given
    if name == "default_auto_wrap_policy":
        return {UNKNOWN}
    if name == "OSS":
        return {library.make_optimizer(run, OSS, arguments, site)}
    if name == "ShardedDataParallel":
        return {library.make_ddp(run, arguments, site)}
    made = run.new_object(site, f"fairscale.{name}", tag=arguments.places)
    if name == "enable_wrap":
        options = run.container(site, "dict", tag=made)
        containers.merge(run, options, {arguments.named}, site)
        run.put(made, "options", [options])
    elif made.path != SCALER:
        run.give_away(arguments.everything(), name, site)
        return {UNKNOWN}
    return {made}


def options_in_force(run: Run) -> list[Container]:
    """Those of each `enable_wrap` that may have been entered."""
    contexts = [context for context in only(Object, run.now.contexts) if context.path == CONTEXT]
    return [options for context in contexts for options in only(Container, context.get("options"))]


def _wrap(run: Run, given: Values, arguments: Arguments, site: ast.AST) -> Values:
    contexts = options_in_force(run)
    found: Values = set() if contexts else given
    for context in contexts:
        options = Container(site, kind="dict")
        containers.copy_into(options, context)
        for name in NOT_OPTIONS:
            options.fields.pop(name, None)
            options.keywords.pop(name, None)
        for key, values in arguments.named.fields.items():
            if key not in NOT_OPTIONS:
                options.fields[key] = values | options.fields.get(key, set())
        for name, keywords in arguments.named.keywords.items():
            options.keywords[name] = keywords | options.keywords.get(name, set())
        # With no `wrapper_cls`, old releases meant FSDP.
        wrappers = context.get("wrapper_cls") or {Legacy(FSDP)}
        found |= run.call(wrappers, Arguments(options, [given]), site)
    return found


def _auto_wrap(run: Run, given: Values, arguments: Arguments, site: ast.AST) -> Values:
    found: Values = set()
    policies = arguments.get(1, "auto_wrap_policy")
    for context in options_in_force(run):
        policies = policies | context.get("auto_wrap_policy")
    for root in given:
        parts: Values = {part for part in modules.tree(root, into_units=False) if modules.is_module(part)} or {root}
        idle = {part for part in only(Object, parts) if modules.has_no_forward(part)}  # As units they could not work.
        asked = Container(site, {"module": parts, None: {UNKNOWN}}, kind="dict")
        run.call({NONE, *(each for each in policies if isinstance(each, Function | Partial))}, Arguments(asked), site)
        units = only(Unit, _wrap(run, parts - idle, arguments, site))
        for unit in units:
            unit.is_automatic = unit.is_picked = True
        modules.set_part(run, only(Object, parts), None, {unit for unit in units if unit.module is not root})
        for unit in units:
            _take(run, unit)  # Again, now that its children are units.
        found |= {unit for unit in units if unit.module is root} or {root}
    return found


def _shard_all(run: Run, given: Values, arguments: Arguments, site: ast.AST) -> Values:
    found: Values = set()
    for module in given or {UNKNOWN}:
        if isinstance(module, Unit) and module.site is site:  # A loop's next round meets its own work.
            found.add(module)
            continue
        if isinstance(module, Unit) and module.is_automatic:
            module = module.module
        unit = _shard(run, module, arguments, site)
        unit.is_picked |= len(set(map(bare, given))) > 1 and bool(run.now.loops)
        found.add(unit)
    return found


def _shard(run: Run, module: Value, arguments: Arguments, site: ast.AST) -> Unit:
    def build() -> Unit:
        # A loop may take one arm in one round, and the other in the next.
        is_new_each_round = isinstance(module, Object) and module.loop_depth >= len(run.now.loops)
        unit = Unit(site, module, Container(site, kind="dict"), run.now.conditions if is_new_each_round else ())
        run.units.append(unit)
        return unit

    unit = run.make((site, module, arguments.places), build)
    containers.merge(run, unit.options, {arguments.named}, site)
    if len(arguments.positional) > 1:
        run.put(unit.options, "process_group", arguments.positional[1])
    if isinstance(module, Object):
        for earlier in module.units:
            earlier.is_superseded |= earlier.is_picked and earlier.module is module and earlier.site is not site
    subject = Outside("?") if module is UNKNOWN or isinstance(module, Const) else module
    run.note(Action.PASS, [subject], FSDP, site, arguments_of(site, {unit}))
    unit.time = run.time
    _take(run, unit)
    return unit


def _take(run: Run, unit: Unit) -> None:
    """From now on the module's parts belong to the unit, down to the next units."""
    for part in modules.tree(unit.module, into_units=False):
        run.spend(1)
        if isinstance(part, Unit):
            part.parents.add(unit)
        elif isinstance(part, Object):
            part.history.append((run.time, unit))
