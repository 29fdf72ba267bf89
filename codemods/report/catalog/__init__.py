"""Every finding code. Each module of this package holds one family as top-level `Kind` constants."""

import importlib
import pkgutil

from codemods.report.findings import Kind


def all_kinds() -> list[Kind]:
    families = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    kinds = {value for family in families for value in vars(family).values() if isinstance(value, Kind)}
    return sorted(kinds, key=lambda kind: kind.code)
