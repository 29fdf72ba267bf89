"""One group of files, and everything in it that names fairscale."""

import ast
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

from codemods.analysis.references import LegacyImport, Reference
from codemods.analysis.strings import Mention, Use
from codemods.engine import syntax
from codemods.engine.project import Project
from fs_compat._tables.names import Feature, Symbol


@dataclasses.dataclass(frozen=True)
class Place:
    """An import, a reference or a string, seen alike."""

    node: ast.AST
    path: str
    symbol: Symbol | None
    feature: Feature | None
    on_fairscale: bool

    @property
    def file(self) -> Path:
        return syntax.module_of(self.node).path


@dataclasses.dataclass(eq=False)
class Usage:
    project: Project
    paths: list[Path]
    imports: list[LegacyImport]
    references: list[Reference]
    mentions: list[Mention]
    unreadable: list[Path]  # Files that name fairscale.
    unused: list[LegacyImport] = dataclasses.field(default_factory=list)  # They are not among `imports`,
    failing: list[LegacyImport] = dataclasses.field(default_factory=list)  # nor are those that have always failed.

    @functools.cached_property
    def places(self) -> list[Place]:
        return list(self._places())

    def _places(self) -> Iterator[Place]:
        for item in self.imports:
            yield Place(item.alias, item.path, item.symbol, item.feature, item.library == "fairscale")
        for reference in self.references:
            on_fairscale = any(item.library == "fairscale" for item in reference.imports)
            yield Place(reference.node, reference.path, reference.symbol, reference.feature, on_fairscale)
        for mention in self.mentions:
            if mention.use is not Use.UNCERTAIN:
                feature = Feature.HELPERS if mention.use is Use.VERSION else mention.feature
                yield Place(mention.node, mention.path, mention.symbol, feature, mention.library == "fairscale")

    def names(self, feature: Feature) -> set[str]:
        return {place.symbol.name for place in self.places if place.symbol and place.feature is feature}

    @functools.cached_property
    def features(self) -> list[Feature]:
        used = {place.feature for place in self.places if place.symbol}
        return [feature for feature in Feature if feature in used]
