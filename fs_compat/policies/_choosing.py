"""The ways to choose modules."""

import difflib
import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from fs_compat.policies._policy import Policy, PolicyError
from fs_compat.policies._tree import ModuleTree, enclosing

_Class = type[nn.Module] | str
_Pattern = str | re.Pattern[str]
_DEFAULT_SIZE = 1_000_000


def by_class(*classes: _Class | Iterable[_Class]) -> Policy:
    """Instances of these classes or their subclasses. A string is a class's name, with or without its module."""
    return _ByClass(_flatten("by_class", classes, (type, str), "classes or their names"))


def by_name(*patterns: _Pattern | Iterable[_Pattern]) -> Policy:
    """Modules whose whole name in `named_modules()` matches one of these regular expressions."""
    return _ByName(_flatten("by_name", patterns, (re.Pattern, str), "regular expressions"))


def by_size(min_params: int) -> Policy:
    """Modules that hold at least this many parameters, not counting those of the units inside them."""
    return _BySize(min_params)


def any_of(*policies: Policy | Iterable[Policy]) -> Policy:
    """What any of these chooses. Sizes are counted once classes and names have had their pick."""
    return _AnyOf(_flatten("any_of", policies, (Policy,), "policies of fs_compat.policies"))


def default_policy(min_params: int = _DEFAULT_SIZE) -> Policy:
    """The classes in Hugging Face's `_no_split_modules`. Where a model has none, modules of at least `min_params`."""
    return _Default(min_params)


def _flatten(function: str, arguments: Iterable[Any], kinds: tuple[type, ...], what: str) -> list[Any]:
    items: list[Any] = []
    for argument in arguments:
        is_many = isinstance(argument, Iterable) and not isinstance(argument, (*kinds, nn.Module))
        if is_many:
            items += sorted(argument, key=str)  # A set's order would differ between ranks.
        else:
            items.append(argument)
    for item in items:
        if not isinstance(item, kinds):
            raise TypeError(f"{function} takes {what}, not an instance of {type(item).__name__}")
    if not items:
        raise PolicyError(f"{function} needs at least one of the {what} to choose by")
    return items


def _is_instance(module: nn.Module, wanted: _Class) -> bool:
    if isinstance(wanted, type):
        return isinstance(module, wanted)
    return any(wanted in (cls.__name__, f"{cls.__module__}.{cls.__qualname__}") for cls in type(module).__mro__)


