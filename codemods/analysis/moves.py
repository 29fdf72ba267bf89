"""What becomes of each import, each use of the name `fairscale` and each string, given the features' destinations."""

import ast
import collections
from collections.abc import Iterator

from codemods.analysis import install_hints, unused_imports
from codemods.analysis.changes import Change, LocalImports, MoveImport, RenameLibrary, UseTorchName
from codemods.analysis.decision import Decision
from codemods.analysis.outcomes import Destination
from codemods.analysis.references import LegacyImport, Reference, is_ignored
from codemods.analysis.strings import Mention, Use
from codemods.analysis.usage import Usage
from codemods.engine import syntax
from codemods.report.findings import Finding
from fs_compat._tables.names import Feature

TORCH, COMPAT, FAIRSCALE = Destination.TORCH, Destination.COMPAT, Destination.FAIRSCALE


class Moves:
    def __init__(self, usage: Usage, decision: Decision) -> None:
        self.changes: list[Change] = []
        self.libraries: set[str] = {"fairscale"} if usage.unreadable else set()  # Those that are still imported.
        self.on_fairscale: list[LegacyImport | Mention] = []  # What keeps fairscale among them.
        self._attempts: list[ast.Try] = []  # Round imports that move to fs_compat.
        self._imported: dict[syntax.Module, set[str]] = collections.defaultdict(set)
        self._usage, self._decision, self._staying, self._dead = usage, decision, decision.staying, decision.dead
        self._locals: dict[ast.AST, dict[tuple[LegacyImport, str], None]] = collections.defaultdict(dict)

        reached = set()
        for place in usage.places:
            if place.symbol and place.feature:
                reached.add(decision.destination(place.feature, place.on_fairscale))
            elif place.symbol is None and place.on_fairscale:
                reached.add(FAIRSCALE)
        # A question such as "is it installed?" must be put to the library that is hardest to come by.
        self._for_probes = next((each for each in (FAIRSCALE, COMPAT, TORCH) if each in reached), COMPAT)

        imports = [item for item in usage.imports if item not in decision.redirected]
        for item in usage.unused:
            if self._is_needed_as_probe(item, reached):
                imports.append(item)
            else:
                self._move(item, keep=not self._staying.may_edit(item.alias), compat_as="")
        packages = collections.defaultdict(list)
        for item in imports:
            if item.binds_library:
                packages[syntax.scope_of(item.alias).owner_of(item.library), item.library].append(item)
            else:
                self._move_name(item)
        for siblings in packages.values():
            self._move_package(siblings)
        for use in usage.references:
            is_redirected = not decision.redirected.isdisjoint(use.imports)
            if use.symbol and not use.name and not is_redirected and self._use_destination(use) is TORCH:
                self.changes.append(UseTorchName(use.node, use, "torch"))
        for item in usage.failing:  # It fails with or without fs_compat, so the project does not come to need that.
            if item.library == "fairscale":
                self.changes.append(MoveImport(item.alias, compat_as="fs_compat"))
        for mention in usage.mentions:
            self._move_string(mention)
        self.changes += [LocalImports(function, tuple(sources)) for function, sources in self._locals.items()]

    @property
    def guards(self) -> list[ast.Try]:
        """The `try` statements that would hide a missing fs_compat."""
        return [each for each in self._attempts if not all(isinstance(h.body[-1], ast.Raise) for h in each.handlers)]

    def stale_hints(self) -> Iterator[Finding]:
        project = self._usage.project
        for module in project.load_all(sorted(project.loaded & project.writable & set(self._usage.paths))):
            libraries = self._imported.get(module) or self.libraries
            if "fs_compat" in libraries:
                yield from install_hints.stale_hints(module, self._attempts if "fairscale" in libraries else None)

    def _is_needed_as_probe(self, item: LegacyImport, reached: set[Destination]) -> bool:
        """With nothing else in the group, `import fairscale` may ask on behalf of a library that uses it."""
        if not unused_imports.is_probe(item) or self._for_probes is TORCH:
            return False
        neighbours = unused_imports.imports_in(unused_imports.attempts_round(item.alias)[0])
        if any(each in self._usage.imports and self._destination(each) is self._for_probes for each in neighbours):
            return False  # That one asks the same question.
        if item.symbol is None:
            return self._for_probes is FAIRSCALE
        return bool(reached) or not item.symbol.name

    def _destination(self, item: LegacyImport | Reference | Mention) -> Destination:
        if item.symbol is None:
            return FAIRSCALE
        if item.feature is None or item in self._usage.unused:
            return self._for_probes
        return self._decision.destination(item.feature, item.library == "fairscale")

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
            if self._for_probes is TORCH and syntax.is_tested(use.node) and self._staying.may_edit(use.node):
                return TORCH
            return FAIRSCALE if self._for_probes is FAIRSCALE else COMPAT
        return self._destination(use)

    def _move_name(self, item: LegacyImport) -> None:
        needs = self._needs(item, item.uses) or {self._destination(item)}
        if item.feature is None and unused_imports.is_offered(self._usage.project, item) and needs == {TORCH}:
            needs = {COMPAT}  # Other projects may take anything from this module.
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
        libraries = {item.library} if keep else set()
        libraries |= {"fs_compat"} if compat_as else set()
        self.libraries |= libraries
        if "fairscale" in libraries:
            self.on_fairscale.append(item)
        self._imported[syntax.module_of(item.alias)] |= libraries
        if compat_as:
            if item.library == "fs_compat":
                return
            self._attempts += unused_imports.attempts_round(item.alias)
        elif keep:
            return
        self.changes.append(MoveImport(item.alias, keep, compat_as, compat_path))

    def _move_string(self, mention: Mention) -> None:
        destination = self._destination(mention)
        if mention.use is Use.VERSION or (mention.use is Use.IMPORT and destination is TORCH):
            destination = COMPAT
        if mention.use is Use.UNCERTAIN:
            if mention.path and not is_ignored(mention.node):
                self._keep_string(mention)
        elif destination is FAIRSCALE or not self._staying.may_edit(mention.node):
            self._keep_string(mention)
        elif destination is TORCH:
            self.changes.append(RenameLibrary(mention.node, "torch"))
        else:
            self.libraries.add("fs_compat")
            if mention.library == "fairscale":
                spelling = "fs-compat" if mention.use is Use.VERSION else "fs_compat"
                self.changes.append(RenameLibrary(mention.node, spelling))

    def _keep_string(self, mention: Mention) -> None:
        self.libraries.add(mention.library)
        if mention.library == "fairscale":
            self.on_fairscale.append(mention)
