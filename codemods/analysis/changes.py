"""The edits that the analysis asks for. Each kind has one rule, which knows how to spell it."""

import ast
import dataclasses

from codemods.analysis.outcomes import Target
from codemods.analysis.references import LegacyImport, Reference

_TEMPLATES_WITH_HELPERS = {
    *("load", "clip_shards", "no_sync", "no_sync_method"),
    *("optimizer_state_dict", "optimizer_load_state_dict", "gather_optimizer"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    node: ast.AST

    @property
    def needs_helper(self) -> bool:
        return False


@dataclasses.dataclass(frozen=True, eq=False)
class MoveImport(Change):
    """With nothing kept and no `compat_as`, the name is dropped from its statement."""

    keep: bool = False
    compat_as: str = ""  # The library's name in a new import of fs_compat; "fairscale" keeps the old name bound.
    compat_path: str | None = None  # In place of a module path that fs_compat lacks.


@dataclasses.dataclass(frozen=True, eq=False)
class LocalImports(Change):
    """Give a function its own imports of fs_compat."""

    sources: tuple[tuple[LegacyImport, str], ...]  # With the name that the function uses.


@dataclasses.dataclass(frozen=True, eq=False)
class RenameLibrary(Change):
    """In a name or in a string."""

    library: str


@dataclasses.dataclass(frozen=True, eq=False)
class UseTorchName(Change):
    """`name` is a key of the table of emitted names."""

    reference: Reference
    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class UseHelper(UseTorchName):
    """`name` is a helper's."""

    @property
    def needs_helper(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class RedirectImport(Change):
    """Bind the same name to a helper, or with no `helper` to their whole module."""

    helper: str
    needed: frozenset[str]  # The helpers that are reached through it.

    @property
    def needs_helper(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class NeedOption(Change):
    """Keep an optional part of the helpers."""

    option: str


@dataclasses.dataclass(frozen=True, eq=False)
class DropArguments(Change):
    """Leave a call of `checkpoint_wrapper` only its module."""


@dataclasses.dataclass(frozen=True, eq=False)
class OldTorchName(Change):
    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class OldTorchOffload(Change):
    """A call of torch's `checkpoint_wrapper`, or a `partial` of it, with the `offload_to_cpu` that it once took."""

    is_partial: bool


@dataclasses.dataclass(frozen=True)
class Setting:
    """An option's value: its source text, and the value itself if it is a literal."""

    text: str
    is_literal: bool = False
    value: object = None
    may_be_none: bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class TranslateOptions(Change):
    """`node` is a call, a dict display, an item assignment or an `asdict` call."""

    target: Target
    settings: dict[str, Setting]
    overrides: frozenset[str]  # Families that must be spelled out even at their defaults.
    casts_inputs: bool
    names_device: bool
    is_expanded: bool = False  # The settings are a dataclass's fields.


@dataclasses.dataclass(frozen=True, eq=False)
class CastRootInputs(Change):
    """The root shares its policy with the inner units, which must not cast. With `settings`, it gets its own."""

    settings: dict[str, Setting] | None = None

    @property
    def needs_helper(self) -> bool:
        return self.settings is None


@dataclasses.dataclass(frozen=True, eq=False)
class AutoWrapCall(Change):
    policy: ast.expr | None  # None for the default policy.
    wraps_root: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Member(Change):
    """Replace a method call or an attribute by a template of the member rule."""

    template: str
    model: str = ""  # Source text, where the receiver is an optimizer.

    @property
    def needs_helper(self) -> bool:
        return self.template in _TEMPLATES_WITH_HELPERS


@dataclasses.dataclass(frozen=True, eq=False)
class ZeroCall(Change):
    """A call of `OSS` or of its `consolidate_state_dict`."""

    is_constructor: bool


@dataclasses.dataclass(frozen=True, eq=False)
class DropExport(Change):
    """Take a name out of `__all__`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Todo(Change):
    text: str
