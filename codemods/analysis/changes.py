"""The edits that the analysis asks for. Each kind has one rule, which knows how to spell it."""

import ast
import dataclasses
import re

from codemods.analysis.outcomes import Target
from codemods.analysis.references import LegacyImport, Reference
from codemods.engine.emitted import EMITTED

_GIVEN = {"self", "other", "first", "arguments"}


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
    is_expanded: bool = False  # The settings are a dataclass's fields.


@dataclasses.dataclass(frozen=True, eq=False)
class Respell(Change):
    """Replace a method call or an attribute by a template.

    In it `$self` is the receiver, `$arguments` are the call's own, `$first` is the first of those, and `$other` is the
    text given here. Any other `$name` is an emitted name or a helper.
    """

    template: str
    other: str = ""

    @property
    def needs_helper(self) -> bool:
        return any(name not in EMITTED and name not in _GIVEN for name in re.findall(r"\$(\w+)", self.template))


@dataclasses.dataclass(frozen=True, eq=False)
class EditArguments(Change):
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    removed: tuple[str | int, ...] = ()  # By keyword or by position.
    second: tuple[str, str | ast.expr] | None = None  # To insert: its keyword, and a template or code from elsewhere.
    added: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class DropExport(Change):
    """Take a name out of `__all__`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Todo(Change):
    text: str
