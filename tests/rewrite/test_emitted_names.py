"""Whatever a rule can write into a file exists."""

import importlib
import re
from pathlib import Path

import pytest

import codemods.editing
from codemods.analysis import changes
from codemods.analysis.sharding.options import FAMILIES
from codemods.editing.members import TEMPLATES
from codemods.editing.registry import RULES
from codemods.engine.emitted import EMITTED
from fs_compat._tables.options import BY_NAME


@pytest.mark.parametrize("key", EMITTED)
def test_the_name_can_be_imported(key):
    module = importlib.import_module(EMITTED[key].module)
    assert hasattr(module, EMITTED[key].name or "__name__")


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_analysis_knows_which_members_need_a_helper(template):
    names = set(re.findall(r"\$(\w+)", TEMPLATES[template])) - {"self", "other", "first", "arguments"}
    assert changes.Member(None, template).needs_helper == bool(names - EMITTED.keys())


def test_every_kind_of_change_has_a_rule():
    for path in Path(codemods.editing.__file__).parent.glob("[a-z]*.py"):
        importlib.import_module(f"codemods.editing.{path.stem}")
    assert set(changes.Change.__subclasses__()) - {changes.MoveImport, changes.NeedOption} <= set(RULES)


def test_every_option_that_reaches_an_engine_is_translated_or_known_to_need_none():
    reaching = {name for name, option in BY_NAME.items() if option.reaches_engine}
    translated = {name for names in FAMILIES.values() for name in names}
    assert reaching - translated == {"disable_reshard_on_root", "compute_device", "gradient_predivide_factor"}
