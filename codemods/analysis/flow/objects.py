"""Classes, fields and items: what an attribute or a subscript of a value gives."""

import ast
from collections.abc import Hashable, Iterator

from codemods.analysis import syntax
from codemods.analysis.flow import vocabulary
from codemods.analysis.flow.heap import Heap, Key
from codemods.analysis.flow.values import (
    ACTIVATION,
    PLAIN,
    UNKNOWN,
    Box,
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
    Super,
    Value,
    Values,
    Wrapped,
    core,
    is_sharded,
    only,
)  # fmt: skip

_HARMLESS_BASES = ("object", "abc.", "typing.", "torch.nn.", "torch.autograd.", "torch.optim.lr_scheduler.", "enum.")


def decorators(node: ast.AST) -> set[str]:
    listed: list[ast.expr] = getattr(node, "decorator_list", [])
    return {syntax.last_name(item.func if isinstance(item, ast.Call) else item) for item in listed}


class Objects(Heap):
    def lineage(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """The class and its bases in the project, nearest first."""
        found = [cls]
        for each in found:
            found += [base.node for base in only(Class, self.read(("bases", each))) if base.node not in found]
        return found

    def outside_bases(self, cls: ast.ClassDef) -> set[str]:
        bases = (base for each in self.lineage(cls) for base in self.read(("bases", each)))
        return {base.path if isinstance(base, External) else "?" for base in bases if not isinstance(base, Class)}

    def foreign_bases(self, cls: ast.ClassDef) -> set[str]:
        """Bases whose methods could do anything with the object."""
        return {base for base in self.outside_bases(cls) if not base.startswith(_HARMLESS_BASES)}

    def is_module(self, value: Value) -> bool:
        if isinstance(value, Instance):
            derived = any(vocabulary.torch_layer(base) for base in self.outside_bases(value.cls))
            return derived or bool(self.foreign_bases(value.cls) and self.defined(value.cls, "forward"))
        if isinstance(value, Made):
            return vocabulary.is_known_module(value.path) or value.path.startswith("torchvision.models.")
        return isinstance(value, Wrapped | Part)

    def defined(self, cls: ast.ClassDef, name: str, after: ast.ClassDef | None = None) -> Values:
        lineage = self.lineage(cls)
        for each in lineage[lineage.index(after) + 1 :] if after in lineage else lineage:
            if bindings := syntax.inner_scope(each).bindings.get(name):
                return set().union(*(self.read(binding.node) for binding in bindings))
        return set()

    def dataclass_fields(self, cls: ast.ClassDef) -> list[str]:
        if "dataclass" not in decorators(cls) and "typing.NamedTuple" not in self.outside_bases(cls):
            return []
        body = (item for each in reversed(self.lineage(cls)) for item in each.body)
        return list(dict.fromkeys(syntax.last_name(item.target) for item in body if isinstance(item, ast.AnnAssign)))

    @staticmethod
    def store_of(value: Value) -> Hashable:
        """Where an object's fields are kept. All instances of a class share theirs; key None holds a module's items."""
        value = core(value)
        if isinstance(value, Part):
            return Objects.store_of(value.owner)
        return value.cls if isinstance(value, Instance) else value.trail[0] if isinstance(value, Made) else value

    def field(self, value: Value, name: str) -> Values:
        return self.read((self.store_of(value), name))

    def attribute(self, value: Value, name: str, node: ast.AST) -> Values:
        if isinstance(value, External):
            return {External(f"{value.path}.{name}") if value.path.count(".") < 8 else UNKNOWN}
        if isinstance(value, Class):
            found = self.defined(value.node, name) | self.field(Instance(value.node, ()), name)
            return {self._bind(member, value) for member in found} or {UNKNOWN}
        if isinstance(value, Super):
            inherited = self.defined(value.receiver.cls, name, after=value.cls)
            return {self._bind(member, value.receiver) for member in inherited} or {Method(value, name)}
        if isinstance(value, Box):
            return {Method(value, name)}
        if isinstance(value, Param):
            return {value if name in ("data", "grad") else PLAIN if name in vocabulary.WITHOUT_GRADIENT else UNKNOWN}
        if value is ACTIVATION:
            return {UNKNOWN if name in vocabulary.WITHOUT_GRADIENT else ACTIVATION}
        if isinstance(value, Instance | Made | Wrapped | Part):
            return self._attribute_of_object(value, name, node)
        return {UNKNOWN}

    def _attribute_of_object(self, value: Value, name: str, node: ast.AST) -> Values:
        inner = core(value)
        if name == "module" and is_sharded(value):
            return {inner}
        if isinstance(inner, Made) and vocabulary.is_parallel_wrapper(inner.path) and name in ("module", "_orig_mod"):
            return self.items(inner)
        if isinstance(inner, Instance):
            if name == "__class__":
                return {Class(inner.cls)}
            if name == "__dict__":
                return {self.box(node, self.any_field(inner), "dict")}
            found = self.field(inner, name) | {self._bind(member, inner) for member in self.defined(inner.cls, name)}
            if found or self._declares(inner.cls, name):
                return found
        elif isinstance(inner, Made) and (found := self.field(inner, name)):
            return found
        elif isinstance(inner, Made) and name == "param_groups":
            group = Box(node, "dict")
            self.put(group, "params", [self.box(inner.trail[0], self.parameters_of(inner))])
            return {self.box(node, [group])}
        is_called = syntax.call_of(node) is not None
        if not self.is_module(value):
            return {Method(value, name) if is_called else UNKNOWN}
        if name == "training":
            return {PLAIN}
        if isinstance(inner, Instance) and (found := self.read((inner.cls, None))) and not is_called:
            return found | {UNKNOWN}  # Set under a computed name.
        if is_called or name == "no_sync":
            return {Method(value, name)}
        if vocabulary.PARAMETER_NAMES.fullmatch(name):
            return {Param(value, node)}
        if isinstance(inner, Instance):
            return {UNKNOWN}
        return {part_of(value)} if vocabulary.SUBMODULE_NAMES.fullmatch(name) else {UNKNOWN, part_of(value)}

    def parameters_of(self, optimizer: Made) -> list[Param]:
        return only(Param, self.read(("parameters", optimizer.trail[0])))

    def _declares(self, cls: ast.ClassDef, name: str) -> bool:
        """Whether the class sets the attribute, although no value may have reached it yet."""
        for each in self.lineage(cls):
            if "_stored" not in vars(each):
                stores = (n for n in ast.walk(each) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
                own = {node.attr for node in stores if syntax.dotted(node.value) == "self"}
                vars(each)["_stored"] = own | set(syntax.inner_scope(each).bindings)
            if name in vars(each)["_stored"]:
                return True
        return False

    @staticmethod
    def _bind(member: Value, receiver: Instance | Class) -> Value:
        if not isinstance(member, Func) or member.receiver or "staticmethod" in (marks := decorators(member.node)):
            return member
        if "classmethod" in marks:
            return Func(member.node, Class(receiver.cls) if isinstance(receiver, Instance) else receiver)
        return Func(member.node, receiver) if isinstance(receiver, Instance) else member

    def items(self, value: Value, key: Key = None) -> Values:
        """What a subscript gives."""
        if isinstance(value, Box):
            return self.get(value, key)
        inner = core(value)
        if isinstance(inner, Part):
            return {inner}
        if self.is_module(value) or (isinstance(inner, Made) and vocabulary.is_parallel_wrapper(inner.path)):
            return self.read((self.store_of(value), None)) if isinstance(inner, Instance | Made) else {UNKNOWN}
        if isinstance(value, External) and vocabulary.is_known_module(value.path):
            return {value}  # A table of activation functions.
        return {value} if value is ACTIVATION or isinstance(value, Param) else self.any_field(value)

    def any_field(self, value: Value) -> Values:
        """What an object may give when it is unpacked, indexed or asked for a computed name."""
        if not isinstance(value, Instance | Made):
            return {UNKNOWN}
        held = self.unboxed(self.get(self.store_of(value)))
        return {UNKNOWN, *(each for each in held if isinstance(each, Instance | Made | Wrapped | Part | Param))}

    def elements(self, values: Values) -> Values:
        """What a loop gives."""
        found: Values = set()
        for value in values - {Const(None)}:
            found |= {PLAIN} if isinstance(value, Box) and value.kind == "dict" else self.items(value)
        return found

    def unboxed(self, values: Values) -> Iterator[Value]:
        """The values, and all that their containers hold."""
        found, seen = list(values), set(values)
        for value in found:
            yield value
            if isinstance(value, Box):
                found += (fresh := self.get(value) - seen)
                seen |= fresh

    def adopt(self, parent: Value, children: Values) -> None:
        """Add modules to one under names that are not known."""
        modules = (v for v in self.unboxed(children) if not isinstance(v, Box | Const | Legacy) and v is not PLAIN)
        self.put(self.store_of(parent), None, modules)


def part_of(value: Value) -> Part:
    inner = core(value)
    return inner if isinstance(inner, Part) else Part(value)
