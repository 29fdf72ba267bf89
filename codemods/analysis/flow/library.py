"""What a call gives: for builtins, containers, torch's modules, fairscale's wrappers and the project's code."""

import ast
import dataclasses

from codemods.analysis import syntax
from codemods.analysis.flow import vocabulary
from codemods.analysis.flow.calls import Calls, anything
from codemods.analysis.flow.heap import Key
from codemods.analysis.flow.objects import part_of
from codemods.analysis.flow.values import (
    ACTIVATION,
    PLAIN,
    UNKNOWN,
    Arguments,
    Box,
    Checkpointed,
    Class,
    Const,
    External,
    Func,
    Instance,
    Legacy,
    Made,
    Method,
    Param,
    Part,
    Partial,
    Result,
    Sharded,
    Super,
    Value,
    Values,
    core,
    layers,
    only,
)  # fmt: skip

FSDP = "FullyShardedDataParallel"
SHARDING_CALLS = (FSDP, "wrap", "auto_wrap")
DICTS = {"dict", "collections.OrderedDict", "collections.defaultdict"}
_SEQUENCES = {"list", "tuple", "sorted", "reversed", "iter", "set", "frozenset", "itertools.chain", "itertools.islice"}
_PLAIN = {"int", "float", "bool", "str", "len", "isinstance", "hasattr", "repr", "round", "range"}
_LAUNCHERS = {"spawn": 1, "start_processes": 1, "Process": 0, "Thread": 0}  # -> arguments that they add in front
# Calls that only move their arguments about, in a way that the analysis follows.
FOLLOWED = {
    *(DICTS | _SEQUENCES | _PLAIN),
    *("enumerate", "zip", "next", "filter", "map", "super", "functools.partial", "typing.cast"),
    "types.SimpleNamespace",
}


def is_launcher(path: str) -> bool:
    return path.rpartition(".")[2] in _LAUNCHERS and ("multiprocessing" in path or path.startswith("threading."))


def key_of(values: Values) -> Key:
    (value, *others) = values or {UNKNOWN}
    return value.value if not others and isinstance(value, Const) and isinstance(value.value, str) else None


