"""Which rule carries out each kind of change."""

from collections.abc import Callable
from typing import Any, TypeVar

from codemods.analysis.changes import Change
from codemods.rules.editor import Editor

_Change = TypeVar("_Change", bound=Change)
RULES: dict[type[Change], Callable[[Editor, Any], None]] = {}


def rule(kind: type[_Change]) -> Callable[[Callable[[Editor, _Change], None]], None]:
    def register(function: Callable[[Editor, _Change], None]) -> None:
        RULES[kind] = function

    return register
