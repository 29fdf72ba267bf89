"""The helpers' source, cut down to what a project needs. The modules are read as text, and never imported."""

import ast
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from codemods.engine import syntax
from codemods.engine.emitted import EMITTED
from codemods.engine.syntax import Module
from codemods.files.source import Edit, load_source, read_source
from fs_compat._tables import names

_HELPERS, _RUNTIME = Path(__file__).parents[1] / "helpers", Path(names.__file__).parents[1]
_PARALLEL_MODULES = ("utils", "initialize", "mappings", "layers", "cross_entropy", "random")
# In the order in which they are written out.
SOURCES = [
    _RUNTIME / "_messages.py",
    _RUNTIME / "nn/checkpoint/_passes.py",
    _RUNTIME / "nn/checkpoint/_environment.py",
    _HELPERS / "checkpointing.py",
    *(_RUNTIME / f"nn/model_parallel/{name}.py" for name in _PARALLEL_MODULES),
    _HELPERS / "sharding.py",
]
_PASS_FLAGS = {"is_checkpointing", "is_recomputing"}
_SWITCHES = {"disable_checkpointing", "is_checkpointing_disabled"}
# A name in the helpers -> what a project must use for the code that mentions it to be kept.
OPTIONAL = {
    "offload_to_cpu": {"offload_to_cpu"},
    "maintain_forward_counter": {"maintain_forward_counter"},
    "_marking_the_pass": _PASS_FLAGS,
    "is_checkpointing_disabled": _SWITCHES,
    **{name: {name} for name in ("_cast_root_inputs", "_cast_buffers_once", "_allow_unfreezing")},
    **{name: {name} for name in ("state_dict_device", "state_dict_on_rank_0_only")},
}
# Code that mentions these only feeds the runtime's warnings.
_RUNTIME_ONLY = frozenset({"is_shared", "_count_question", "questions", "calls"})
_WIDTH = 79


@dataclasses.dataclass(frozen=True)
class Style:
    indent: str = "    "
    single_quotes: bool = False


