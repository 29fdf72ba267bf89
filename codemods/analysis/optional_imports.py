"""Imports of what fs_compat lacks, where the project can do without them."""

import ast
from typing import NamedTuple

from codemods.analysis.references import LegacyImport, legacy_import
from codemods.analysis.unused_imports import attempts_round
from codemods.engine import syntax
from codemods.report.catalog import staying as codes
from codemods.report.findings import Finding
from fs_compat._tables import missing

_CATCH_IMPORT_ERROR = {"ImportError", "Exception", "BaseException"}
_CATCH_ABSENT_PACKAGE = {*_CATCH_IMPORT_ERROR, "ModuleNotFoundError"}
_MOST_OPTIONS = 3


class OptionalUse(NamedTuple):
    title: str
    options: str  # Such as: when `args.offload`
    alias: ast.alias


def has_always_failed(item: LegacyImport) -> bool:
    """Whether this is a guarded import of the fused Adam, which a default install of fairscale lacks."""
    is_name = item.attribute in ("Adam", "Precision")  # The module `optim.adam` does import, and is empty.
    return is_name and missing.find(item.path) is missing.FUSED_ADAM and bool(_guard_of(item, _CATCH_IMPORT_ERROR))


def optional_use(item: LegacyImport) -> OptionalUse | None:
    """What a user must ask for before this import matters. None if the project may need it in any run."""
    paths = [use.path for use in item.uses if use.symbol is None]
    if not paths and item.symbol is None:
        paths = [item.path]
    if not paths:
        return None  # It stays for the sake of other code.
    guard = _guard_of(item, _CATCH_ABSENT_PACKAGE)
    if guard and not _imports_only_missing_names(guard):
        return None  # Without fairscale, its other imports would be cut off too.

    # An unguarded import fails wherever it runs. After a guarded one, only the uses do.
    places: list[ast.AST] = [item.alias]
    if guard and item.uses:
        places = [use.node for use in item.uses if not syntax.is_tested(use.node)] or places
    options = _options_for(places, {syntax.bound_name(item.alias), *_flags_of(guard)})
    return OptionalUse(_title(paths[-1]), options, item.alias) if options else None


def summary(uses: list[OptionalUse]) -> Finding:
    """For a project that needs fairscale for nothing else."""
    options: dict[str, list[str]] = {}
    for use in uses:
        options.setdefault(use.title, []).append(use.options)
    parts = []
    for title, listed in options.items():
        # One option may imply another: `a` is enough to say for `a` and for `a` and `b`.
        widest = [each for each in listed if not any(each.startswith(f"{other} and ") for other in listed)]
        parts.append(f"{title} ({', or '.join(dict.fromkeys(widest))})")
    message = f"fairscale is now needed only for {' and '.join(parts)}. The rest of the code runs without it"
    return Finding(codes.ONLY_FOR_AN_OPTION, syntax.locate(uses[0].alias), message)


def _title(path: str) -> str:
    part = missing.find(path)
    return part.title if part else f"fairscale.{path}"


def _guard_of(item: LegacyImport, caught: set[str]) -> ast.Try | ast.With | None:
    """The statement after which the program goes on, if the import raises one of these."""
    for attempt in attempts_round(item.alias):
        for handler in attempt.handlers:
            if handler.type is None or caught & _names_in(handler.type):
                return None if _gives_up(handler) else attempt
    for _, above in syntax.steps_up(item.alias):
        if isinstance(above, ast.With):
            words = _names_in(above.items[0].context_expr)
            if "suppress" in words and caught & words:
                return above
    return None


def _gives_up(handler: ast.ExceptHandler) -> bool:
    last = handler.body[-1]
    return isinstance(last, ast.Raise) or (isinstance(last, ast.Expr) and "exit" in _names_in(last))


def _names_in(node: ast.AST) -> set[str]:
    return set(map(syntax.last_name, ast.walk(node)))


def _imports_only_missing_names(guard: ast.Try | ast.With) -> bool:
    for statement in guard.body:
        for node in ast.walk(statement):
            item = legacy_import(node)
            if isinstance(node, ast.alias) and (item is None or (item.symbol and item.symbol.name)):
                return False
    return True


def _flags_of(guard: ast.AST | None) -> set[str]:
    """Such as `HAS_FAIRSCALE`. A test of one is no option of the project's."""
    flags: set[str] = set()
    if guard:
        for node in ast.walk(guard):
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
                flags.update(map(syntax.last_name, node.targets))
    return flags


def _options_for(places: list[ast.AST], flags: set[str]) -> str:
    """Empty if one of the places runs whenever its file is loaded."""
    chains = sorted((_conditions_for(place, flags) for place in places), key=len)
    widest: list[list[str]] = []
    for chain in chains:
        if not chain:
            return ""
        if not any(chain[: len(other)] == other for other in widest):
            widest.append(chain)
    options = [" and ".join(chain) for chain in widest[:_MOST_OPTIONS]]
    if len(widest) > _MOST_OPTIONS:
        options.append(f"in {len(widest) - _MOST_OPTIONS} more places")
    return "when " + ", or ".join(options)


def _conditions_for(place: ast.AST, flags: set[str]) -> list[str]:
    """The tests that must hold for a place to run, outermost first. With none, the function that must be called."""
    conditions = []
    for child, above in syntax.steps_up(place):
        if isinstance(above, ast.If | ast.IfExp) and flags.isdisjoint(_names_in(above.test)):
            is_first_arm = child is above.body or (isinstance(above.body, list) and child in above.body)
            if is_first_arm and "__name__" not in _names_in(above.test):
                conditions.append(f"`{ast.unparse(above.test)}`")
        elif isinstance(above, ast.Match) and isinstance(child, ast.match_case):
            conditions.append(f"`{ast.unparse(above.subject)}` matches `{ast.unparse(child.pattern)}`")
    function = syntax.function_of(place)
    if not conditions and isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
        owner = syntax.parent(function)
        prefix = f"{owner.name}." if isinstance(owner, ast.ClassDef) else ""
        return [f"`{prefix}{function.name}` is called"]
    return conditions[::-1]
