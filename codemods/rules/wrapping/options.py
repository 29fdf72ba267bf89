"""Each option is translated where it is written, by its row in fs_compat's table of options."""

import ast
import collections

from codemods.analysis.changes import Setting, TranslateOptions
from codemods.engine import syntax, vocabulary
from codemods.engine.conditions import FSDP
from codemods.engine.run import Use
from codemods.engine.values import NONE, Const, Keyword, Outside, Unit, Values
from codemods.report.catalog import held_back
from codemods.rules.audit import OFF, Audit
from codemods.rules.registry import Example, checks
from fs_compat._tables.options import BY_NAME, Rewrite

_WORLD: Values = {NONE, Outside("torch.distributed.group.WORLD"), Outside("torch.distributed.GroupMember.WORLD")}
_EVALUATED_ONCE = {"mixed_precision", "reshard_after_forward", "move_params_to_cpu", "cpu_offload", "process_group"}
_EVALUATED_ONCE |= {"flatten_parameters", "state_dict_device", "state_dict_on_rank_0_only"}
_NOT_OPTIONS = ("module", "wrapper_cls")
_POLICY = "auto_wrap_policy"


@checks()
def options(audit: Audit) -> None:
    places: dict[ast.AST, dict[str, Keyword]] = collections.defaultdict(dict)
    overrides: dict[ast.AST, set[str]] = collections.defaultdict(set)
    values: dict[Keyword, Values] = collections.defaultdict(set)
    for use in audit.run.calls_of(FSDP, "wrap", "enable_wrap", "auto_wrap"):
        for keyword, given in _keywords(audit, use):
            places[keyword.place][keyword.name] = keyword
            values[keyword] |= audit.run.seen[keyword.value] if keyword.value else given
    for reference in audit.references:  # Also where the following gave out.
        call = syntax.call_of(reference.node)
        if call and reference.name in (FSDP, "wrap", "enable_wrap"):
            for item in call.keywords:
                if item.arg and item.arg not in _NOT_OPTIONS:
                    places[call][item.arg] = Keyword(item.arg, call, item.value)
    for unit in audit.units:
        _check_families(audit, unit, overrides)
    for place, keywords in places.items():
        _translate(audit, place, keywords, values, overrides[place])


def _keywords(audit: Audit, use: Use) -> list[tuple[Keyword, Values]]:
    assert use.arguments is not None
    named, positional = use.arguments.named, use.arguments.positional
    found = []
    for name, given in named.fields.items():
        if name not in named.keywords:
            audit.refuse(held_back.OPTIONS, use.node, "these options cannot be traced to where their keys are written")
        elif name not in _NOT_OPTIONS and (name, use.name) != (_POLICY, "auto_wrap"):
            found += [(keyword, given) for keyword in named.keywords[str(name)]]
    second = syntax.argument(use.node, 1, "") if isinstance(use.node, ast.Call) else None
    if use.name == FSDP and len(positional) == 2 and second:
        found.append((Keyword("process_group", use.node, second), positional[1]))
    elif use.arguments.rest or len(positional) > (2 if use.name == "auto_wrap" else 1):
        audit.refuse(held_back.OPTIONS, use.node, "the order of positional options differs between releases")
    return found


def _check_families(audit: Audit, unit: Unit, overrides: dict[ast.AST, set[str]]) -> None:
    """torch has one option for a family, so a place that overrides another must repeat all of its parts."""
    families: dict[str, dict[ast.AST, set[str]]] = collections.defaultdict(lambda: collections.defaultdict(set))
    for name, keywords in unit.options.keywords.items():
        if name not in BY_NAME or not BY_NAME[name].family:
            continue
        for keyword in keywords:
            families[BY_NAME[name].family][keyword.place].add(name)
    for family, setters in families.items():
        is_split = len({frozenset(names) for names in setters.values()}) > 1
        if len(setters) <= 1:
            continue
        for place in setters:
            overrides[place].add(family)
            if is_split:
                audit.refuse(held_back.OPTIONS, place, f"the {family} options are split over two places")


def _translate(
    audit: Audit, place: ast.AST, keywords: dict[str, Keyword], values: dict[Keyword, Values], overrides: set[str]
) -> None:
    settings = {}
    for name, keyword in sorted(keywords.items(), key=lambda item: syntax.start(item[1].value or place)):
        if keyword in audit.run.read_keywords:
            audit.refuse(held_back.OPTIONS, audit.run.read_keywords[keyword], f"the option `{name}` is also read here")
        elif name in BY_NAME:
            _check_row(audit, keyword, keywords, values)
            settings[name] = _setting(keyword, values[keyword])
        elif name != _POLICY or not isinstance(syntax.parent(place), ast.withitem):
            audit.refuse(held_back.OPTIONS, keyword.value or place, f"torch has no `{name}`")
    if isinstance(place, ast.Assign):
        if not settings.keys() <= _EVALUATED_ONCE:
            audit.refuse(held_back.OPTIONS, place, "torch has no option of its own for this")
        overrides = {BY_NAME[name].family for name in settings}
    is_expanded = any(keyword.value is None for keyword in keywords.values())
    audit.changes.append(TranslateOptions(place, audit.target, settings, frozenset(overrides), is_expanded))


