"""Where each feature of one group goes, and the changes that take it to plain torch."""

import ast

from codemods.analysis import to_helpers
from codemods.analysis.changes import Change
from codemods.analysis.homes import Clients, folders_for
from codemods.analysis.outcomes import Choices, Destination, Target
from codemods.analysis.references import LegacyImport, Reference
from codemods.analysis.review import in_order
from codemods.analysis.staying import Staying
from codemods.analysis.to_helpers import ToHelpers
from codemods.analysis.usage import Usage
from codemods.engine import syntax
from codemods.report.catalog import attention, held_back
from codemods.report.findings import Finding
from fs_compat._tables.names import Feature

_SHARDED = [Feature.SHARDING, Feature.SHARDED_OPTIMIZER]
_OLDEST_TORCH_FOR_HELPERS = (1, 12)
_MENDED = {Feature.PIPELINE: attention.PIPE_FAULTS_MENDED, Feature.ADASCALE: attention.ADASCALE_FAULTS_MENDED}


class Decision:
    def __init__(self, usage: Usage, choices: Choices) -> None:
        self.staying = Staying(usage, choices.accepted)
        self.findings = self.staying.findings
        self.changes: list[Change] = []
        self.minimum_torch: list[tuple[int, int]] = []
        self.dead: dict[Reference, ast.AST] = {}  # In a function that could never have worked -> that function.
        self.redirected: set[LegacyImport] = set()
        self.clients: list[Clients] = []  # The files that need a module of helpers.
        self._usage = usage
        self._on_torch: set[Feature] = set()
        self._moves: list[ToHelpers] = []
        self._sharing_state: Clients = []
        self._note_mended_faults()
        if choices.target is not Target.COMPAT:
            self._go_to_torch(choices)

    def destination(self, feature: Feature, on_fairscale: bool) -> Destination:
        if feature in self.staying.features:
            return Destination.FAIRSCALE
        if feature in self._on_torch and (on_fairscale or feature is not Feature.CHECKPOINTING):
            return Destination.TORCH
        return Destination.COMPAT

    def _note_mended_faults(self) -> None:
        for feature, kind in _MENDED.items():
            moving = [place for place in self._usage.places if place.feature is feature and place.on_fairscale]
            if moving and feature not in self.staying.features:
                message = "fs_compat does what fairscale did here, except where fairscale gave wrong results"
                self.findings.append(Finding(kind, syntax.locate(moving[0].node), message))

    def _go_to_torch(self, choices: Choices) -> None:
        usage = self._usage
        free = [f for f in usage.features if f not in self.staying.features and f not in choices.accepted]
        for feature in to_helpers.FEATURES:
            if feature in free:
                self._review_for_helpers(feature)
        if sharded := [f for f in free if f in _SHARDED]:
            from codemods.analysis.plain_torch import PlainTorch  # Most of the analysis, and slow to import.

            is_reentrant = Feature.CHECKPOINTING in self._on_torch
            plain = PlainTorch(usage, self.staying, sharded, choices, is_reentrant=is_reentrant)
            self._on_torch.update(plain.features)
            self.changes += plain.changes
            self.findings += plain.findings
            self.minimum_torch += [plain.minimum_torch] if plain.minimum_torch else []
            self.dead = plain.dead
        self._place_helpers()

    def _review_for_helpers(self, feature: Feature) -> None:
        on_compat = [place for place in self._usage.places if place.feature is feature and not place.on_fairscale]
        if feature is Feature.CHECKPOINTING and on_compat and self.staying.may_edit(on_compat[0].node):
            message = "checkpointing that comes from fs_compat stays there"
            self.findings.append(Finding(attention.CHECKPOINT_ON_COMPAT, syntax.locate(on_compat[0].node), message))
        move = ToHelpers(self._usage, self.staying, feature)
        if not move.imports:
            return
        review = move.review()
        if move.keeps_state and not folders_for(self._usage.project, [*self._sharing_state, *move.clients]):
            files = ", ".join(sorted({module.path.name for module in move.clients})[:5])
            message = f"{files} have no folder that they can all import from"
            review.refuse(held_back.NO_COMMON_PACKAGE, move.imports[0].alias, message)
        if review.hazards:
            self.findings += review.reasons_to_hold_back(feature)
            return
        self._on_torch.add(feature)
        self.changes += review.changes
        self.findings += [note.finding() for note in in_order(review.notes)]
        self.minimum_torch.append(_OLDEST_TORCH_FOR_HELPERS)
        self._moves.append(move)
        self._sharing_state += move.clients if move.keeps_state else []

    def _place_helpers(self) -> None:
        moves = self._moves
        inlined = [*self.changes, *(change for move in moves for change in move.changes(inline=True))]
        uses = [change.node for change in inlined if change.needs_helper]
        if to_helpers.is_lone_script(self._usage, uses) and all(move.can_inline() for move in moves):
            self.changes = inlined
            return
        for move in moves:
            self.changes += move.changes(inline=False)
            self.redirected.update(move.redirected)
        together = list(dict.fromkeys(self._sharing_state))
        everyone = dict.fromkeys(syntax.module_of(change.node) for change in self.changes if change.needs_helper)
        self.clients = [[module] for module in everyone if module not in together] + ([together] if together else [])
