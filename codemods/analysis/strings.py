"""Strings that name fairscale's modules."""

import ast
import dataclasses
import enum
import re
from collections.abc import Iterator

from codemods.analysis.references import feature_of
from codemods.engine import syntax
from codemods.engine.syntax import Module
from fs_compat._tables import names
from fs_compat._tables.names import Feature, Symbol

_MODULE_NAME = re.compile(r"(fairscale|fs_compat|fs-compat)((?:\.\w+)*)")


class Use(enum.Enum):
    PROBE = enum.auto()  # Asks whether the library is installed.
    VERSION = enum.auto()  # Asks the package metadata.
    IMPORT = enum.auto()  # Gives, or patches, the thing itself.
    UNCERTAIN = enum.auto()


_CALLS = {
    **dict.fromkeys(["find_spec", "find_loader", "package_available", "module_available"], Use.PROBE),
    **dict.fromkeys(["version", "distribution", "get_distribution", "metadata"], Use.VERSION),
    **dict.fromkeys(["import_module", "__import__", "importorskip", "patch"], Use.IMPORT),
}
_OWNERS = re.compile(r"(importlib|pkgutil|pkg_resources|pytest|unittest|mock|lightning_utilities)")


@dataclasses.dataclass(eq=False)
class Mention:
    node: ast.Constant
    library: str
    path: str
    use: Use

    @property
    def symbol(self) -> Symbol | None:
        parts = self.path.split(".") if self.path else []
        cut = next(n for n in range(len(parts), -1, -1) if ".".join(parts[:n]) in names.MODULES)
        return names.follow(".".join(parts[:cut]), parts[cut:])

    @property
    def feature(self) -> Feature | None:
        return feature_of(self.symbol, self.path)


def mentions(module: Module) -> Iterator[Mention]:
    for node in module.all(ast.Constant):
        if isinstance(node.value, str) and (match := _MODULE_NAME.fullmatch(node.value)):
            use = _use_of(node)
            # The bare word may be a registry key or an option's value, unless a call asks for it by that name.
            asked_for = syntax.call_taking(node) and re.search("version|import|avail|install|requir", _callee(node))
            if use is not Use.UNCERTAIN or (match[1] == "fairscale" and (match[2] or asked_for)):
                yield Mention(node, match[1].replace("-", "_"), match[2][1:], use)


def _callee(node: ast.Constant) -> str:
    call = syntax.call_taking(node)
    return syntax.dotted(call.func).lower() if call else ""


def _use_of(node: ast.Constant) -> Use:
    above = syntax.parent(node)
    if isinstance(above, ast.Subscript) and syntax.dotted(above.value) == "sys.modules":
        return Use.IMPORT if isinstance(above.ctx, ast.Load) else Use.UNCERTAIN
    if isinstance(above, ast.Compare) and syntax.dotted(above.comparators[0]) == "sys.modules":
        return Use.IMPORT
    call = syntax.call_taking(node)
    if call is None or (call.args or [item.value for item in call.keywords])[0] is not node:
        return Use.UNCERTAIN
    callee = syntax.qualified_name(call.func)
    if callee in ("__import__", "mocker.patch", "monkeypatch.setattr"):
        return Use.IMPORT
    return _CALLS.get(callee.rpartition(".")[2], Use.UNCERTAIN) if _OWNERS.match(callee) else Use.UNCERTAIN