def _check_row(audit: Audit, keyword: Keyword, beside: dict[str, Keyword], values: dict[Keyword, Values]) -> None:
    row, given, node = BY_NAME[keyword.name], values[keyword], keyword.value or keyword.place
    if row.rewrite is Rewrite.HELD and not (given and given <= {Const(row.default), NONE}):
        partners = [beside[name] for name in row.like if name in beside]
        is_equal = any(_text(partner) == _text(keyword) for partner in partners)
        are_all_off = bool(partners) and all(values[each] <= OFF for each in [keyword, *partners])
        if not is_equal and not are_all_off and not (row.like and given == {Const(False)} and not audit.may_offload):
            audit.doubt(held_back.OPTIONS, node, f"torch has nothing for this value of `{row.name}`")
    if row.rewrite is Rewrite.KEPT:
        audit.need(row.name)
    if keyword.value and row.name not in _EVALUATED_ONCE and not audit.run.project_calls.isdisjoint(ast.walk(node)):
        audit.doubt(held_back.OPTIONS, node, f"`{row.name}` would not be evaluated exactly once")
    is_real = all(isinstance(group, Outside) and group.path.startswith("torch.distributed.") for group in given)
    if row.name == "process_group" and not is_real and not given <= _WORLD:
        audit.refuse(held_back.OPTIONS, node, "`process_group` may be None or a stand-in")


def _text(keyword: Keyword) -> str:
    if keyword.value:
        return syntax.text_of(keyword.value)
    assert isinstance(keyword.place, ast.Call)  # Of `asdict`.
    return f"{syntax.text_of(keyword.place.args[0])}.{keyword.name}"


def _setting(keyword: Keyword, given: Values) -> Setting:
    if keyword.name == "process_group" and given and given <= _WORLD:
        return Setting("None", is_literal=True)
    if isinstance(keyword.value, ast.Constant):
        return Setting(_text(keyword), is_literal=True, value=keyword.value.value)
    is_dtype = all(isinstance(value, Outside) and vocabulary.is_dtype(value.path) for value in given or [NONE])
    return Setting(_text(keyword), may_be_none=not is_dtype)


EXAMPLES = [
    Example(
        "inference with offload",
        """
        options = dict(mixed_precision=True, cpu_offload=True, state_dict_device=torch.device("cpu"))
        net = nn.Sequential(mlp(), mlp())
        net.register_parameter("spare", nn.Parameter(torch.ones(2)))
        with enable_wrap(wrapper_cls=FSDP, **options):
            for name, child in net.named_children():
                setattr(net, name, wrap(child))
            model = wrap(net)
        with torch.no_grad():
            print(model(batch(0)).sum().item())
        save(model)
        """,
    ),
    Example("no keys in sight", "fit(FSDP(mlp(), **dict([('verbose', False)])))", "fs_compat FS302"),
    Example("options by position", "FSDP(mlp(), None, True)", "fs_compat FS302", runs=False),
    Example(
        "a family in two places",
        "fit(partial(FSDP, mixed_precision=True)(mlp(), fp32_reduce_scatter=True))",
        "fs_compat FS302",
    ),
    Example(
        "a dict that is also read",
        "options = {'verbose': False}\nprint(options)\nfit(FSDP(mlp(), **options))",
        "fs_compat FS302",
    ),
    Example("an unknown option", "FSDP(mlp(), ssd_offload=True)", "fs_compat FS302", runs=False),
    Example(
        "an item that torch has no key for",
        "options = {}\noptions['bucket_cap_mb'] = 25\nfit(FSDP(mlp(), **options))",
        "fs_compat FS302",
    ),
    Example("a row that holds back", "fit(FSDP(mlp(), gradient_predivide_factor=8.0))", "fs_compat FS302"),
    Example(
        "a dropped value with an effect",
        "def size():\n    print('asked')\n    return 25\n\nfit(FSDP(mlp(), bucket_cap_mb=size()))",
        "fs_compat FS302",
    ),
    Example(
        "a group that may be None",
        "fit(FSDP(mlp(), process_group=dist.new_group([0, 1]) if os.sep else None))",
        "fs_compat FS302",
    ),
]
