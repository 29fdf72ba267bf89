"""Each rule's examples end where they say, give fairscale's results there, and reach each of the rule's verdicts."""

import ast
import contextlib
import sys
from pathlib import Path

import pytest
import torch

from codemods import rules
from codemods.analysis import analyse
from codemods.analysis.outcomes import Target
from codemods.files.selection import select
from tests.support.legacy_programs import TARGETS, Program

VERDICTS = {"doubt", "refuse", "note", "respell", "need", "append"}


def name_of(rule):
    return rule.__name__.removeprefix("codemods.rules.")


def program_of(example):
    dtype = torch.float16 if "mixed_precision" in example.code else torch.float32
    return Program(example.name, example.code, example.ends, example.on_fsdp1, dtype)


EXAMPLES = [pytest.param(each, id=f"{name_of(rule)}: {each.name}") for rule in rules.load() for each in rule.EXAMPLES]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example(bench, tmp_path, example, target):
    program = program_of(example)
    if example.runs:
        bench.check(program, target)
    else:
        analysis = analyse(select([program.write(tmp_path)], []), Target(target), unsafe=False)
        program.assert_ends(target, analysis.needs_compat, {finding.kind.code for finding in analysis.findings})


@contextlib.contextmanager
def watching(path, lines, claimed):
    def trace(frame, event, value):
        if frame.f_code.co_filename != path:
            return None
        lines.add(frame.f_lineno)
        if event == "return" and value is True:
            claimed.add(frame.f_code.co_name)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("rule", rules.load(), ids=name_of)
def test_every_check_fires(tmp_path, rule):
    lines, claimed = set(), set()
    for index, example in enumerate(rule.EXAMPLES):
        selection = select([program_of(example).write(tmp_path / str(index))], [])
        for target in TARGETS:
            with watching(rule.__file__, lines, claimed):
                analyse(selection, Target(target), unsafe=False)
    silent = []
    for node in ast.walk(ast.parse(Path(rule.__file__).read_text(encoding="utf-8"))):
        spelled = ast.unparse(node.func).split(".") if isinstance(node, ast.Call) else [""]
        if spelled[0] == "audit" and spelled[-1] in VERDICTS and node.lineno not in lines:
            silent.append(f"line {node.lineno}")
        is_claim = any(ast.unparse(each).startswith("claims") for each in getattr(node, "decorator_list", []))
        if is_claim and node.name not in claimed:
            silent.append(node.name)
    assert silent == []
