"""One policy, in the three forms that its users call for."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from weakref import WeakKeyDictionary

from torch import nn

from fs_compat.policies._tree import ModuleTree, has_forward, unit_around

# What each policy chose for the modules below a root. It is kept apart so that a policy can be pickled.
_answers: "WeakKeyDictionary[Policy, WeakKeyDictionary[nn.Module, bool]]" = WeakKeyDictionary()


class PolicyError(ValueError):
    """A policy does not fit the model. The model is unchanged."""


class Policy(ABC):
    """Made by `by_class`, `by_name`, `by_size`, `any_of` and `default_policy`. Its `repr` is the call that makes it."""

    @abstractmethod
    def _choose(self, tree: ModuleTree, taken: Collection[str]) -> set[str]:
        """The modules that the policy asks for, given those that others already have."""

    def units(self, model: nn.Module) -> list[str]:
        """The names of the modules to shard, children before parents. The root, always a unit, is not listed."""
        return units_of(self, ModuleTree(model))

    def __call__(
        self,
        module: nn.Module,
        recurse: bool,
        nonwrapped_numel: int = 0,
        *,
        unwrapped_params: int = 0,
        module_is_root: bool = False,
    ) -> bool:
        """Serve as the `auto_wrap_policy` of torch's FSDP and of `auto_wrap`, which ask about the root first."""
        answers = _answers.setdefault(self, WeakKeyDictionary())
        if not recurse:
            return has_forward(module) if module_is_root else answers.get(module, False)
        if module_is_root or module not in answers:
            units = set(self.units(module))
            answers.update({inner: name in units for name, inner in module.named_modules() if name})
        return True


def units_of(policy: Policy, tree: ModuleTree) -> list[str]:
    chosen = {name for name in policy._choose(tree, ()) if name and not tree.why_no_unit(name)}
    holders = set()
    for home, parameters in tree.parameters.items():
        if parameters:
            holders.add(unit_around(home, chosen))
    # A unit whose children took every parameter would gather nothing.
    return [name for name in tree.children_first() if name and name in holders]


def checkpointed_by(policy: Policy, tree: ModuleTree) -> list[str]:
    chosen = policy._choose(tree, ())
    return [name for name in tree.children_first() if name and name in chosen and not tree.why_never_called(name)]


def refused_by_ties(policy: Policy, tree: ModuleTree) -> list[str]:
    """Why modules that the policy asks for are not units."""
    chosen = policy._choose(tree, ())
    reasons = []
    for name in tree.modules:
        if name in chosen and name in tree.splits_tie:
            reasons.append(str(tree.why_no_unit(name)))
    return list(dict.fromkeys(reasons))
