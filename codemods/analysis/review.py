"""The result of examining one feature for plain torch."""

import ast
import dataclasses

from codemods.analysis.changes import Change
from codemods.engine import syntax
from codemods.report.findings import Finding, Kind
from fs_compat._tables.names import Feature


@dataclasses.dataclass(frozen=True)
class Remark:
    kind: Kind
    node: ast.AST
    message: str
    is_doubt: bool = True  # --unsafe overrules a doubt, but not a use for which no rewrite exists.

    def finding(self, suffix: str = "") -> Finding:
        return Finding(self.kind, syntax.locate(self.node), self.message + suffix)


@dataclasses.dataclass
class Review:
    hazards: list[Remark] = dataclasses.field(default_factory=list)
    notes: list[Remark] = dataclasses.field(default_factory=list)  # They apply if the feature goes to torch.
    changes: list[Change] = dataclasses.field(default_factory=list)

    def doubt(self, kind: Kind, node: ast.AST, message: str) -> None:
        self.hazards.append(Remark(kind, node, message))

    def refuse(self, kind: Kind, node: ast.AST, message: str) -> None:
        self.hazards.append(Remark(kind, node, message, is_doubt=False))

    def note(self, kind: Kind, node: ast.AST, message: str) -> None:
        self.notes.append(Remark(kind, node, message))

    def passes(self, unsafe: bool) -> bool:
        return all(unsafe and hazard.is_doubt for hazard in self.hazards)

    def reasons_to_hold_back(self, feature: Feature, advice: str = "") -> list[Finding]:
        """The gravest first: those that --unsafe cannot overrule."""
        hazards = sorted(in_order(self.hazards), key=lambda hazard: hazard.is_doubt)
        suffix = f", so {feature.value} goes to fs_compat{advice}"
        return [dataclasses.replace(hazard.finding(suffix), holds_back=feature.value) for hazard in hazards]


def in_order(remarks: list[Remark]) -> list[Remark]:
    """By place, and one of each kind per line: sets of values have no order of their own."""
    ordered = sorted(
        remarks, key=lambda r: (syntax.module_of(r.node).path, syntax.start(r.node), r.kind.code, r.message)
    )
    firsts = {(syntax.module_of(r.node), syntax.start(r.node)[0], r.kind): r for r in reversed(ordered)}
    return list(reversed(firsts.values()))


def quote(node: ast.AST) -> str:
    text = " ".join(syntax.text_of(node).split())
    return f"`{text}`" if len(text) <= 50 else f"`{text[:47]}...`"
