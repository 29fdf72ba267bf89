"""Whether every option of every sharding call has a meaning in torch, and what the options say about the model."""

import ast
import collections
import itertools

from codemods.analysis.changes import Setting, TranslateOptions
from codemods.analysis.flow import library, vocabulary
from codemods.analysis.flow.values import Class, Const, External, Func, Made
from codemods.analysis.outcomes import Target
from codemods.analysis.review import Review
from codemods.analysis.sharding.literals import Combinations, Entry, Literal, Tracer, combine
from codemods.analysis.sharding.units import Units
from codemods.report.catalog import held_back
from fs_compat._tables.options import BY_NAME

# Options that torch spells as one.
FAMILIES = {
    "precision": ("mixed_precision", "compute_dtype", "fp32_reduce_scatter", "buffer_dtype"),
    "offload": ("move_params_to_cpu", "cpu_offload", "move_grads_to_cpu"),
    "reshard": ("reshard_after_forward",),
    "flatten": ("flatten_parameters",),
    "group": ("process_group",),
}
_NOT_OPTIONS = ("module", "wrapper_cls", "auto_wrap_policy")
_ONLY_AT_DEFAULT = (
    *("disable_reshard_on_root", "no_broadcast_optim_state", "state_dict_device", "force_input_to_fp32"),
    "offload_config",
)
_WORLD = {Const(None), External("torch.distributed.group.WORLD"), External("torch.distributed.GroupMember.WORLD")}
_OFF = {Const(False), Const(None)}


