"""--target compat: every form of import moves, and nothing else changes."""

import pytest

from fs_compat._tables import names
from tests.rewrite.support import assert_becomes, assert_unchanged, clean, rewritten

ONLY_THE_NAME_CHANGES = {
    "from": "from fairscale.nn import wrap as w, enable_wrap\n",
    "module": "import fairscale.nn.wrap\nfairscale.nn.wrap(x)\n",
    "alias": "import os, fairscale.nn.model_parallel.initialize as init\ninit._MODEL_PARALLEL_GROUP = None\n",
    "submodule": "from fairscale import nn\nnn.data_parallel.FullyShardedDataParallel\n",
    "star": "from fairscale.nn.wrap.auto_wrap import *\nwrap(x)\n",
    "brackets": "from fairscale.nn import (  # why\n    wrap,  # this\n\n    enable_wrap,\n)\n",
    "backslash": "from fairscale.nn import wrap, \\\n    enable_wrap\n",
    "local": "def f():\n    if x: import fairscale; return f'{fairscale.__version__}'\n",
    "fallback": "try:\n    import fairscale\nexcept ImportError:\n    fairscale = None\nprint(fairscale is None)\n",
    "old path": "from fairscale.utils.testing import DummyProcessGroup\n",
    "probe": "from importlib.util import find_spec\nfind_spec('fairscale')\n",
    "import_module": "import importlib\nimportlib.import_module('fairscale.nn')\n",
    "patch": 'from unittest import mock\nmock.patch("fairscale.nn.wrap.auto_wrap.wrap")\n',
    "wide characters": "s = 'größe'; import fairscale; t = 'größe', fairscale.nn.wrap\n",
}
NOT_THE_LIBRARY = {
    "own module": "from . import fairscale\nfrom .fairscale import wrap\nfrom tango.fairscale import x\nfairscale.nn\n",
    "variable": "fairscale = load()\nfairscale.nn.wrap(x)\n",
    "key": 'REGISTRY["fairscale"] = register("fairscale")\n',
    "prose": '"""Uses fairscale.nn.wrap."""\n# import fairscale\n',
    "longer name": "import fairscale_extras\n",
}


@pytest.mark.parametrize("name", ONLY_THE_NAME_CHANGES)
def test_only_the_name_of_the_library_changes(tmp_path, name):
    source = ONLY_THE_NAME_CHANGES[name]
    result = assert_becomes(tmp_path, source, source.replace("fairscale", "fs_compat"), "compat")
    assert (result.codes, result.analysis.needs_fairscale, result.analysis.needs_compat) == ([], False, True)


@pytest.mark.parametrize("target", ["compat", "fsdp2"])
@pytest.mark.parametrize("name", NOT_THE_LIBRARY)
def test_other_uses_of_the_word_stay(tmp_path, name, target):
    assert assert_unchanged(tmp_path, NOT_THE_LIBRARY[name], target).codes == []


def test_every_name_in_the_table_moves(tmp_path):
    pairs = [(f"fairscale.{module}".rstrip("."), name) for module in names.MODULES for name in names.names_in(module)]
    source = "".join(f"from {module} import {name} as n{index}\n" for index, (module, name) in enumerate(sorted(pairs)))
    assert_becomes(tmp_path, source, source.replace("fairscale", "fs_compat"), "compat")


def test_a_shadowing_parameter_keeps_its_name(tmp_path):
    assert_becomes(
        tmp_path,
        "import fairscale\ndef f(fairscale): return fairscale.nn\nfairscale.nn.wrap\n",
        "import fs_compat\ndef f(fairscale): return fairscale.nn\nfs_compat.nn.wrap\n",
        "compat",
    )


def test_a_statement_is_split_and_comments_follow_their_names(tmp_path):
    before = """
        from fairscale.nn import (
            PipeRPCWrapper,  # pipeline
            checkpoint_wrapper,  # memory
        )
        from fairscale.optim import OSS, Adam; x = 1
        """
    after = """
        from fairscale.nn import (
            PipeRPCWrapper,  # pipeline
        )
        from fs_compat.nn import (
            checkpoint_wrapper,  # memory
        )
        from fairscale.optim import Adam; from fs_compat.optim import OSS; x = 1
        """
    result = assert_becomes(tmp_path, before, after, "compat")
    assert result.codes == ["FS101", "FS101"]
    assert result.analysis.needs_fairscale