class Library(Calls):
    def __init__(self) -> None:
        super().__init__()
        self.arguments: dict[ast.Call, Arguments] = {}
        self._active: set[Value] = set()

    def call_all(self, callees: Values, arguments: Arguments, site: ast.Call) -> Values:
        found: Values = set()
        for callee in callees - self._active:  # A container may hold itself, as far as the analysis can tell.
            self._active.add(callee)
            found |= self._call(callee, arguments, site)
            self._active.discard(callee)
        return found

    def _call(self, callee: Value, arguments: Arguments, site: ast.Call) -> Values:
        if isinstance(callee, Func):
            return self.run(callee, arguments, site)
        if isinstance(callee, Class):
            return {self.construct(callee.node, arguments, site)}
        if isinstance(callee, Partial):
            self.read(callee)
            stored = self.arguments[callee.site]
            positional, named = stored.positional[1:] + arguments.positional, stored.named | arguments.named
            merged = Arguments(positional, named, arguments.more_positional, stored.more_named | arguments.more_named)
            return self.call_all(stored.get(0), merged, site)
        if isinstance(callee, Legacy):
            return self._call_legacy(callee.name, arguments, site)
        if isinstance(callee, Method):
            return self._call_method(callee.receiver, callee.name, arguments, site)
        if isinstance(callee, External):
            return self._call_external(callee.path, arguments, site)
        inner = core(callee)
        if isinstance(inner, Instance) and self.defined(inner.cls, "__call__"):
            return self.run_method(inner, "__call__", arguments, site)
        if isinstance(inner, Instance) and self.defined(inner.cls, "forward"):
            return self.run_method(inner, "forward", arguments, site) | {ACTIVATION}
        if isinstance(inner, Made) and vocabulary.is_parallel_wrapper(inner.path):
            return self.call_all(self.items(inner), arguments, site)
        if self.is_module(callee):
            return self._call_container(inner, arguments, site)
        return set() if isinstance(callee, Const) else self._call_unknown(arguments, site, callee)

    def _call_container(self, module: Value, arguments: Arguments, site: ast.Call) -> Values:
        if not isinstance(module, Part):
            self.call_all(self.items(module), Arguments([arguments.get(0) | {ACTIVATION}]), site)
        return {ACTIVATION}

    def _call_unknown(self, arguments: Arguments, site: ast.Call, callee: Value = UNKNOWN) -> Values:
        given = set(self.unboxed(arguments.everything()))
        for function in only(Func, given):
            self.pass_out(function, site)
        for partial in only(Partial, given):
            self.call_all({partial}, anything(), site)
        carries = ACTIVATION in given | {callee} and syntax.last_name(site.func) not in vocabulary.WITHOUT_GRADIENT
        return {ACTIVATION if carries else UNKNOWN}

    def _call_legacy(self, name: str, arguments: Arguments, site: ast.Call) -> Values:
        if name not in (*SHARDING_CALLS, "checkpoint_wrapper"):
            return {Made(f"fairscale.{name}", (site,))}
        modules = arguments.get(0, "module") - {Const(None)}
        kind = Checkpointed if name == "checkpoint_wrapper" else Sharded
        self.write(("wraps", site), modules)
        wrapped: Values = {m if any(layer.site is site for layer in layers(m)) else kind(site, m) for m in modules}
        if name == "auto_wrap":
            for module in modules:
                self.adopt(module, {Sharded(site, part_of(module))})
            return modules | wrapped
        in_context = any(isinstance(above, ast.With) and self.enables_wrap(above) for _, above in syntax.steps_up(site))
        return wrapped | modules if name == "wrap" and not in_context else wrapped

    def enables_wrap(self, statement: ast.With) -> bool:
        """Whether the statement is sure to enter `enable_wrap`."""
        entered = (self.read(("entered", item)) for item in statement.items)
        return any(each and all(getattr(v, "path", "") == "fairscale.enable_wrap" for v in each) for each in entered)

    def _call_external(self, path: str, arguments: Arguments, site: ast.Call) -> Values:
        first = arguments.get(0)
        if path in DICTS or path == "types.SimpleNamespace":
            box = Box(site, "dict")
            self.update(box if path in DICTS else site, arguments)
            return {box if path in DICTS else Made(path, (site,))}
        if path in _SEQUENCES or path == "filter":
            sources = arguments.everything() if path.endswith("chain") else arguments.get(int(path == "filter"))
            if path == "filter":
                self.call_all(first, Arguments([self.elements(sources)]), site)
            return {self.box(site, self.elements(sources), "set" if path.endswith("set") else "list")}
        if path in ("enumerate", "zip"):
            columns = [self.elements(values) for values in arguments.positional]
            return {self.pairs(site, *([{PLAIN}, *columns[:1]] if path == "enumerate" else columns))}
        if path == "map":
            columns = [self.elements(values) for values in arguments.positional[1:]]
            return {self.box(site, self.call_all(first, Arguments(columns), site))}
        if path == "next":
            return self.elements(first)
        if path == "typing.cast":
            return arguments.get(1)
        if path in _PLAIN:
            return {PLAIN}
        if path == "functools.partial":
            self.write(Partial(site), arguments.everything())
            return {Partial(site)}
        if path == "super":
            return self._super(site)
        if path in ("getattr", "setattr"):
            return self._computed_attribute(path, arguments, site)
        if path in ("copy.deepcopy", "copy.copy"):
            return {self._copy(value, site) for value in first}
        if path in ("dataclasses.asdict", "vars"):
            return self._as_dict(first, site)
        if is_launcher(path):
            columns = self.columns(only(Box, arguments.get(1, "args")))
            columns[:0] = [{PLAIN}] * _LAUNCHERS[path.rpartition(".")[2]]
            self.call_all(first | arguments.named.get("target", set()), Arguments(columns), site)
            return {UNKNOWN}
        return self._make(path, arguments, site)

    def _make(self, path: str, arguments: Arguments, site: ast.Call) -> Values:
        made, name = Made(path, (site,)), path.rpartition(".")[2]
        if path.startswith("torch.optim."):
            self.write(("parameters", site), only(Param, self.unboxed(arguments.get(0, "params"))))
        if vocabulary.is_parallel_wrapper(path) or vocabulary.torch_layer(path) in vocabulary.MODULE_CONTAINERS:
            given = arguments.get(0, "module") if vocabulary.is_parallel_wrapper(path) else arguments.everything()
            self.adopt(made, given)
            for box in only(Box, given):
                for key in (key for key in self.keys(box) if isinstance(key, str)):
                    self.put(site, key, self.read((box, key)))
        elif self.is_module(made):
            self.adopt(made, {value for value in self.unboxed(arguments.everything()) if self.is_module(value)})
        elif name == "convert_sync_batchnorm":
            return arguments.get(0)
        elif self._call_unknown(arguments, site) == {ACTIVATION} and not name[:1].isupper():
            return {ACTIVATION}
        return {made}

    def columns(self, boxes: list[Box]) -> list[Values]:
        """The items of tuples, by position."""
        count = max((key + 1 for box in boxes for key in self.keys(box) if isinstance(key, int)), default=0)
        return [set().union(*(self.get(box, index) for box in boxes)) for index in range(count)]

    def update(self, target: Box | ast.AST, arguments: Arguments) -> None:
        for source in arguments.get(0):
            if isinstance(source, Box) and source.kind == "dict":
                for key in self.keys(source):
                    self.put(target, key, self.read((source, key)))
            else:
                self.put(target, None, set().union(*(self.items(pair, 1) for pair in self.elements({source}))))
        for name, values in arguments.named.items():
            self.put(target, name, values)
        if arguments.more_named:
            self.put(target, None, arguments.more_named)

    def _super(self, site: ast.Call) -> Values:
        method = syntax.function_of(site)
        cls = syntax.parent(method)
        if not isinstance(cls, ast.ClassDef) or not isinstance(method, ast.FunctionDef) or not method.args.args:
            return {UNKNOWN}
        return {Super(cls, v) if isinstance(v, Instance) else UNKNOWN for v in self.read(method.args.args[0])}

    def _computed_attribute(self, path: str, arguments: Arguments, site: ast.Call) -> Values:
        names, found = arguments.get(1), set(arguments.get(2)) if path == "getattr" else set()
        for owner in arguments.get(0):
            for name in (key_of({value}) for value in names):
                if path == "setattr":
                    self.put(self.store_of(owner), name, arguments.get(2))
                elif isinstance(name, str):
                    found |= self.read_attribute(owner, name, site)
                else:
                    found |= {part_of(owner)} if self.is_module(owner) else self.any_field(owner)
        return found

    def _copy(self, value: Value, site: ast.Call) -> Value:
        inner = core(value)
        if isinstance(inner, Instance | Made) and self.is_module(inner) and site not in inner.trail:
            return dataclasses.replace(inner, trail=(inner.trail[0], site))
        return value

    def _as_dict(self, values: Values, site: ast.Call) -> Values:
        instances = [instance for instance in only(Instance, values) if self.dataclass_fields(instance.cls)]
        for instance in instances:
            for name in self.dataclass_fields(instance.cls):
                self.put(Box(site, "dict"), name, self.attribute(instance, name, site))
        return {Box(site, "dict") if value in instances else UNKNOWN for value in values}

    def _call_method(self, receiver: Value, name: str, arguments: Arguments, site: ast.Call) -> Values:
        if isinstance(receiver, Box):
            return self._call_box_method(receiver, name, arguments, site)
        owner = receiver.receiver if isinstance(receiver, Super) else receiver
        is_wrapper = isinstance(owner, Made) and vocabulary.is_parallel_wrapper(owner.path)
        if name in vocabulary.TRACKED_RESULTS:
            return {Result(name, site)}
        if name == "add_param_group" and isinstance(owner, Made):
            self.write(("parameters", owner.trail[0]), only(Param, self.unboxed(arguments.everything())))
        if not self.is_module(owner) and not is_wrapper:
            if name in vocabulary.RETURN_SELF and isinstance(owner, Made):
                return {owner}
            return self._call_unknown(arguments, site)
        if name == "forward":
            return self._call_container(owner, arguments, site)
        if name == "apply":
            self.call_all(arguments.get(0, "fn"), Arguments([{part_of(owner)}]), site)
        if name in vocabulary.RETURN_SELF:
            return {owner}
        if name in vocabulary.PARAMETER_METHODS or name in vocabulary.SUBMODULE_METHODS:
            item: Value = Param(owner, site) if name in vocabulary.PARAMETER_METHODS else part_of(owner)
            if name.startswith("get_"):
                return {item}
            return {self.pairs(site, {PLAIN}, {item}) if name.startswith("named_") else self.box(site, [item])}
        if name in ("add_module", "register_module", "register_parameter", "register_buffer", "set_submodule"):
            self.put(self.store_of(owner), key_of(arguments.get(0, "name")), arguments.get(1, "module") or {UNKNOWN})
        elif name in ("append", "extend", "insert", "update", "__init__"):
            self.adopt(owner, {v for v in self.unboxed(arguments.everything()) if self._may_be_module(v, owner)})
        elif name in ("values", "items"):
            items = self.items(owner)
            return {self.box(site, items) if name == "values" else self.pairs(site, {PLAIN}, items)}
        else:
            return self._call_unknown(arguments, site)
        return {owner}

    def _may_be_module(self, value: Value, owner: Value) -> bool:
        bases = self.outside_bases(owner.cls) if isinstance(owner, Instance) else None
        holds_modules = bases is None or any(vocabulary.torch_layer(b) in vocabulary.MODULE_CONTAINERS for b in bases)
        return holds_modules or self.is_module(value)

    def _call_box_method(self, box: Box, name: str, arguments: Arguments, site: ast.Call) -> Values:
        if name in ("append", "add", "insert", "setdefault"):
            key = key_of(arguments.get(0)) if name == "setdefault" else None
            self.put(box, key, arguments.get(int(name in ("insert", "setdefault"))))
        elif name == "extend" or (name == "update" and box.kind != "dict"):
            self.put(box, None, self.elements(arguments.get(0)))
        elif name == "update":
            self.update(box, arguments)
        elif name == "copy":
            return {box}
        elif name in ("values", "items"):
            return {self.box(site, self.get(box)) if name == "values" else self.pairs(site, {PLAIN}, self.get(box))}
        if name in ("get", "pop", "setdefault"):
            return self.get(box, key_of(arguments.get(0))) | (arguments.get(1) or {Const(None)})
        return {PLAIN}
