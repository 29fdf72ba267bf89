"""Whatever a rule can write into a file exists."""

import importlib
from pathlib import Path

import pytest

import codemods.editing
from codemods.analysis import changes
from codemods.editing.registry import RULES
from codemods.engine.emitted import EMITTED
from fs_compat._tables.options import FSDP_OPTIONS, Rewrite
from tests.rewrite.support import rewritten

BESIDE = {"precision": "mixed_precision=True"}


@pytest.mark.parametrize("key", EMITTED)
def test_the_name_can_be_imported(key):
    module = importlib.import_module(EMITTED[key].module)
    assert hasattr(module, EMITTED[key].name or "__name__")


def test_every_kind_of_change_has_a_rule():
    for path in Path(codemods.editing.__file__).parent.glob("[a-z]*.py"):
        importlib.import_module(f"codemods.editing.{path.stem}")
    assert set(changes.Change.__subclasses__()) - {changes.MoveImport, changes.NeedOption} <= set(RULES)


@pytest.mark.parametrize("option", FSDP_OPTIONS, ids=lambda option: option.name)
def test_a_rewrite_does_what_the_options_row_says(tmp_path, option):
    source = f"""
        import torch
        from fairscale.nn import FullyShardedDataParallel as FSDP
        FSDP(torch.nn.Linear(1, 1), {option.name}=torch.distributed.CHOSEN, {BESIDE.get(option.family, "")})
        """
    result = rewritten(tmp_path, source.replace(f"{option.name}=True", ""))
    call = result.text.rpartition("torch.nn.Linear")[2]
    assert ("FS302" in result.codes) == (option.rewrite is Rewrite.HELD)
    assert ("CHOSEN" not in call) == (option.rewrite is Rewrite.DROPPED)
    assert (f"{option.name}=torch.distributed.CHOSEN" in call) == (option.rewrite in (Rewrite.KEPT, Rewrite.HELD))
