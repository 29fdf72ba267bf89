"""Trace the options of a sharding call back to the places where they are written down."""

import ast
import dataclasses
import itertools

from codemods.analysis import syntax
from codemods.analysis.flow import library
from codemods.analysis.flow.calls import parameters
from codemods.analysis.flow.values import Box, Class, Const, Func, Instance, Method, Value, Values, only
from codemods.analysis.models import Models
from codemods.analysis.review import Review, quote
from codemods.report.catalog import held_back

_MOST_COMBINATIONS = 64


@dataclasses.dataclass(frozen=True)
class Entry:
    """`node` is None for a dataclass's field that `asdict` passes on."""

    text: str
    values: frozenset[Value]
    node: ast.expr | None = None


@dataclasses.dataclass(eq=False)
class Literal:
    """Options written in one place: a call's keywords, a dict display, an item assignment or an `asdict` call."""

    node: ast.AST
    entries: dict[str, Entry]
    is_mutation: bool = False
    is_expanded: bool = False


Combinations = list[list[Literal]]  # Alternatives, each of literals that apply together; later ones override.


def combine(*parts: Combinations) -> Combinations:
    product = itertools.islice(itertools.product(*parts), _MOST_COMBINATIONS)
    return [list(itertools.chain(*choice)) for choice in product]


