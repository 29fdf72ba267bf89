"""End the training loop early, and see which changed statements run.

Most scripts save only after their loop, and saving is where a migration goes wrong most easily. So the project's files
are compiled, in memory, with a check at the top of each loop. After the last step it ends the loops that the step was
taken in, and the script goes on from there.
"""

import ast
import builtins
import importlib.machinery
import os
import sys
import types
from typing import Any

from .journal import Journal
from .protocol import Job

_NAME = "__fs_migrate__"
_NOT_WATCHED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Try, ast.Global, ast.Nonlocal)


class Training:
    def __init__(self, job: Job, journal: Journal) -> None:
        self.left_early = False
        self._journal = journal
        self._last_step_lines: dict[types.FrameType, int] = {}
        setattr(builtins, _NAME, self)
        loader: Any = importlib.machinery.SourceFileLoader
        compile_source = loader.source_to_code

        def compile_with_checks(self: Any, source: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
            if str(path).startswith(job["copy"] + os.sep) and isinstance(source, bytes):
                file = os.path.relpath(path, job["copy"])
                checks = _Checks(file, set(job["watched"].get(file, [])))
                source = ast.fix_missing_locations(checks.visit(ast.parse(source, path)))
                if file in job["watched"]:
                    journal.write_once("loaded", file=file, lines=checks.watched)
            return compile_source(self, source, path, *args, **kwargs)

        loader.source_to_code = compile_with_checks

    def last_step_taken(self) -> None:
        frame: types.FrameType | None = sys._getframe()
        while frame:
            self._last_step_lines[frame] = frame.f_lineno
            frame = frame.f_back

    def leave(self, first_line: int, last_line: int) -> bool:
        if not first_line <= self._last_step_lines.get(sys._getframe(1), 0) <= last_line:
            return False
        self.left_early = True
        self._journal.write_once("left_loop")
        return True

    def ran(self, file: str, line: int) -> None:
        self._journal.write_once("ran", file=file, line=line)


class _Checks(ast.NodeTransformer):
    def __init__(self, file: str, changed: set[int]) -> None:
        self.watched: list[int] = []
        self._file = file
        self._changed = changed

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr):  # Holds no statement, and may be nested too deeply to walk.
            return node
        if not isinstance(node, ast.stmt):
            return self.generic_visit(node)
        is_watched = self._is_watched(node)
        self.generic_visit(node)
        if isinstance(node, ast.For | ast.While):
            node.body.insert(0, _statement(f"if {_NAME}.leave({node.lineno}, {node.end_lineno}): break", node))
        if not is_watched:
            return node
        self.watched.append(node.lineno)
        return [_statement(f"{_NAME}.ran({self._file!r}, {node.lineno})", node), node]

    def _is_watched(self, node: ast.stmt) -> bool:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, _NOT_WATCHED) or getattr(node, "module", None) == "__future__":
            return False
        body = getattr(node, "body", None)
        last_line = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
        return not self._changed.isdisjoint(range(node.lineno, last_line + 1))


def _statement(code: str, place: ast.stmt) -> ast.stmt:
    statement = ast.parse(code).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement
