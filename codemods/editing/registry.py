"""Which rule carries out each kind of change."""

from collections.abc import Callable
from typing import Any, TypeVar

from codemods.analysis.changes import Change
from codemods.editing.editor import Editor

_Change = TypeVar("_Change", bound=Change)
_Rule = Callable[[Editor, _Change], None]
RULES: dict[type[Change], _Rule[Any]] = {}


def rule(kind: type[_Change]) -> Callable[[_Rule[_Change]], _Rule[_Change]]:
    def register(function: _Rule[_Change]) -> _Rule[_Change]:
        RULES[kind] = function
        return function

    return register