class Options:
    def __init__(self, units: Units, target: Target, review: Review) -> None:
        self._units, self._target, self._review = units, target, review
        self._tracer = Tracer(units.models, review)
        self._contexts = {call: self._of_context(call) for call in units.contexts}
        self.by_site = {site: self._of_site(site) for site in units.sites}
        self._tracer.check_unpacking()
        self._overrides: dict[Literal, set[str]] = collections.defaultdict(set)
        for literal in self.literals:
            self._review_literal(literal)
        for combination in itertools.chain(*self.by_site.values()):
            self._review_combination(combination)

    def _of_context(self, call: ast.Call) -> Combinations:
        found: Combinations = []
        for combination in self._of_direct(call):
            given = [literal.entries["wrapper_cls"].node for literal in combination if "wrapper_cls" in literal.entries]
            wrapper = given[-1] if given else None
            callees = list(self._units.models.legacy_callees(wrapper)) if wrapper else []
            if not wrapper:
                self._review.refuse(held_back.WRAP_CONTEXT, call, "torch's `enable_wrap` needs a `wrapper_cls`")
            elif {name for name, _ in callees} != {library.FSDP} or len(callees) < len(self._units.flow.of(wrapper)):
                self._review.refuse(held_back.WRAP_CONTEXT, wrapper, "`wrapper_cls` may be something other than FSDP")
            for _, partials in callees:
                found += combine(*map(self._tracer.of_call, partials), [combination])
        return found or [[]]

    def _of_direct(self, call: ast.Call) -> Combinations:
        chains = {partials for _, partials in self._units.models.legacy_callees(call.func)}
        return [each for chain in chains for each in combine(*map(self._tracer.of_call, [*chain, call]))]

    def _of_site(self, site: ast.Call) -> Combinations:
        own, kinds = self._of_direct(site), self._units.kind_of(site)
        most_arguments = 1 if kinds == {"wrap"} else 2
        if len(site.args) > most_arguments or any(isinstance(item, ast.Starred) for item in site.args):
            self._review.refuse(held_back.OPTIONS, site, "the order of positional options differs between releases")
        elif len(site.args) == 2 and kinds == {library.FSDP}:
            self._tracer.literals[site].entries["process_group"] = self._tracer.entry(site.args[1])
        has_options = any(name not in _NOT_OPTIONS for each in own for literal in each for name in literal.entries)
        callees = self._units.flow.of(site.func)
        if len(kinds) > 1 or (has_options and any(isinstance(c, External | Func | Class) for c in callees)):
            self._review.refuse(held_back.OPTIONS, site, "these options may go to something other than FSDP")
        if library.FSDP in kinds:
            return own
        contexts = self._units.context_round(site) or self._units.contexts
        return combine([each for context in contexts for each in self._contexts[context]] or [[]], own)

    def _review_literal(self, literal: Literal) -> None:
        for name, entry in literal.entries.items():
            place = entry.node or literal.node
            if name in _NOT_OPTIONS:
                continue
            if name not in BY_NAME:
                self._review.refuse(held_back.OPTIONS, place, f"torch has no `{name}`")
            elif name in _ONLY_AT_DEFAULT and not entry.values <= {Const(BY_NAME[name].default), Const(None)}:
                self._review.doubt(held_back.OPTIONS, place, f"torch has no `{name}`")
            elif entry.node and any(map(self._calls_project, ast.walk(entry.node))) and name not in self._used_once():
                self._review.doubt(held_back.OPTIONS, place, f"`{name}` would not be evaluated exactly once")
            elif name == "process_group" and not entry.values <= _WORLD and not _is_real_group(entry):
                self._review.refuse(held_back.OPTIONS, place, "`process_group` may be None or a stand-in")
        offloads = [literal.entries[name] for name in FAMILIES["offload"][:2] if name in literal.entries]
        gradients = literal.entries.get("move_grads_to_cpu")
        if gradients and gradients.values != {Const(None)} and gradients.text not in [e.text for e in offloads]:
            is_off = gradients.values <= _OFF and all(entry.values <= _OFF for entry in offloads)
            if not is_off:
                place = gradients.node or literal.node
                self._review.doubt(held_back.OPTIONS, place, "torch keeps gradients where their parameters are")
        if isinstance(literal.node, ast.Assign) and not set(literal.entries) & self._used_once():
            self._review.refuse(held_back.OPTIONS, literal.node, "torch has no option of its own for this")

    def _used_once(self) -> set[str]:
        translated = {"mixed_precision", "reshard_after_forward", "move_params_to_cpu", "cpu_offload", "process_group"}
        return translated | ({"flatten_parameters"} if self._target is Target.FSDP1 else set())

    def _calls_project(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and any(isinstance(c, Func) for c in self._units.flow.of(node.func))

    def _review_combination(self, combination: list[Literal]) -> None:
        for family, names in FAMILIES.items():
            setters = [each for each in dict.fromkeys(combination) if not each.entries.keys().isdisjoint(names)]
            for literal in setters:
                if literal is not setters[0] or isinstance(literal.node, ast.Assign):
                    self._overrides[literal].add(family)
            active = [
                {n for n in names if n in each.entries and not each.entries[n].values <= _OFF} for each in setters
            ]
            keys = [set(names) & each.entries.keys() for each in setters]
            # An override replaces torch's whole option, so it must repeat each part that is switched on anywhere.
            if len(setters) > 1 and any(not on <= given for on in active for given in keys):
                self._review.refuse(
                    held_back.OPTIONS, setters[-1].node, f"the {family} options are split over two places"
                )
            elif len(setters) > 1 and family == "precision" and not all("mixed_precision" in given for given in keys):
                self._review.refuse(
                    held_back.OPTIONS, setters[-1].node, "the precision options are split over two places"
                )

    def entries(self, name: str, sites: list[ast.Call] | None = None) -> list[Entry | None]:
        """Each value that an option may have at some site; None for its default."""
        found: list[Entry | None] = []
        for site in self.by_site if sites is None else sites:
            for combination in self.by_site[site]:
                setters = [literal for literal in combination if name in literal.entries]
                certain = [literal for literal in setters if not literal.is_mutation]
                found += [literal.entries[name] for literal in setters if literal.is_mutation or literal is certain[-1]]
                found += [] if certain else [None]
        return found

    def may_be(self, name: str, wanted: bool, sites: list[ast.Call] | None = None) -> bool:
        default = bool(BY_NAME[name].default)
        excluded = _OFF if wanted else {Const(True)}
        return any(not entry.values <= excluded if entry else default == wanted for entry in self.entries(name, sites))

    @property
    def may_offload(self) -> bool:
        return self.may_be("move_params_to_cpu", True) or self.may_be("cpu_offload", True)

    @property
    def has_own_group(self) -> bool:
        return any(entry and not entry.values <= _WORLD for entry in self.entries("process_group"))

    def precision_literals(self, sites: list[ast.Call]) -> set[Literal]:
        literals = (literal for site in sites for combination in self.by_site[site] for literal in combination)
        return {
            each
            for each in literals
            if "mixed_precision" in each.entries and each.entries["mixed_precision"].text != "False"
        }

    @property
    def literals(self) -> list[Literal]:
        return list(self._tracer.literals.values())

    @staticmethod
    def settings_of(literal: Literal) -> dict[str, Setting]:
        return {name: _setting(name, entry) for name, entry in literal.entries.items() if name not in _NOT_OPTIONS}

    def changes(self, not_casting: set[Literal]) -> list[TranslateOptions]:
        with_device = self._device_carriers() if self._target is Target.FSDP1 else set()
        return [
            TranslateOptions(
                literal.node,
                self._target,
                self.settings_of(literal),
                frozenset(self._overrides[literal]),
                casts_inputs=literal not in not_casting,
                names_device=literal in with_device,
                is_expanded=literal.is_expanded,
            )
            for literal in self.literals
            if literal in with_device or literal.entries.keys() - {"module", "wrapper_cls"}
        ]

    def _device_carriers(self) -> set[Literal]:
        """FSDP1 must be told to use the CPU: in the options that all units share, or else at each call."""
        combinations = list(itertools.chain(*self.by_site.values()))
        for literal in self.literals:
            if not literal.is_mutation and literal.entries and all(literal in each for each in combinations):
                return {literal}
        direct = [site for site in self._units.sites if library.FSDP in self._units.kind_of(site)]
        for site in direct:
            if any(isinstance(callee, External | Func | Class) for callee in self._units.flow.of(site.func)):
                self._review.refuse(held_back.OPTIONS, site, "this may call something other than FSDP")
        return {self._tracer.literals[call] for call in [*direct, *self._units.contexts]}


def _is_real_group(entry: Entry) -> bool:
    return all(isinstance(v, Made) and v.path.startswith("torch.distributed.") for v in entry.values - (_WORLD - _OFF))


def _setting(name: str, entry: Entry) -> Setting:
    if name == "process_group" and entry.values <= _WORLD:
        return Setting("None", is_literal=True)
    if isinstance(entry.node, ast.Constant):
        return Setting(entry.text, is_literal=True, value=entry.node.value)
    is_dtype = all(isinstance(value, External) and vocabulary.is_dtype(value.path) for value in entry.values)
    return Setting(entry.text, may_be_none=not is_dtype)
