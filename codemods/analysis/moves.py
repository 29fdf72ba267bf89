"""What becomes of each import, each use of the name `fairscale` and each string, given the features' destinations."""

import ast
import collections

from codemods.analysis import syntax
from codemods.analysis.changes import Change, LocalImports, MoveImport, RenameLibrary
from codemods.analysis.outcomes import Destination
from codemods.analysis.references import LegacyImport, Reference, is_ignored
from codemods.analysis.staying import Staying
from codemods.analysis.strings import Mention, Use
from codemods.analysis.usage import Usage
from fs_compat._tables.names import Feature

TORCH, COMPAT, FAIRSCALE = Destination.TORCH, Destination.COMPAT, Destination.FAIRSCALE


class Moves:
    def __init__(
        self, usage: Usage, staying: Staying, destinations: dict[Feature, Destination], dead: dict[Reference, ast.AST]
    ) -> None:
        """`dead` maps the references in functions that could never have worked to their function."""
        self.changes: list[Change] = []
        self.libraries: set[str] = {"fairscale"} if usage.unreadable else set()  # Those that are still imported.
        self.guards: list[ast.Try] = []
        self._usage, self._staying, self._destinations, self._dead = usage, staying, destinations, dead
        self._locals: dict[ast.AST, dict[tuple[LegacyImport, str], None]] = collections.defaultdict(dict)

        reached = set(destinations.values())
        if any(place.symbol is None and place.on_fairscale for place in usage.places):
            reached.add(FAIRSCALE)
        # A question such as "is it installed?" must be put to the library that is hardest to come by.
        self._for_probes = next((each for each in (FAIRSCALE, COMPAT, TORCH) if each in reached), COMPAT)

        packages = collections.defaultdict(list)
        for item in usage.imports:
            if item.binds_library:
                packages[syntax.scope_of(item.alias).owner_of(item.library), item.library].append(item)
            else:
                self._move_name(item)
        for siblings in packages.values():
            self._move_package(siblings)
        for mention in usage.mentions:
            self._move_string(mention)
        self.changes += [LocalImports(function, tuple(sources)) for function, sources in self._locals.items()]

    def _destination(self, item: LegacyImport | Reference | Mention) -> Destination:
        if item.symbol is None:
            return FAIRSCALE
        return self._destinations.get(item.feature, COMPAT) if item.feature else self._for_probes

    def _needs(self, item: LegacyImport, uses: list[Reference]) -> set[Destination]:
        """Where the uses of an import go. Those in a dead function get a local import if the shared one goes."""
        live = {self._use_destination(use) for use in uses if use not in self._dead}
        dead = [use for use in uses if use in self._dead]
        if any(syntax.contains(self._dead[use], item.alias) for use in dead):
            return {FAIRSCALE if self._destination(item) is FAIRSCALE else COMPAT}
        for use in dead:
            if self._destination(use) is TORCH:
                self._locals[self._dead[use]][item, use.head.id] = None
                self.libraries.add("fs_compat")
            live.add(self._destination(use))
        return live

    def _use_destination(self, use: Reference) -> Destination:
        if use.feature is Feature.HELPERS and is_ignored(use.node):
            return FAIRSCALE
        if use.symbol and not use.symbol.name:  # The module itself is tested or passed on.
            return FAIRSCALE if self._for_probes is FAIRSCALE else COMPAT
        return self._destination(use)

    def _move_name(self, item: LegacyImport) -> None:
        needs = self._needs(item, item.uses) or {self._destination(item)}
        if item.symbol is None or not self._staying.may_edit(item.alias):
            needs = {FAIRSCALE}
        if FAIRSCALE in needs and not item.is_star:
            needs = {FAIRSCALE}
        self._move(item, keep=FAIRSCALE in needs, compat_as="fs_compat" if COMPAT in needs else "")
        if needs == {TORCH}:
            self.changes += [MoveImport(relay) for relay in item.relays]

    def _move_package(self, siblings: list[LegacyImport]) -> None:
        """`import fairscale.a` and `import fairscale.b` bind one name, so they move as one."""
        uses = list(dict.fromkeys(use for item in siblings for use in item.uses))
        movable = [item for item in siblings if item.symbol and self._staying.may_edit(item.alias)]
        needs = self._needs(siblings[0], uses)
        if not all(self._staying.may_edit(item.alias) for item in siblings):
            needs, movable = {FAIRSCALE}, []
        first = siblings[0]
        module = syntax.module_of(first.alias)
        name_is_taken = first.library == "fairscale" and any(
            not isinstance(binding.node, ast.alias) for binding in module.scope.bindings.get("fs_compat", [])
        )
        keeps_name = name_is_taken or any(item.is_shared for item in siblings)
        if keeps_name and (FAIRSCALE in needs or len(movable) < len(siblings)):
            needs, movable = {FAIRSCALE}, []
        compat_as = "fairscale" if keeps_name else "fs_compat"
        for item in siblings:
            own = needs or {self._destination(item)}
            if item in movable:
                keep = FAIRSCALE in own and (len(movable) == len(siblings) or not needs)
                self._move(item, keep=keep, compat_as=compat_as if COMPAT in own else "")
            else:
                supplies = COMPAT in needs and not movable and item is first
                self._move(item, keep=True, compat_as=compat_as if supplies else "", compat_path="")
        if COMPAT in needs and first.library == "fairscale" and not keeps_name:
            renamed = [use.head for use in uses if self._use_destination(use) is COMPAT]
            renamed += [b.node for b in first.fallbacks if isinstance(b.node, ast.Name) and FAIRSCALE not in needs]
            self.changes += [RenameLibrary(name, "fs_compat") for name in renamed]

    def _move(self, item: LegacyImport, *, keep: bool, compat_as: str, compat_path: str | None = None) -> None:
        self.libraries |= {item.library} if keep else set()
        if compat_as:
            self.libraries.add("fs_compat")
            if item.library == "fs_compat":
                return
            self.guards += _guards(item.alias)
        elif keep:
            return
        is_probe = not compat_as and not item.uses and bool(_guards(item.alias))
        self.changes.append(MoveImport(item.alias, keep, compat_as, is_probe, compat_path))

    def _move_string(self, mention: Mention) -> None:
        destination = self._destination(mention)
        if mention.use is Use.VERSION or (mention.use is Use.IMPORT and destination is TORCH):
            destination = COMPAT
        if mention.use is Use.UNCERTAIN:
            self.libraries |= {"fairscale"} if mention.path and not is_ignored(mention.node) else set()
        elif destination is FAIRSCALE or not self._staying.may_edit(mention.node):
            self.libraries.add(mention.library)
        elif destination is TORCH:
            self.changes.append(RenameLibrary(mention.node, "torch"))
        else:
            self.libraries.add("fs_compat")
            if mention.library == "fairscale":
                self.changes.append(
                    RenameLibrary(mention.node, "fs-compat" if mention.use is Use.VERSION else "fs_compat")
                )


def _guards(node: ast.AST) -> list[ast.Try]:
    """The `try` statements that would swallow this import's failure."""
    return [
        above
        for child, above in syntax.steps_up(node)
        if isinstance(above, ast.Try)
        and child in above.body
        and any(not isinstance(handler.body[-1], ast.Raise) for handler in above.handlers)
    ]