def _nearest(wanted: str, choices: Iterable[str]) -> str:
    """What could have been meant, for an error."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(wanted.lower(), by_lower_case, n=3, cutoff=0)
    if not matches:
        return "It has no submodules"
    return "Nearest: " + ", ".join(by_lower_case[match] for match in matches)


def _require_one_that_is_called(tree: ModuleTree, found: list[str], complaint: str) -> None:
    if all(name and tree.why_never_called(name) for name in found):
        raise PolicyError(f"{complaint} that can be wrapped. {tree.why_never_called(found[0])}")


class _ByClass(Policy):
    def __init__(self, classes: list[_Class]) -> None:
        self._classes = classes

    def _choose(self, tree: ModuleTree, taken: Collection[str]) -> set[str]:
        chosen: set[str] = set()
        for wanted in self._classes:
            label = wanted if isinstance(wanted, str) else wanted.__name__
            found = [name for name, module in tree.modules.items() if _is_instance(module, wanted)]
            complaint = f"the model has no module of class {label}"
            if not found:
                present = [type(module).__name__ for name, module in tree.modules.items() if name]
                raise PolicyError(f"{complaint}. {_nearest(label, present)}")
            _require_one_that_is_called(tree, found, complaint)
            chosen.update(found)
        return chosen

    def __repr__(self) -> str:
        return f"by_class({', '.join(map(_as_code, self._classes))})"


class _ByName(Policy):
    def __init__(self, patterns: list[_Pattern]) -> None:
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise PolicyError(f"{error.pattern!r} is not a regular expression: {error}") from None

    def _choose(self, tree: ModuleTree, taken: Collection[str]) -> set[str]:
        chosen: set[str] = set()
        names = list(tree.modules)[1:]  # Without the root.
        for pattern in self._patterns:
            found = list(filter(pattern.fullmatch, names))
            complaint = f"{_literal(pattern.pattern)} matches no module's whole name"
            if not found:
                # People often match just the end of a name, so those that hold the pattern are the likeliest.
                likely = list(filter(pattern.search, names)) or names
                example = pattern.pattern.replace(r"\d+", "0").replace("\\", "")
                raise PolicyError(f"{complaint}. {_nearest(example, likely)}")
            _require_one_that_is_called(tree, found, complaint)
            chosen.update(found)
        return chosen

    def __repr__(self) -> str:
        return f"by_name({', '.join(map(_as_code, self._patterns))})"


class _BySize(Policy):
    def __init__(self, min_params: int) -> None:
        if isinstance(min_params, bool) or not isinstance(min_params, int | float):
            raise TypeError(f"min_params is a number of parameters, not {min_params!r}")
        if not 1 <= min_params < float("inf"):
            raise PolicyError(f"min_params must be at least 1, not {min_params}")
        self._min_params = int(min_params)

    def _choose(self, tree: ModuleTree, taken: Collection[str]) -> set[str]:
        return self._choose_within(tree, "", taken, whole=())

    def _choose_within(self, tree: ModuleTree, top: str, taken: Collection[str], whole: Collection[str]) -> set[str]:
        chosen: set[str] = set()

        def left_over(name: str) -> int:
            """The parameters in the module that no unit has taken."""
            left = tree.sizes[name]
            if name not in whole:
                for child in tree.children[name]:
                    left -= tree.sizes[child] - left_over(child)
            if (left >= self._min_params or name in taken) and not tree.why_no_unit(name):
                chosen.add(name)
                return 0
            return left

        left_over(top)
        return chosen

    def __repr__(self) -> str:
        return f"by_size({self._min_params:_})"


class _Default(_BySize):
    def _choose(self, tree: ModuleTree, taken: Collection[str]) -> set[str]:
        models = [name for name, module in tree.modules.items() if not name or hasattr(module, "_no_split_modules")]
        listed = set()
        for model in models:
            listed |= _not_to_be_split(tree, model)
        # What is not to be split has no units inside it, though some models list a block and its parts.
        chosen = {name for name in listed if listed.isdisjoint(enclosing(name))}
        for model in models:
            if chosen.isdisjoint([*tree.children_first(model), *enclosing(model)]):
                chosen |= self._choose_within(tree, model, taken, whole=self._repeated_blocks(tree))
        return chosen

    def _repeated_blocks(self, tree: ModuleTree) -> set[str]:
        """Size alone would make a unit of each large layer of a block. A stage of large blocks is no block itself."""
        blocks: set[str] = set()
        for name, module in tree.modules.items():
            if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
                blocks |= _repeated_entries(tree, name)
        stages: set[str] = set()
        for name in blocks:
            # Ranks call different experts, and would wait for each other's gathers.
            if tree.sizes[name] >= self._min_params and "expert" not in name.lower():
                stages.update(enclosing(name))
        return blocks - stages

    def __repr__(self) -> str:
        if self._min_params == _DEFAULT_SIZE:
            return "default_policy()"
        return f"default_policy({self._min_params:_})"


def _not_to_be_split(tree: ModuleTree, model: str) -> set[str]:
    """The modules in `model` whose classes it lists."""
    names = set()
    for wanted in getattr(tree.modules[model], "_no_split_modules", None) or ():
        for name in tree.children_first(model):
            if name and _is_instance(tree.modules[name], wanted) and not tree.why_never_called(name):
                names.add(name)
    return names


def _repeated_entries(tree: ModuleTree, container: str) -> set[str]:
    """Those that have modules of their own, could be units, and share their class with another such."""
    by_class: dict[type, list[str]] = {}
    for entry in tree.children[container]:
        if tree.children[entry] and not tree.why_no_unit(entry):
            by_class.setdefault(type(tree.modules[entry]), []).append(entry)
    repeated: set[str] = set()
    for entries in by_class.values():
        if len(entries) > 1:
            repeated.update(entries)
    return repeated


class _AnyOf(Policy):
    def __init__(self, policies: list[Policy]) -> None:
        self._policies = policies

    def _choose(self, tree: ModuleTree, taken: Collection[str]) -> set[str]:
        chosen: set[str] = set()
        for policy in sorted(self._policies, key=_turn_of):
            chosen |= policy._choose(tree, {*taken, *chosen})
        return chosen

    def __repr__(self) -> str:
        return f"any_of({', '.join(map(repr, self._policies))})"


def _turn_of(policy: Policy) -> int:
    """Sizes come last, since they count only what the others have left."""
    turns: dict[type, int] = {_Default: 1, _BySize: 2}
    return turns.get(type(policy), 0)


def _as_code(argument: _Class | re.Pattern[str]) -> str:
    if isinstance(argument, type):
        return argument.__name__
    if isinstance(argument, str):
        return _literal(argument)
    if argument.flags == re.UNICODE:  # The default.
        return _literal(argument.pattern)
    return repr(argument)


def _literal(text: str) -> str:
    if text.isprintable() and '"' not in text and not text.endswith("\\"):
        return f'r"{text}"' if "\\" in text else f'"{text}"'
    return repr(text)
