"""`enable_wrap`, `wrap` and `auto_wrap` choose as fairscale's do, and take the older spellings."""

import functools

import fairscale.nn
import pytest
from torch import nn

import fs_compat.nn
from fs_compat.nn import auto_wrap, default_auto_wrap_policy, enable_wrap, wrap
from fs_compat.utils.testing import DummyProcessGroup

LIBRARIES = fs_compat.nn, fairscale.nn


class Marked(nn.Module):
    def __init__(self, module, **options):
        super().__init__()
        self.inner, self.options = module, options

    def extra_repr(self):
        return repr(self.options)


def model():
    layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(8, 8), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))])
    layers[0].wrapper_config = {"a": "config", "b": "config"}
    return nn.Sequential(nn.Linear(2, 2), layers, nn.MultiheadAttention(8, 2))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"min_num_params": 1},
        {"min_num_params": 30},
        {"min_num_params": 30, "skip_params_check_for_root": True},
        {"min_num_params": 30, "force_leaf_modules": {nn.ModuleList}, "exclude_wrap_modules": {nn.Linear}},
        None,
    ],
)
def test_auto_wrap_chooses_as_fairscale_does(settings):
    results = []
    for library in LIBRARIES:
        by_size = functools.partial(library.default_auto_wrap_policy, **settings or {})
        with library.enable_wrap(library.config_auto_wrap_policy if settings is None else by_size, wrapper_cls=Marked):
            results.append(repr(library.auto_wrap(model(), b="call")))
    assert results[0] == results[1]
    assert ("Marked" in results[0]) == (settings != {})


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_context(library):
    layer = model()[1][0]
    assert library.wrap(layer) is layer and library.auto_wrap(layer) is layer
    with pytest.raises(NotImplementedError), library.enable_wrap(wrapper_cls=Marked, a=0, b=0, c="context"):
        assert library.wrap(layer, b="call").options == {"a": "config", "b": "call", "c": "context"}
        with pytest.raises(AssertionError):
            library.auto_wrap(nn.Sequential(Marked(layer)))
        with library.enable_wrap(wrapper_cls=Marked):
            pass
    assert library.wrap(layer) is layer


def test_a_factory_as_wrapper_cls():
    with enable_wrap(wrapper_cls=functools.partial(Marked, a=1)):
        assert auto_wrap(model()[1], min_num_params=50)[1].options == {"a": 1}


def test_older_spellings():
    with enable_wrap(process_group=DummyProcessGroup(0, 1)):
        assert isinstance(wrap(nn.Tanh()), fs_compat.nn.FullyShardedDataParallel)
    with enable_wrap():
        marked = wrap(nn.Linear(2, 2), cls=Marked, activation_checkpoint=True)
        assert marked.options == {} and "forward" in vars(marked.inner)
        assert "forward" not in vars(wrap(nn.Linear(2, 2), cls=Marked, activation_checkpoint=False).inner)

    def old_policy(module, recurse, unwrapped_params):
        return default_auto_wrap_policy(module, recurse, unwrapped_params, min_num_params=30)

    with enable_wrap(wrapper_cls=Marked):
        assert repr(auto_wrap(model(), old_policy)) == repr(auto_wrap(model(), min_num_params=30)) != repr(model())


def test_options_passed_by_position():
    with pytest.raises(TypeError, match=r"enable_wrap\(\*\*options\)"), enable_wrap({"mixed_precision": True}):
        pass


def test_auto_wrap_bn_only_marks_when_asked():
    from fs_compat.nn.data_parallel import auto_wrap_bn

    norm = nn.BatchNorm1d(2)
    assert auto_wrap_bn(nn.Sequential(norm), wrap_it=False)[0] is norm
    assert (
        norm.wrapper_config == fairscale.nn.data_parallel.auto_wrap_bn(nn.BatchNorm1d(2), wrap_it=False).wrapper_config
    )
    with pytest.raises(AssertionError, match="assert_on_collision"):
        auto_wrap_bn(norm)
    assert auto_wrap_bn(norm, single_rank_pg=True, assert_on_collision=False).world_size == 1
