"""End the training loop early, and see which changed and doubted statements run.

Most scripts save only after their loop, and saving is where a migration goes wrong most easily. So the project's files
are compiled, in memory, with a check at the top of each loop. After the last step it ends the loops that the step was
taken in, and the script goes on from there.
"""

from __future__ import annotations

import ast
import builtins
import importlib.machinery
import os
import runpy
import sys
import types
from collections.abc import Callable
from typing import Any

from .journal import Journal
from .protocol import Job

_NAME = "__fs_migrate__"
_IF_MAIN = ast.dump(ast.parse('__name__ == "__main__"', mode="eval").body)
_NOT_WATCHED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Try, ast.Global, ast.Nonlocal)


class Training:
    """The project's code reaches this object by a built-in name."""

    def __init__(self, job: Job, journal: Journal) -> None:
        self.left_early = False
        # The recorders replace these two once torch is imported.
        self.watch_forward: Callable[[Any, object], Any] = lambda forward, owner: forward
        self.watch_result: Callable[[str, object], None] = lambda function, result: None
        self._journal = journal
        self._last_step_lines: dict[types.FrameType, int] = {}
        setattr(builtins, _NAME, self)
        loader: Any = importlib.machinery.SourceFileLoader
        compile_source = loader.source_to_code

        def with_checks(source: Any, path: Any) -> Any:
            if not str(path).startswith(job["copy"] + os.sep) or not isinstance(source, bytes):
                return source
            file = os.path.relpath(path, job["copy"])
            checks = _Checks(file, set(job["watched"].get(file, [])), set(job["doubted"].get(file, [])))
            tree = checks.visit(ast.parse(source, path))
            if file in job["watched"]:
                journal.write_once("loaded", file=file, lines=checks.watched)
            return ast.fix_missing_locations(tree)

        def compile_with_checks(self: Any, source: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
            return compile_source(self, with_checks(source, path), path, *args, **kwargs)

        loader.source_to_code = compile_with_checks
        # A spawned rank gets the main script through runpy.
        vars(runpy)["compile"] = lambda source, path, mode: compile(with_checks(source, path), path, mode, 0, True)

    def end_loops(self) -> None:
        """End those that are running now, each when it next comes round."""
        frame: types.FrameType | None = sys._getframe()
        while frame:
            self._last_step_lines[frame] = frame.f_lineno
            frame = frame.f_back

    def forward_of(self, owner: Any) -> Any:
        return self.watch_forward(owner.forward, owner)

    def leave(self, first_line: int, last_line: int) -> bool:
        if not first_line <= self._last_step_lines.get(sys._getframe(1), 0) <= last_line:
            return False
        self.left_early = True
        self._journal.write_once("left_loop")
        return True

    def ran(self, file: str, line: int) -> None:
        self._journal.write_once("ran", file=file, line=line)

    def reached(self, file: str, line: int) -> None:
        self._journal.write_once("reached", file=file, line=line)


class _Checks(ast.NodeTransformer):
    def __init__(self, file: str, changed: set[int], doubted: set[int]) -> None:
        self.watched: list[int] = []
        self._file = file
        self._changed = changed
        self._doubted = doubted

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr):  # Holds no statement, and may be nested too deeply to recurse.
            _watch_calls_of_forward(node)
            return node
        if not isinstance(node, ast.stmt):
            return self.generic_visit(node)
        is_watched = self._is_watched(node)
        if isinstance(node, ast.If) and ast.dump(node.test) == _IF_MAIN:
            _watch_result(node.body[-1])
        self.generic_visit(node)
        if isinstance(node, (ast.For, ast.While)):
            node.body.insert(0, _statement(f"if {_NAME}.leave({node.lineno}, {node.end_lineno}): break", node))
        marks = self._marks_of_doubts(node)
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):  # To define a function is not to run it.
            start = int(ast.get_docstring(node) is not None)
            node.body[start:start], marks = marks, []
        if is_watched:
            self.watched.append(node.lineno)
            marks.append(_statement(f"{_NAME}.ran({self._file!r}, {node.lineno})", node))
        return [*marks, node]

    def _marks_of_doubts(self, node: ast.stmt) -> list[ast.stmt]:
        """For those of its lines that no statement inside it has taken."""
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
        lines = [line for line in self._doubted if first <= line <= (node.end_lineno or first)]
        self._doubted.difference_update(lines)
        return [_statement(f"{_NAME}.reached({self._file!r}, {line})", node) for line in lines]

    def _is_watched(self, node: ast.stmt) -> bool:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, _NOT_WATCHED) or getattr(node, "module", None) == "__future__":
            return False
        body = getattr(node, "body", None)
        last_line = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
        return not self._changed.isdisjoint(range(node.lineno, last_line + 1))


def _watch_calls_of_forward(expression: ast.expr) -> None:
    """`model.forward(x)` passes by every hook of torch's."""
    for call in list(ast.walk(expression)):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr == "forward":
            call.func = _own_call("forward_of", call.func, call.func.value)


def _watch_result(last: ast.stmt) -> None:
    """What `main()` returns is a result, though this script drops it."""
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call) and isinstance(last.value.func, ast.Name):
        last.value = _own_call("watch_result", last.value, ast.Constant(last.value.func.id), last.value)


def _own_call(method: str, place: ast.expr, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_NAME, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), place)


def _statement(code: str, place: ast.stmt) -> ast.stmt:
    statement = ast.parse(code).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement
