"""An importer that cannot be followed holds the sharding back, however it finds the module."""

import pytest

from tests.rewrite.support import rewritten

LIBRARY = """
    # file: lib/nets/__init__.py
    # file: lib/nets/model.py
    import torch
    from fairscale.nn import FullyShardedDataParallel as FSDP
    def build():
        return FSDP(torch.nn.Linear(2, 2))
    # file: lib/pretrain.py
    from nets.model import build
    build().train()
    """


def held_back_at(result):
    return [finding.location.path.name for finding in result.analysis.findings if finding.holds_back]


@pytest.mark.parametrize(
    "importer",
    [
        "from renamed.model import build",  # As `package_dir` or a link would have it.
        "import renamed.model; renamed.model.build()",
        "from renamed.model import *; build()",
        "import importlib; getattr(importlib.import_module(name), 'build')",
    ],
)
def test_under_another_name(tmp_path, importer):
    assert held_back_at(rewritten(tmp_path, f"\n    {importer}{LIBRARY}")) == ["main.py"]


@pytest.mark.parametrize("other", ["from torchvision.models import build", "import other; other.save()"])
def test_other_imports_hold_nothing_back(tmp_path, other):
    assert held_back_at(rewritten(tmp_path, f"\n    {other}{LIBRARY}")) == []


def test_from_outside_a_folder_with_its_own_setup(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    source = f"\n    from lib.nets.model import build{LIBRARY}# file: lib/setup.cfg\n"
    assert held_back_at(rewritten(tmp_path, source, only="lib")) == ["main.py"]