class Helpers:
    def __init__(self, wanted: Iterable[str], *, typed: bool) -> None:
        """`wanted` are the helpers and options that the project names."""
        wanted = set(wanted)
        absent = frozenset(name for name, needs in OPTIONAL.items() if wanted.isdisjoint(needs))
        queue, found = sorted(filter(None, wanted)), {}
        for name in queue:
            if name not in found and (statement := _definition(name, absent, typed)):
                found[name] = statement
                queue += [other for other, _ in _globals_in(statement) if other not in EMITTED]
        self._statements = sorted(
            found.values(), key=lambda each: (SOURCES.index(syntax.module_of(each).path), each.lineno)
        )

    def text(self, spell: Callable[[str], str], style: Style) -> str:
        """`spell` gives the destination's name for a helper, or for something that a helper imports."""
        text, previous = "", None
        for statement in self._statements:
            if previous is not None:
                is_paragraph = not hasattr(statement, "body") and not hasattr(previous, "body")
                text += "\n" if is_paragraph else "\n\n\n"
            text += _respelled(statement, spell)
            previous = statement
        text = re.sub(r"  # type: ignore.*", "", text)
        text = text.replace("\n\n\n    ", "\n\n    ")  # Where a class's annotations stood.
        if style.single_quotes:
            text = re.sub(r'"""(?s:.*?)"""|"([^"\'\n]*)"|"[^"\n]*"', _single_quoted, text)
        return re.sub(r"(?m)^(?:    )+", lambda match: style.indent * (len(match[0]) // 4), text)


def _single_quoted(match: re.Match[str]) -> str:
    return match[0] if match[1] is None else f"'{match[1]}'"


def _definition(name: str, absent: frozenset[str], typed: bool) -> ast.stmt | None:
    """None for an option. Only the file that defines the name is parsed."""
    for path in SOURCES:
        if re.search(rf"(?m)^(def |class )?{name}[ (:]", _source(path).text):
            module = _specialised(path, absent if path.parent == _HELPERS else _RUNTIME_ONLY, typed)
            statements = (syntax.statement_of(binding.node) for binding in module.scope.bindings[name])
            return next(each for each in statements if syntax.parent(each) is module.tree)
    return None


_source = functools.cache(read_source)


@functools.cache
def _specialised(path: Path, absent: frozenset[str], typed: bool) -> Module:
    module = Module(_source(path))
    edits = [*_without(module, absent), *_signatures(module, absent, typed)]
    return Module(load_source(path, module.source.render(sorted(edits, key=lambda edit: edit.start))))


def _without(module: Module, absent: frozenset[str]) -> Iterator[Edit]:
    """Drop each `if`, call, attribute, context and last argument that mentions an absent name."""

    def mentions(node: ast.AST) -> bool:
        return any(syntax.last_name(each) in absent for each in ast.walk(node))

    starts = module.source.line_starts
    for branch in module.all(ast.If):
        if mentions(branch.test):
            yield Edit(starts[branch.lineno - 1], starts[syntax.end(branch)[0]], "")
    for statement in [*module.all(ast.Expr), *module.all(ast.Assign), *module.all(ast.AnnAssign)]:
        is_attribute = isinstance(syntax.parent(statement), ast.ClassDef)
        is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
        if (is_attribute or is_call) and mentions(statement):
            yield Edit(starts[statement.lineno - 1], starts[syntax.end(statement)[0]], "")
    for block in module.all(ast.With):
        kept = [syntax.text_of(item.context_expr) for item in block.items if not mentions(item.context_expr)]
        if len(kept) == len(block.items):
            continue
        if kept:
            yield Edit(module.span(block)[0], starts[block.lineno] - 1, f"with {', '.join(kept)}:")
            continue
        yield Edit(starts[block.lineno - 1], starts[block.lineno], "")
        yield from (Edit(start, start + 4, "") for start in starts[block.lineno : syntax.end(block)[0]])
    for call in module.all(ast.Call):
        if len(call.args) > 1 and mentions(call.args[-1]):
            yield Edit(module.span(call.args[-2])[1], module.span(call.args[-1])[1], "")


def _signatures(module: Module, absent: frozenset[str], typed: bool) -> Iterator[Edit]:
    """Each signature again, on one line if it fits; and the variables without annotations, unless `typed`."""
    starts = module.source.line_starts
    for function in module.all(ast.FunctionDef):
        margin = " " * function.col_offset
        parameters = _parameters(function.args, absent, typed)
        ending = f") -> {syntax.text_of(function.returns)}:" if typed and function.returns else "):"
        header = f"def {function.name}({', '.join(parameters)}{ending}"
        if len(margin + header) > _WIDTH:
            lines = "".join(f"{margin}    {parameter},\n" for parameter in parameters)
            header = f"def {function.name}(\n{lines}{margin}{ending}"
        assert function.returns is not None
        yield Edit(module.span(function)[0], module.span(function.returns)[1] + 1, header)
    for variable in [] if typed else module.all(ast.AnnAssign):
        if syntax.last_name(variable.target) in absent:
            continue
        if variable.value:
            yield Edit(module.span(variable.target)[1], module.span(variable.annotation)[1], "")
        else:
            yield Edit(starts[variable.lineno - 1], starts[variable.lineno], "")


def _parameters(arguments: ast.arguments, absent: frozenset[str], typed: bool) -> list[str]:
    def spelled(parameter: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
        text = stars + (syntax.text_of(parameter) if typed else parameter.arg)
        equals = " = " if typed and parameter.annotation else "="
        return text + equals + syntax.text_of(default) if default else text

    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
    texts = []
    for parameter, default in zip(positional, defaults, strict=True):
        texts += [] if parameter.arg in absent else [spelled(parameter, default)]
        texts += ["/"] if [parameter] == arguments.posonlyargs[-1:] else []
    if arguments.vararg:
        texts.append(spelled(arguments.vararg, stars="*"))
    elif arguments.kwonlyargs:
        texts.append("*")
    texts += map(spelled, arguments.kwonlyargs, arguments.kw_defaults)
    return [*texts, spelled(arguments.kwarg, stars="**")] if arguments.kwarg else texts


def _globals_in(statement: ast.stmt) -> Iterator[tuple[str, int]]:
    """Each top-level name that a definition mentions, its own too, and where."""
    module = syntax.module_of(statement)
    for node in syntax.walk(statement):
        if isinstance(node, ast.Name) and syntax.scope_of(node).owner_of(node.id) is module.scope:
            yield node.id, module.span(node)[0]
        elif isinstance(node, ast.Global):
            yield from ((name, module.source.text.index(name, module.span(node)[0])) for name in node.names)
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name, module.source.text.index(f" {statement.name}", module.span(statement)[0]) + 1


def _respelled(statement: ast.stmt, spell: Callable[[str], str]) -> str:
    """With the comment above it."""
    module = syntax.module_of(statement)
    line = syntax.first_line(statement)
    while module.lines[line - 2].startswith("#"):
        line -= 1
    text, pieces = module.source.text, []
    start = module.source.line_starts[line - 1]
    for name, offset in sorted(_globals_in(statement), key=lambda found: found[1]):
        pieces += [text[start:offset], spell(name)]
        start = offset + len(name)
    return "".join([*pieces, text[start : module.source.line_starts[syntax.end(statement)[0]] - 1]])
