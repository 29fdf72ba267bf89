"""After `install()`, fairscale's names are fs_compat's."""

import importlib
import importlib.metadata
import importlib.util
import os
import pickle
import sys

import pytest
import torch

import fs_compat
from fs_compat._tables import names
from tests.helpers.scenarios import Scenarios, error_of
from tests.optim.training import batch
from tests.support.equality import assert_same
from tests.support.libraries import on_fairscale, on_fs_compat


def install(lib=None):
    """The tests' process has imported the real one."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "fairscale"]:
        del sys.modules[name]
    fs_compat.install()


scenario = Scenarios(install)


@scenario
def functions_that_share_a_modules_name(lib):
    import fairscale.nn.wrap.auto_wrap
    from fairscale.nn import wrap
    from fairscale.nn.wrap import auto_wrap

    return [value.__name__ for value in (fairscale.nn.wrap, wrap, auto_wrap, fs_compat.nn.wrap) if callable(value)]


def test_a_function_is_not_replaced_by_the_module_of_its_name():
    assert scenario.ours("functions_that_share_a_modules_name") == [["wrap", "wrap", "auto_wrap", "wrap"]]


@scenario
def every_module(lib):
    wrong = []
    for path in sorted(names.MODULES, reverse=True):
        alias, real = (names.join(top, path).rstrip(".") for top in ("fairscale", "fs_compat"))
        found = importlib.util.find_spec(alias) is not None
        module = importlib.import_module(alias)
        if not found or module is not sys.modules[real] or module.__spec__.name != real:
            wrong.append(alias)
    return wrong


def test_every_module_is_one_object_under_both_names():
    assert scenario.ours("every_module") == [[]]


@scenario
def what_is_missing(lib):
    missing = ["fairscale.nn.pipe.rpc", "fairscale.experimental", "fairscale.nonsense"]
    return [importlib.util.find_spec(name) for name in missing], [error_of(__import__, name) for name in missing]


def test_a_missing_module_is_not_found_and_its_import_says_what_to_use():
    [(specs, errors)] = scenario.ours("what_is_missing")
    assert specs == [None] * 3
    assert [kind for kind, _ in errors] == ["ModuleNotFoundError"] * 3
    assert "torch.distributed.pipelining" in errors[0][1]


@scenario
def versions_and_a_second_call(lib):
    import fairscale

    before = list(sys.path), list(sys.meta_path), dict(os.environ)
    fs_compat.install()
    distribution = importlib.metadata.distribution("fairscale")
    return (
        distribution.version == fairscale.__version__ >= "0.4.0",
        "stand-in" in distribution.metadata["Summary"],
        before == (sys.path, sys.meta_path, dict(os.environ)),
    )


def test_version_probes_pass_and_a_second_call_changes_nothing():
    assert scenario.ours("versions_and_a_second_call") == [(True, True, True)]


def test_refuses_when_fairscale_is_already_imported():
    path = list(sys.path)
    with pytest.raises(RuntimeError, match=r"already imported.*python -m fs_compat"):
        fs_compat.install()
    assert sys.path == path and sys.modules["fairscale"] is not fs_compat


def test_fairscales_pickles_load(tmp_path):
    def save(lib):
        parallel = lib.module("nn.model_parallel")
        parallel.initialize_model_parallel(2)
        net = torch.nn.Sequential(parallel.ColumnParallelLinear(8, 4), parallel.RowParallelLinear(4, 3))
        lib.module("optim.grad_scaler").amp_definitely_not_available = lambda: False
        others = lib.module("nn.data_parallel").TrainingState.IDLE, lib.module("optim.grad_scaler").ShardedGradScaler()
        others[1]._enabled = False
        (tmp_path / f"{os.environ['RANK']}.pickle").write_bytes(pickle.dumps([net, *others]))
        return net(batch(0, rank=0)).detach()

    def load(lib):
        install()
        lib.module("nn.model_parallel").initialize_model_parallel(2)
        net, *others = pickle.loads((tmp_path / f"{os.environ['RANK']}.pickle").read_bytes())
        assert {type(value).__module__.partition(".")[0] for value in [*net, *others]} == {"fs_compat"}
        return net(batch(0, rank=0)).detach()

    expected = on_fairscale(save, 2)
    assert_same(on_fs_compat(load, 2), expected)
