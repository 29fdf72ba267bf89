"""One policy, in the three forms that its users call for."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from weakref import WeakKeyDictionary

from torch import nn

from fs_compat.policies._tree import Tree, enclosing, has_forward

# What each policy chose for the modules below a root. It is kept apart so that a policy can be pickled.
_answers: "WeakKeyDictionary[Policy, WeakKeyDictionary[nn.Module, bool]]" = WeakKeyDictionary()


class PolicyError(ValueError):
    """A policy does not fit the model. The model is unchanged."""


class Policy(ABC):
    """Made by `by_class`, `by_name`, `by_size`, `any_of` and `default_policy`. Its `repr` is the call that makes it."""

    @abstractmethod
    def _choose(self, tree: Tree, taken: Collection[str]) -> set[str]:
        """The modules that the policy asks for, given those that others already have."""

    def units(self, model: nn.Module) -> list[str]:
        """The names of the modules to shard, children before parents. The root, always a unit, is not listed."""
        return units_of(self, Tree(model))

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


def units_of(policy: Policy, tree: Tree) -> list[str]:
    chosen = {name for name in policy._choose(tree, ()) if name and not tree.why_no_unit(name)}
    holders = {
        next(n for n in (home, *enclosing(home)) if n in chosen or not n)
        for home, own in tree.parameters.items()
        if own
    }
    # A unit whose children took every parameter would gather nothing.
    return [name for name in tree.children_first() if name and name in holders]


def checkpointed_by(policy: Policy, tree: Tree) -> list[str]:
    chosen = policy._choose(tree, ())
    return [name for name in tree.children_first() if name and name in chosen and not tree.why_never_called(name)]


def refused_by_ties(policy: Policy, tree: Tree) -> list[str]:
    """Why modules that the policy asks for are not units."""
    chosen = policy._choose(tree, ())
    return list(dict.fromkeys(str(tree.why_no_unit(n)) for n in tree.modules if n in chosen and n in tree.splits_tie))