def test_one_package_import_serves_both_libraries(tmp_path):
    assert_becomes(
        tmp_path,
        "import fairscale\nfairscale.optim.OSS, fairscale.nn.PipeRPCWrapper\n",
        "import fairscale\nimport fs_compat\nfs_compat.optim.OSS, fairscale.nn.PipeRPCWrapper\n",
        "compat",
    )


def test_the_package_keeps_its_name_where_another_file_takes_it(tmp_path):
    user = "from helper import fairscale\nfairscale.nn.wrap(x)\n# file: helper.py\n"
    assert_becomes(tmp_path, f"{user}import fairscale\n", f"{user}import fs_compat as fairscale\n", "compat")


def test_a_version_probe_asks_for_the_distribution(tmp_path):
    template = 'from importlib.metadata import version\nversion("{}")\n'
    assert_becomes(tmp_path, template.format("fairscale"), template.format("fs-compat"), "compat")


def test_a_string_of_uncertain_meaning_is_reported(tmp_path):
    assert assert_unchanged(tmp_path, 'load("fairscale.nn.FullyShardedDataParallel")\n', "compat").codes == ["FS104"]


MODEL = "# file: model.py\nfrom fairscale.nn import wrap\nwrap(x)\n"
KEPT_TOGETHER = {
    "a pipe uses the model-parallel groups": (
        "from fairscale.nn.model_parallel import initialize_model_parallel\nfrom fairscale.nn.pipe import AsyncPipe\n"
        "initialize_model_parallel(1), AsyncPipe(x)\n",
        "FS102",
    ),
    "a private name shares its module's state": (
        "from fairscale.nn.checkpoint.checkpoint_activations import checkpoint_wrapper, thread_local\n"
        "checkpoint_wrapper(x), thread_local\n",
        "FS102",
    ),
    "an alias of a module also serves a name that stays": (
        "from helper import fnn\nfnn.PipeRPCWrapper, fnn.wrap\n# file: helper.py\nimport fairscale.nn as fnn\n",
        "FS102",
    ),
    "an ignored import": (
        f"import model\nfrom fairscale.nn import enable_wrap  # fs-migrate: ignore\nenable_wrap()\n{MODEL}",
        "FS105",
    ),
    "an ignored file": (
        f"# fs-migrate: ignore\n\nimport model\nfrom fairscale.nn import enable_wrap\nenable_wrap()\n{MODEL}",
        "FS105",
    ),
    "a file that does not parse": (f"import model\nfrom fairscale.nn import enable_wrap\nprint 1\n{MODEL}", "FS102"),
    "a model that may be loaded by name": (
        f"from fairscale.nn import enable_wrap  # fs-migrate: ignore\nenable_wrap()\n{MODEL}",
        "FS105",
    ),
}


@pytest.mark.parametrize("target", ["compat", "fsdp2"])
@pytest.mark.parametrize("name", KEPT_TOGETHER)
def test_a_feature_never_moves_by_halves(tmp_path, name, target):
    source, code = KEPT_TOGETHER[name]
    assert code in assert_unchanged(tmp_path, source, target).codes


@pytest.mark.parametrize(
    "statement",
    ["import model", "from model import*", "from model import(x)", "from .import model", "from model \\\n import x"],
)
def test_a_file_that_was_not_selected_holds_its_group(tmp_path, statement):
    source = f"from fairscale.nn import checkpoint_wrapper\n# file: train.py\n{statement.replace('model', 'main')}\n"
    source += "from fairscale.nn import checkpoint_wrapper\n"
    assert assert_unchanged(tmp_path, source, "compat", only="main.py").codes == ["FS103"]


def test_an_unrelated_broken_file_holds_nothing(tmp_path):
    source = "from fairscale.nn import checkpoint_wrapper\n# file: old.py\nimport fairscale\nprint 1\n"
    assert rewritten(tmp_path, source, "compat").text == clean(source).replace("fairscale", "fs_compat", 1)
