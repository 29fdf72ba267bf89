"""The helpers are fit to be copied into other projects, whole or in part."""

import ast
import builtins
import collections
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from codemods.analysis.to_helpers import BUILTINS_OF_HELPERS
from codemods.editing.helpers import OPTIONAL, SOURCES, Helpers, Style
from codemods.engine import syntax
from codemods.engine.emitted import EMITTED
from codemods.files.source import read_source
from tests.rewrite.standalone import PUBLIC_NAMES, helper_text, helpers

SHARDING = re.findall(r"(?m)^def (\w+)", SOURCES[-1].read_text())
EVERYTHING = [*PUBLIC_NAMES, *SHARDING, "offload_to_cpu", "maintain_forward_counter", "state_dict_device"]


def ruff(*arguments, text):
    command = [sys.executable, "-m", "ruff", *arguments, "--isolated", "--no-cache", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_name_of_the_two_features_has_a_helper():
    assert set(PUBLIC_NAMES) <= vars(helpers()).keys()


def test_each_top_level_name_has_one_meaning():
    meanings = collections.defaultdict(set, {key: {".".join(filter(None, to[:2]))} for key, to in EMITTED.items()})
    for path in SOURCES:
        for name, (binding, *_) in syntax.Module(read_source(path)).scope.bindings.items():
            meaning = syntax.imported_path(binding.node) if isinstance(binding.node, ast.alias) else path
            if not str(meaning).startswith("fs_compat.") and name != "__getattr__":
                meanings[name].add(meaning)
    assert {name: found for name, found in meanings.items() if len(found) > 1} == {}


@pytest.mark.parametrize("width", [79, 88, 120])
@pytest.mark.parametrize("typed", [False, True])
def test_a_formatter_leaves_the_code_alone(width, typed):
    text = Helpers(EVERYTHING, typed=typed).text(str, Style()) + "\n"
    ruff("format", "--diff", f"--line-length={width}", text=text)
    assert max(map(len, text.splitlines())) <= 79


@pytest.mark.parametrize("helper", ["checkpoint_wrapper", "shard"])
def test_any_choice_of_optional_parts_is_sound_python_3_8(helper):
    source = next(path for path in SOURCES if f"def {helper}(" in path.read_text())
    parts = [name for name in OPTIONAL if re.search(rf"\b{name}\b(?!=)", source.read_text())]
    for chosen in (each for count in range(len(parts) + 1) for each in itertools.combinations(parts, count)):
        text = helper_text([helper, *(min(OPTIONAL[name]) for name in chosen)])
        ast.parse(text, feature_version=(3, 8))
        ruff("check", "--select=E,F,I", "--target-version=py38", text=text)
        assert [name for name in OPTIONAL if name in text] == list(chosen)


def test_each_helper_brings_what_it_needs_and_nothing_of_ours():
    for name in [*PUBLIC_NAMES, *SHARDING]:
        text = helper_text([name])
        ruff("check", "--select=F", "--target-version=py38", text=text)
        assert "fs_compat" not in text and "questions" not in text


def test_the_analysis_knows_every_builtin_that_a_script_could_hide():
    tree = ast.parse(Helpers(EVERYTHING, typed=False).text(str, Style()))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & vars(builtins).keys()
    assert {name for name in used if name.islower() and name != "__name__"} <= BUILTINS_OF_HELPERS


def test_the_manual_lists_every_helper_for_sharding():
    manual = (Path(__file__).parents[2] / "docs" / "rewriting.md").read_text(encoding="utf-8")
    assert {name for name in SHARDING if name[0] != "_"} <= set(re.findall(r"`(\w+)`", manual))
