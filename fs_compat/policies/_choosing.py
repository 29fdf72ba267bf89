"""The ways to choose modules."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from fs_compat.policies._policy import Policy, PolicyError
from fs_compat.policies._tree import Tree, enclosing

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
        items += sorted(argument, key=str) if is_many else [argument]
    if wrong := [item for item in items if not isinstance(item, kinds)]:
        raise TypeError(f"{function} takes {what}, not an instance of {type(wrong[0]).__name__}")
    if not items:
        raise PolicyError(f"{function} needs at least one of the {what} to choose by")
    return items


def _is_instance(module: nn.Module, wanted: _Class) -> bool:
    if isinstance(wanted, type):
        return isinstance(module, wanted)
    return any(wanted in (cls.__name__, f"{cls.__module__}.{cls.__qualname__}") for cls in type(module).__mro__)


def _require_match(tree: Tree, found: list[str], complaint: str, near: str, choices: Mapping[str, str]) -> list[str]:
    """`choices` maps what could have been meant to the way it is written."""
    if not found:
        lowered = {choice.lower(): written for choice, written in choices.items()}
        nearest = [lowered[choice] for choice in difflib.get_close_matches(near.lower(), lowered, n=3, cutoff=0)]
        raise PolicyError(f"{complaint}. " + (f"Nearest: {', '.join(nearest)}" if nearest else "It has no submodules"))
    if all(name and tree.why_never_called(name) for name in found):
        raise PolicyError(f"{complaint} that can be wrapped. {tree.why_never_called(found[0])}")
    return found


class _ByClass(Policy):
    def __init__(self, classes: list[_Class]) -> None:
        self._classes = classes

    def _choose(self, tree: Tree, taken: Collection[str]) -> set[str]:
        present = {type(module).__name__: type(module).__name__ for name, module in tree.modules.items() if name}
        chosen: set[str] = set()
        for wanted in self._classes:
            label = wanted if isinstance(wanted, str) else wanted.__name__
            found = [name for name, module in tree.modules.items() if _is_instance(module, wanted)]
            chosen.update(_require_match(tree, found, f"the model has no module of class {label}", label, present))
        return chosen

    def __repr__(self) -> str:
        return f"by_class({', '.join(_literal(c) if isinstance(c, str) else c.__name__ for c in self._classes)})"


class _ByName(Policy):
    def __init__(self, patterns: list[_Pattern]) -> None:
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise PolicyError(f"{error.pattern!r} is not a regular expression: {error}") from None

    def _choose(self, tree: Tree, taken: Collection[str]) -> set[str]:
        chosen: set[str] = set()
        for pattern in self._patterns:
            found = [name for name in tree.modules if name and pattern.fullmatch(name)]
            # People often match just the end of a name, so those that hold the pattern are the likeliest.
            holding = [] if found else [name for name in tree.modules if name and pattern.search(name)]
            choices = {name: name for name in holding or tree.modules if name}
            near = pattern.pattern.replace(r"\d+", "0").replace("\\", "")
            complaint = f"{_literal(pattern.pattern)} matches no module's whole name"
            chosen.update(_require_match(tree, found, complaint, near, choices))
        return chosen

    def __repr__(self) -> str:
        return (
            f"by_name({', '.join(_literal(p.pattern) if p.flags == re.UNICODE else repr(p) for p in self._patterns)})"
        )


class _BySize(Policy):
    def __init__(self, min_params: int) -> None:
        if isinstance(min_params, bool) or not isinstance(min_params, int | float):
            raise TypeError(f"min_params is a number of parameters, not {min_params!r}")
        if not 1 <= min_params < float("inf"):
            raise PolicyError(f"min_params must be at least 1, not {min_params}")
        self._min_params = int(min_params)

    def _choose(self, tree: Tree, taken: Collection[str]) -> set[str]:
        return self._choose_within(tree, "", taken, whole=())

    def _choose_within(self, tree: Tree, top: str, taken: Collection[str], whole: Collection[str]) -> set[str]:
        chosen: set[str] = set()

        def left_over(name: str) -> int:
            inner = () if name in whole else tree.children[name]
            left = tree.sizes[name] + sum(left_over(child) - tree.sizes[child] for child in inner)
            if (left >= self._min_params or name in taken) and not tree.why_no_unit(name):
                chosen.add(name)
                return 0
            return left

        left_over(top)
        return chosen

    def __repr__(self) -> str:
        return f"by_size({self._min_params:_})"


class _Default(_BySize):
    def _choose(self, tree: Tree, taken: Collection[str]) -> set[str]:
        models = [name for name, module in tree.modules.items() if not name or hasattr(module, "_no_split_modules")]
        listed = {
            name
            for model in models
            for wanted in getattr(tree.modules[model], "_no_split_modules", None) or ()
            for name in tree.children_first(model)
            if name and _is_instance(tree.modules[name], wanted) and not tree.why_never_called(name)
        }
        # What is not to be split has no units inside it, though some models list a block and its parts.
        chosen = {name for name in listed if listed.isdisjoint(enclosing(name))}
        for model in models:
            if chosen.isdisjoint([*tree.children_first(model), *enclosing(model)]):
                chosen |= self._choose_within(tree, model, taken, whole=self._repeated_blocks(tree))
        return chosen

    def _repeated_blocks(self, tree: Tree) -> set[str]:
        """Size alone would make a unit of each large layer of a block. A stage of large blocks is no block itself."""
        blocks: set[str] = set()
        for name, module in tree.modules.items():
            if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
                entries = [e for e in tree.children[name] if tree.children[e] and not tree.why_no_unit(e)]
                counts = Counter(type(tree.modules[entry]) for entry in entries)
                blocks.update(entry for entry in entries if counts[type(tree.modules[entry])] > 1)
        # Ranks call different experts, and would wait for each other's gathers.
        large = [name for name in blocks if tree.sizes[name] >= self._min_params and "expert" not in name.lower()]
        return blocks - {stage for name in large for stage in enclosing(name)}

    def __repr__(self) -> str:
        return f"default_policy({'' if self._min_params == _DEFAULT_SIZE else format(self._min_params, '_')})"


class _AnyOf(Policy):
    def __init__(self, policies: list[Policy]) -> None:
        self._policies = policies

    def _choose(self, tree: Tree, taken: Collection[str]) -> set[str]:
        chosen: set[str] = set()
        for policy in sorted(self._policies, key=lambda policy: (type(policy) is _BySize, isinstance(policy, _BySize))):
            chosen |= policy._choose(tree, {*taken, *chosen})
        return chosen

    def __repr__(self) -> str:
        return f"any_of({', '.join(map(repr, self._policies))})"


def _literal(text: str) -> str:
    if text.isprintable() and '"' not in text and not text.endswith("\\"):
        return f'r"{text}"' if "\\" in text else f'"{text}"'
    return repr(text)
