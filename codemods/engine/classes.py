"""The project's classes and their instances."""

import ast
import dataclasses

from codemods.engine import vocabulary
from codemods.engine.run import Run
from codemods.engine.values import Arguments, Class, Function, Object, Outside, Value, Values, arguments_of, only

_EMPTY_BASES = {"object", "abc.ABC", "typing.Generic", "typing.Protocol"}
UNKNOWN_BASE = "?"


def lineage(cls: Class) -> list[Class]:
    """The class and its bases in the project, nearest first. A shared base comes after all that extend it."""
    found = [cls]
    for base in only(Class, cls.bases):
        inherited = lineage(base)
        found = [each for each in found if each not in inherited] + inherited
    return found


def outside_bases(cls: Class) -> list[str]:
    found = []
    for each in lineage(cls):
        for base in each.bases:
            if not isinstance(base, Class | Outside):
                found.append(UNKNOWN_BASE)
            elif isinstance(base, Outside) and base.path not in _EMPTY_BASES:
                found.append(base.path)
    return found


def defined(cls: Class | None, name: str, after: Class | None = None) -> Values:
    classes = lineage(cls) if cls else []
    if after in classes:
        classes = classes[classes.index(after) + 1 :]
    for each in classes:
        if name in each.fields:
            return each.fields[name]
    return set()


def bound(members: Values, receiver: Value) -> Values:
    """The members of a class, as an instance of it or the class itself gives them."""
    found: Values = set()
    for member in members:
        if not isinstance(member, Function) or member.receiver or "staticmethod" in member.decorators:
            found.add(member)
        elif "classmethod" in member.decorators:
            found.add(dataclasses.replace(member, receiver=receiver.cls if isinstance(receiver, Object) else receiver))
        else:
            found.add(member if isinstance(receiver, Class) else dataclasses.replace(member, receiver=receiver))
    return found


def declared_fields(cls: Class | None) -> list[str]:
    names = [name for each in reversed(lineage(cls)) for name in each.declared] if cls else []
    return list(dict.fromkeys(names))


def construct(run: Run, cls: Class, arguments: Arguments, site: ast.AST) -> Object:
    bases = outside_bases(cls)
    # One base that is not understood makes the whole object so.
    path = next((base for base in bases if not vocabulary.is_module_class(base)), bases[0] if bases else "")
    instance = run.new_object(site, vocabulary.SCHEDULER if vocabulary.is_scheduler(path) else path, cls)
    if instance not in run.instances.setdefault(cls, []):
        run.instances[cls].append(instance)
    names = declared_fields(cls)
    if defined(cls, "__init__") or not names:
        run.call_method({instance}, "__init__", arguments, site)
        return instance
    run.look_into(arguments.named, site)
    for index, name in enumerate(names):
        is_given = index < len(arguments.positional) or name in arguments.named.fields.keys() - arguments.named.optional
        run.put(instance, name, arguments.get(index, name))
        if not is_given:
            run.put(instance, name, defined(cls, name))
    run.call(bound(defined(cls, "__post_init__"), instance), arguments_of(site), site)
    return instance


def is_open(value: Value) -> bool:
    """Whether an object has a base whose methods could do anything with its fields."""
    if not isinstance(value, Object) or not value.cls or not value.path:
        return False
    return not vocabulary.is_module_class(value.path) and value.path not in (
        vocabulary.NAMED_TUPLE,
        vocabulary.SCHEDULER,
    )
