"""Calls of functions from outside the project. Any that is not listed here is handed its arguments for good."""

import ast
from collections.abc import Callable

from codemods.engine import attributes, classes, containers, modules, syntax, vocabulary
from codemods.engine.run import Action, Run
from codemods.engine.values import (
    NONE,
    RANK,
    SIZE,
    UNKNOWN,
    Arguments,
    Class,
    Const,
    Container,
    Keyword,
    Object,
    Outside,
    Partial,
    Super,
    Values,
    arguments_of,
    bare,
    key_of,
    only,
)

Model = Callable[[Run, str, Arguments, ast.AST], Values]
_MODELS: dict[str, Model] = {}
COMMAND_LINE = Outside("argparse.?")
_RANK_VARIABLES: Values = {Const(name) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID")}


def call(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    run.note(Action.CALL, [Outside(path)], path, site, arguments)
    if path in _MODELS:
        return _MODELS[path](run, path, arguments, site)
    if vocabulary.is_module_class(path):
        layer = run.new_object(site, path)
        modules.set_up_layer(run, layer, arguments, site)
        return {layer}
    if vocabulary.optimizer_name(path):
        return {make_optimizer(run, path, arguments, site)}
    if vocabulary.is_scheduler(path):
        scheduler = run.new_object(site, vocabulary.SCHEDULER)
        optimizers: Values = {each for each in only(Object, arguments.everything()) if "param_groups" in each.fields}
        run.put(scheduler, "optimizer", optimizers)
        run.give_away(arguments.everything(), vocabulary.SCHEDULER, site)
        return {scheduler}
    if path.startswith("argparse.") and path.endswith(".add_argument"):
        _add_flag(run, arguments)
    return _unknown(run, path, arguments, site)


def _unknown(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    given = arguments.everything()
    run.look_into(arguments.named, site)
    run.give_away(given, path, site, arguments)
    for container in only(Container, given):
        if vocabulary.is_foreign(path) or path.endswith("_object_list"):
            run.put(container, None, [UNKNOWN])  # The callee may fill it.
    if path.startswith("argparse.") and path.endswith("parse_args"):
        return {Outside("argparse.parse_args()")}
    if path.endswith((".get_rank", ".get_node_local_rank")) or (path.startswith("os.") and given & _RANK_VARIABLES):
        return {RANK}
    is_chained = "()" in path and not path.startswith("argparse.")
    return {UNKNOWN if is_chained else Outside(f"{path}()")} | (given & {RANK, SIZE})


def _models(*paths: str) -> Callable[[Model], Model]:
    def register(model: Model) -> Model:
        _MODELS.update(dict.fromkeys(paths, model))
        return model

    return register


def _add_flag(run: Run, arguments: Arguments) -> None:
    spellings = [str(key_of(values)) for values in [*arguments.positional, arguments.named.get("dest")] if values]
    choices: Values = {each for each in run.unpacked(arguments.named.get("choices")) if not isinstance(each, Container)}
    for spelling in spellings:
        held = run.flags.setdefault(spelling.lstrip("-").replace("-", "_"), set())
        run.grow(held, (choices or {COMMAND_LINE}) | arguments.named.get("default"))


@_models("dict", "collections.OrderedDict")
def _dict(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    container = run.container(site, "dict")
    containers.merge(run, container, arguments.positional[0] if arguments.positional else arguments.rest, site)
    containers.merge(run, container, {arguments.named}, site)
    return {container}


@_models("collections.defaultdict")
def _defaultdict(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    items = run.call(arguments.get(0), arguments_of(site), site)
    run.give_away(arguments.get(1), path, site)
    return {run.container(site, "dict", items, tag=path)}


@_models(
    *("list", "tuple", "iter", "set", "frozenset", "sorted", "reversed", "collections.deque", "itertools.chain"),
    *("itertools.islice", "itertools.cycle", "filter"),
)
def _sequence(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    sources = arguments.everything() if path == "itertools.chain" else arguments.get(int(path == "filter"))
    items = containers.elements_of(run, sources, site, path)
    run.call(
        arguments.get(0) if path == "filter" else arguments.named.get("key") | {NONE}, arguments_of(site, items), site
    )
    return {run.container(site, "set" if path.endswith("set") else "list", items, tag=path)}


@_models("enumerate", "zip", "map")
def _columns(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    if arguments.rest or not arguments.positional:
        return _unknown(run, path, arguments, site)
    sources = {"enumerate": arguments.positional[:1], "zip": arguments.positional, "map": arguments.positional[1:]}
    columns = [containers.elements_of(run, values, site, path) for values in sources[path]]
    if path == "map":
        return {run.container(site, "list", run.call(arguments.get(0), arguments_of(site, *columns), site))}
    if path == "enumerate":
        return {containers.rows(run, site, {UNKNOWN}, *columns)}
    return {containers.rows(run, site, *columns)}


@_models("next")
def _next(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    return containers.elements_of(run, arguments.get(0), site, path) | arguments.get(1)


@_models("len", "any", "all", "sum")
def _reduce(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    lists = only(Container, arguments.everything())
    items: Values = set().union(*(containers.items_of(run, {each}, None, site, path) for each in lists))
    others = arguments.everything().difference(lists)
    run.give_away(others if path == "len" else others | items, path, site)
    return {UNKNOWN} | (items & {SIZE})


@_models("isinstance", "issubclass", "callable", "hasattr")
def _question(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    asked = [value for value in run.unpacked(arguments.get(1)) if not isinstance(value, Container)]
    subjects = [value for value in arguments.get(0) if not isinstance(value, Container)]
    run.note(Action.READ, subjects, f"__{path}__", site, arguments_of(site, set(asked)))
    run.note(Action.PASS, asked, path, site)
    return {UNKNOWN}


@_models("getattr")
def _getattr(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    found = set(arguments.get(2))
    for name in arguments.get(1):
        key = key_of({name})
        for owner in arguments.get(0):
            if key is None and isinstance(owner, Outside):
                found.add(Outside(f"{owner.path}.?") if name == COMMAND_LINE else UNKNOWN)
            else:
                found |= attributes.read(run, {owner}, key, site)
    return found


@_models("setattr")
def _setattr(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    attributes.write(run, arguments.get(0), key_of(arguments.get(1)), arguments.get(2), site)
    return {NONE}


@_models("type")
def _type(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    if len(arguments.positional) != 1:
        return _unknown(run, path, arguments, site)
    return attributes.read(run, {v for v in arguments.get(0) if not isinstance(v, Container)}, "__class__", site)


@_models("super")
def _super(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    frame = run.now.frame
    while frame.outer and not isinstance(frame.outer.node, ast.ClassDef):
        frame = frame.outer
    receivers = arguments.get(1)
    if isinstance(frame.node, syntax.Function) and frame.node.args.args and not receivers:
        receivers = frame.variables.get(frame.node.args.args[0], set())
    owners = arguments.get(0) or (frame.outer.result if frame.outer else set())
    return {Super(cls, receiver) for cls in only(Class, owners) for receiver in receivers} or {UNKNOWN}


@_models("locals", "globals", "eval", "exec", "vars")
def _reflection(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    frame = None if path == "vars" and arguments.positional else run.now.frame
    while frame:
        if path != "globals" or not frame.outer:
            run.give_away(set().union(*frame.variables.values()), path, site)
        frame = None if path in ("locals", "vars") else frame.outer
    return _unknown(run, path, arguments, site)


@_models("functools.partial")
def _partial(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    stored = Arguments(arguments.named, arguments.positional[1:], arguments.rest)
    partial = run.make((site, arguments.places), lambda: Partial(site, set(), stored))
    if not partial.callees:
        run.partials.append(partial)
    run.grow(partial.callees, arguments.get(0))
    partial.arguments = stored
    return {partial}


@_models("typing.cast")
def _cast(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    return arguments.get(1)


@_models("copy.deepcopy")
def _deepcopy(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    run.note(Action.PASS, arguments.get(0), path, site)
    return {modules.deep_copy(run, value, site, {}) for value in arguments.get(0)}


@_models("dataclasses.asdict")
def _asdict(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    sources = [each for each in only(Object, arguments.get(0)) if classes.declared_fields(each.cls)]
    if len(sources) < len(arguments.get(0)):
        return _unknown(run, path, arguments, site)
    container = run.container(site, "dict")
    for source in sources:
        for name in classes.declared_fields(source.cls):
            run.put(container, name, source.get(name))
            container.keywords[name] = {Keyword(name, site, None)}
    return {container}


@_models("dataclasses.field")
def _field(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    factories = arguments.named.get("default_factory") | {NONE}
    return arguments.named.get("default") | run.call(factories, arguments_of(site), site)


@_models("types.SimpleNamespace", "argparse.Namespace")
def _namespace(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    namespace = run.new_object(site, "")
    run.look_into(arguments.named, site)
    for key, values in arguments.named.fields.items():
        run.put(namespace, key, values)
    return {namespace}


@_models("collections.namedtuple")
def _namedtuple(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    given = syntax.argument(site, 1, "field_names") if isinstance(site, ast.Call) else None
    names = [getattr(each, "value", None) for each in getattr(given, "elts", [given])]
    if arguments.named.fields or not all(isinstance(name, str) for name in names):
        return _unknown(run, path, arguments, site)
    declared = " ".join(map(str, names)).replace(",", " ").split()
    return {run.make(site, lambda: Class(site, {}, [Outside(vocabulary.NAMED_TUPLE)], declared))}


@_models(
    *("torch.multiprocessing.spawn", "torch.multiprocessing.start_processes", "torch.multiprocessing.Process"),
    "multiprocessing.Process",
)
def _launch(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    packed = arguments.get(1, "args")
    count = max((len(each.fields) for each in only(Container, packed) if None not in each.fields), default=0)
    columns = [containers.items_of(run, packed, index, site) for index in range(count)]
    rest = set() if count else containers.elements_of(run, packed, site)
    named = Container(site, {None: containers.items_of(run, arguments.named.get("kwargs"), None, site)}, kind="dict")
    given = Arguments(named, columns if path.endswith("Process") else [{RANK}, *columns], rest)
    run.give_away(run.call(arguments.get(0, "fn") | arguments.named.get("target"), given, site), "return", site)
    return {UNKNOWN}


@_models("torch.nn.Parameter", "torch.nn.parameter.Parameter")
def _parameter(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    run.give_away(arguments.everything(), vocabulary.PARAMETER, site)
    return {run.new_object(site, vocabulary.PARAMETER)}


@_models(*vocabulary.MODULE_DRESSERS)
def _dress(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    run.give_away(arguments.everything(), path, site)
    return arguments.get(0, "module")


@_models(vocabulary.CHECKPOINT)
def _checkpoint(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    named = {key: held for key, held in arguments.named.fields.items() if key != "use_reentrant"}
    given = Arguments(Container(site, named, kind="dict"), arguments.positional[1:], arguments.rest)
    is_reentrant = arguments.named.get("use_reentrant") != {Const(False)}
    with run.within(contexts=(*run.now.contexts, Outside(path)) if is_reentrant else run.now.contexts):
        return run.call(arguments.get(0), given, site)


@_models(vocabulary.DDP, "torch.nn.parallel.distributed.DistributedDataParallel")
def _ddp(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Values:
    return {make_ddp(run, arguments, site)}


def make_ddp(run: Run, arguments: Arguments, site: ast.AST) -> Object:
    ddp = run.new_object(site, vocabulary.DDP)
    for module in arguments.get(0, "module"):
        # Another arm may shard the same module. The rules see it being passed here, and may rule that out.
        is_one_arm = any(condition.frame is run.now.frame for condition in run.now.conditions)
        run.put(ddp, "module", [modules.deep_copy(run, module, site, {}) if is_one_arm else module])
    run.look_into(arguments.named, site)
    run.give_away(arguments.everything(), vocabulary.DDP, site)
    return ddp


def make_optimizer(run: Run, path: str, arguments: Arguments, site: ast.AST) -> Object:
    optimizer = run.new_object(site, path)
    given = arguments.get(0, "params")
    groups: Values = set()
    for alternative in given:
        items = containers.elements_of(run, {alternative}, site, "list")
        groups |= {item for item in items if containers.is_dict(item)}
        if items - groups:
            group = run.container(site, "dict", tag=(optimizer, alternative))
            run.put(group, "params", [run.container(site, "list", items - groups, tag=group)])
            groups.add(group)
    for each in only(Container, groups):
        run.put(each, None, [UNKNOWN])  # The optimizer adds its settings.
    run.put(optimizer, "param_groups", [run.container(site, "list", groups, tag=(optimizer, "groups"))])
    run.look_into(arguments.named, site)
    settings = {value for value in arguments.everything() - given if not isinstance(bare(value), Class)}
    run.give_away(settings, path, site)
    run.note(Action.CALL, [optimizer], "__init__", site, arguments)
    return optimizer
