"""What a model's structure allows a policy to choose."""

from collections import defaultdict
from collections.abc import Container, Iterator

import torch
from torch import nn


def enclosing(name: str) -> Iterator[str]:
    """The modules around `name`, innermost first. The last is the root, ""."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def unit_around(name: str, units: Container[str]) -> str:
    """The innermost of `units` that is the module or holds it, or else the root."""
    while name and name not in units:
        name = name.rpartition(".")[0]
    return name


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


class ModuleTree:
    """A model's modules and parameters, by the names that `named_modules()` gives."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"a policy applies to an nn.Module, not to {type(model).__name__!r}")
        self.modules = dict(model.named_modules())
        self.children: dict[str, list[str]] = {name: [] for name in self.modules}
        for name in list(self.modules)[1:]:
            self.children[next(enclosing(name))].append(name)
        paths: dict[nn.Parameter, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            paths[parameter].append(name)
        # Each parameter belongs to the innermost module around all of its uses.
        self.parameters: dict[str, list[nn.Parameter]] = {name: [] for name in self.modules}
        self.splits_tie: dict[str, tuple[str, str]] = {}
        for parameter, names in paths.items():
            self._place(parameter, names)
        self.sizes = {name: sum(map(torch.numel, own)) for name, own in self.parameters.items()}
        for name in self.children_first()[:-1]:
            self.sizes[next(enclosing(name))] += self.sizes[name]

    def _place(self, parameter: nn.Parameter, names: list[str]) -> None:
        """Find the parameter's home, and note the modules that hold only some of its `names`."""
        for name in names:
            for module in enclosing(name):
                outside = [other for other in names if module and not other.startswith(f"{module}.")]
                if not outside:
                    home = module
                    break
                self.splits_tie.setdefault(module, (name, outside[0]))
        self.parameters[home].append(parameter)

    def children_first(self, top: str = "") -> list[str]:
        names = []
        for child in self.children[top]:
            names += self.children_first(child)
        return [*names, top]

    def why_never_called(self, name: str) -> str | None:
        if not has_forward(self.modules[name]):
            return f"{name!r} is a {type(self.modules[name]).__name__}, which has no forward: choose its entries"
        for outer in enclosing(name):
            # Its subclasses may call their children, but need not.
            if isinstance(self.modules[outer], nn.MultiheadAttention):
                return f"nn.MultiheadAttention reads the weights of {name!r} without calling it"
        return None

    def why_no_unit(self, name: str) -> str | None:
        if name in self.splits_tie:
            return "{!r} is tied to {!r}, so the two stay in a unit around both".format(*self.splits_tie[name])
        reason = self.why_never_called(name)
        if reason is None and not self.sizes[name]:
            return f"{name!r} has no parameters"
        return reason