class Tracer:
    def __init__(self, models: Models, review: Review) -> None:
        self._models, self._flow, self._review = models, models.flow, review
        self.literals: dict[ast.AST, Literal] = {}
        self._boxes: dict[Box, Combinations] = {}

    def of_call(self, call: ast.Call, skipped: frozenset[str] = frozenset()) -> Combinations:
        entries = {item.arg: item.value for item in call.keywords if item.arg and item.arg not in skipped}
        unpacked = [self._of_expression(item.value) for item in call.keywords if item.arg is None]
        return combine(*unpacked, [[self._literal(call, entries)]])

    def _literal(self, node: ast.AST, entries: dict[str, ast.expr], is_mutation: bool = False) -> Literal:
        if node not in self.literals:
            self.literals[node] = Literal(
                node, {name: self.entry(value) for name, value in entries.items()}, is_mutation
            )
        return self.literals[node]

    def entry(self, value: ast.expr) -> Entry:
        return Entry(syntax.text_of(value), frozenset(self._flow.of(value)), value)

    def _untraceable(self, node: ast.AST) -> Combinations:
        self._review.refuse(held_back.OPTIONS, node, f"the options in {quote(node)} cannot be traced to their keys")
        return [[]]

    def _of_expression(self, node: ast.expr) -> Combinations:
        values = self._flow.of(node) - {Const(None)}
        boxes = sorted(only(Box, values), key=lambda box: syntax.start(box.site))
        if not boxes or len(boxes) < len(values) or any(box.kind != "dict" for box in boxes):
            return self._untraceable(node)
        return [combination for box in boxes for combination in self._of_box(box)]

    def _of_box(self, box: Box) -> Combinations:
        if box not in self._boxes:
            self._boxes[box] = [[]]  # A dict may be rebuilt from itself.
            self._boxes[box] = combine(self._of_origin(box.site), *self._uses_of(box))
        return self._boxes[box]

    def _of_origin(self, site: ast.AST) -> Combinations:
        if isinstance(site, ast.Dict):
            keys = [key for key in site.keys if key]
            if not all(isinstance(key, ast.Constant) and isinstance(key.value, str) for key in keys):
                return self._untraceable(site)
            pairs = list(zip(site.keys, site.values, strict=True))
            entries = {str(key.value): value for key, value in pairs if isinstance(key, ast.Constant)}
            return combine(
                *(self._of_expression(v) for key, v in pairs if key is None), [[self._literal(site, entries)]]
            )
        if isinstance(site, ast.BinOp):
            return combine(self._of_expression(site.left), self._of_expression(site.right))
        if isinstance(site, ast.arg):
            return self._of_keyword_parameter(site)
        if isinstance(site, ast.Call) and self._flow.paths(site.func) & library.DICTS:
            return combine(*map(self._of_expression, site.args), self.of_call(site))
        if isinstance(site, ast.Call) and len(site.args) == 1 and syntax.dotted(site.args[0]):
            return self._of_dataclass(site, site.args[0])
        return self._untraceable(site)

    def _of_keyword_parameter(self, parameter: ast.arg) -> Combinations:
        function = syntax.parent(syntax.parent(parameter))
        assert isinstance(function, syntax.Function)
        named = frozenset(each.arg for each in parameters(function))
        found: Combinations = []
        for call in sorted(self._flow.callers.get(function, ()), key=syntax.start):
            callees = self._flow.of(call.func) if isinstance(call, ast.Call) else set()
            targets = {callee.node for callee in callees if isinstance(callee, Func | Class)}
            if (
                not isinstance(call, ast.Call)
                or len(targets) != 1
                or not all(isinstance(c, Func | Class) for c in callees)
            ):
                return self._untraceable(parameter)
            found += self.of_call(call, named) if self._models.runs(call) else []
        return found or self._untraceable(parameter)

    def _of_dataclass(self, site: ast.Call, source: ast.expr) -> Combinations:
        instances = only(Instance, self._flow.of(source))
        if len({instance.cls for instance in instances}) != 1 or not self._flow.dataclass_fields(instances[0].cls):
            return self._untraceable(site)
        entries = {
            name: Entry(f"{syntax.text_of(source)}.{name}", frozenset(self._flow.attribute(instances[0], name, site)))
            for name in self._flow.dataclass_fields(instances[0].cls)
        }
        return [[self.literals.setdefault(site, Literal(site, entries, is_expanded=True))]]

    def _uses_of(self, box: Box) -> list[Combinations]:
        """The changes made to a dict. It is translated in place, so nothing else may look inside it."""
        changes: list[Combinations] = []
        uses = [node for node, values in self._flow.evaluated() if box in values and self._models.runs(node)]
        for node in sorted(uses, key=syntax.start):
            above = syntax.parent(node)
            if isinstance(above, ast.Subscript) and isinstance(above.ctx, ast.Store) and self._is_dict(node):
                key, value = above.slice, syntax.assigned_value(above)
                if isinstance(key, ast.Constant) and isinstance(key.value, str) and value and syntax.assigned_to(value):
                    changes.append([[self._literal(syntax.parent(above), {key.value: value}, is_mutation=True)]])
                    continue
            elif syntax.last_name(above) == "update" and (call := syntax.call_of(above)) and self._is_dict(node):
                changes.append(combine(*map(self._of_expression, call.args), self.of_call(call)))
                for literal in itertools.chain(*changes[-1]):
                    literal.is_mutation = True
                continue
            elif self._only_moves(node):
                continue
            self._review.refuse(held_back.OPTIONS, node, f"the options in {quote(node)} are also used here")
        return changes

    def _is_dict(self, node: ast.AST) -> bool:
        return all(isinstance(value, Box) or value == Const(None) for value in self._flow.of(node))

    def _only_moves(self, node: ast.AST) -> bool:
        above, call = syntax.parent(node), syntax.call_taking(node)
        if call:
            callees: Values = self._flow.of(call.func)
            is_project = all(isinstance(callee, Func | Class) for callee in callees)
            is_update = all(isinstance(callee, Method) and callee.name == "update" for callee in callees)
            is_legacy = any(self._models.legacy_callees(call.args[0] if self._is_partial(call) else call.func))
            return is_project or is_update or is_legacy or bool(self._flow.paths(call.func) & library.DICTS)
        if isinstance(above, ast.Dict):
            return any(key is None and value is node for key, value in zip(above.keys, above.values, strict=True))
        if isinstance(above, ast.Return):
            return syntax.function_of(above) not in self._flow.uncalled
        if isinstance(above, ast.Compare):
            return syntax.is_tested(node)
        moves = (ast.Assign, ast.AnnAssign, ast.Expr, ast.BinOp, ast.Lambda, ast.IfExp, ast.BoolOp, ast.arguments)
        return syntax.last_name(above) == "copy" or (isinstance(above, moves) and not syntax.is_tested(node))

    def _is_partial(self, call: ast.Call) -> bool:
        return bool(call.args) and self._models.is_external(call.func, "functools.partial")

    def check_unpacking(self) -> None:
        """A dict of options must not be unpacked into anything but sharding calls and other dicts of options."""
        for node, values in self._flow.evaluated():
            above = syntax.parent(node)
            is_unpacked = isinstance(above, ast.keyword) and above.arg is None
            user = syntax.parent(above) if is_unpacked else above if isinstance(above, ast.Dict | ast.BinOp) else None
            is_option_user = user in self.literals or Box(user or node, "dict") in self._boxes
            if user and not is_option_user and self._models.runs(node) and not values.isdisjoint(self._boxes):
                self._review.refuse(held_back.OPTIONS, node, f"the options in {quote(node)} are also used here")
