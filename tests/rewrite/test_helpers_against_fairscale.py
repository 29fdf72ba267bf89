"""The helpers, as a project gets them, pass the runtime's own tests against fairscale."""

import functools
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

from tests.checkpointing import test_same_as_fairscale as checkpointing
from tests.checkpointing import test_same_as_unwrapped as unwrapped
from tests.checkpointing.modules import Custom, Pair, batch, gradients, mlp
from tests.helpers.scenarios import Scenarios
from tests.model_parallel import test_layers, test_random
from tests.rewrite.standalone import HelperLibrary, helpers
from tests.support.equality import TOLERANCE, assert_same
from tests.support.libraries import on_fairscale
from tests.support.ranks import on_ranks

SUITES = {
    "checkpointing": (checkpointing.scenario, [1], 0.0),
    "sharded": (checkpointing.sharded, [1, 2], TOLERANCE[torch.float32]),
    "layers": (test_layers.scenario, [1, 2, 3], 0.0),
    "random": (test_random.scenario, [2], 0.0),
}
# In these, the helper does as fairscale did, and fs_compat as the unwrapped module does.
LIKE_FAIRSCALE = [
    "a_forward_assigned_to_the_instance",
    "batchnorm_used_twice",
    "instancenorm_updates_once",
    "one_tensor_passed_twice_stays_one",
    "a_loss_stored_on_the_module",
    "a_loss_that_a_hook_keeps",
]
# These need what fairscale lacked, and the helper lacks too: nested gradients, a copy of a cache, forward's signature.
BEYOND_FAIRSCALE = [
    "nested_results",
    "packed_sequences",
    "a_cache_passed_in_is_filled_once",
    "same_object_type_names_and_signature",
]
LIKE_UNWRAPPED = [
    name.removesuffix("-reentrant")
    for name in unwrapped.scenario
    if name.endswith("-reentrant") and name.removesuffix("-reentrant") not in LIKE_FAIRSCALE + BEYOND_FAIRSCALE
]


@functools.cache
def on_helpers(suite):
    """The suite's scenarios, with the helpers in place of the library."""
    helpers()
    original, twin = SUITES[suite][0], HelperLibrary()
    scenarios = Scenarios(lambda lib: original.stand_ins(twin))
    for name in original.with_oracle():
        scenarios[name] = lambda lib, name=name: original[name](twin)
    return scenarios


@pytest.mark.parametrize(
    ("suite", "name", "world_size"),
    [
        (suite, name, size)
        for suite, (each, sizes, _) in SUITES.items()
        for name in each.with_oracle()
        for size in sizes
    ],
)
def test_matches_fairscale(suite, name, world_size):
    original, _, tolerance = SUITES[suite]
    assert_same(on_helpers(suite).ours(name, world_size), original.theirs(name, world_size), tolerance)


def wrapped_and_not(name, offload, lib):
    library = HelperLibrary() if lib.name == "fs_compat" else lib
    return unwrapped.scenario[f"{name}-{'offloaded' if offload else 'default'}"](library)


cases = Scenarios()
for name in [*LIKE_FAIRSCALE, *LIKE_UNWRAPPED]:
    for offload in (False, True):
        case = functools.partial(wrapped_and_not, name, offload)
        case.__name__ = f"{name}-{offload}"
        (cases if name in LIKE_FAIRSCALE else cases.without_oracle)(case)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", LIKE_UNWRAPPED)
def test_changes_nothing_but_memory(name, offload):
    checkpointed, expected = cases.ours(f"{name}-{offload}")[0]
    if name == "results_of_any_type":  # As on fairscale, a list comes back as a tuple.
        expected = [(kind.replace("list", "tuple"), rest) for kind, rest in expected[0]], expected[1]
    assert_same(checkpointed, expected)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", LIKE_FAIRSCALE)
def test_keeps_what_programs_on_fairscale_may_rely_on(name, offload):
    assert_same(cases.ours(f"{name}-{offload}"), cases.theirs(f"{name}-{offload}"))


@pytest.mark.parametrize("pack", [tuple, list, Pair._make])
def test_a_tensor_nested_in_a_tuple_gets_no_gradient_as_on_fairscale_but_with_a_warning(pack):
    def job(lib):
        torch.manual_seed(0)
        net = lib.checkpoint_wrapper(Custom(lambda self, x: pack([self.linear(x), {"aux": self.linear(x).sum()}])))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            output, extras = net(batch())
            (output.sum() + extras["aux"]).backward()
        return gradients(net), any("nested" in str(warning.message) for warning in caught)

    [(ours, warned)], [(theirs, _)] = on_ranks(lambda: job(HelperLibrary()), 1), on_fairscale(job, 1)
    assert_same(ours, theirs)
    assert warned


def test_a_module_and_its_activations_are_freed_without_the_garbage_collector():
    def job():
        gc.disable()
        net = helpers().checkpoint_wrapper(Custom(lambda self, x: {"hidden": self.linear(x)}))
        x = batch(0, True) * 2
        output = net(x)["hidden"]
        references = [weakref.ref(each) for each in (net, x, output)]
        del net, x, output
        return [reference() is None for reference in references]

    assert on_ranks(job, 1) == [[True] * 3]


def test_it_can_be_compiled():
    def job():
        results = []
        for wrap in (helpers().checkpoint_wrapper, lambda module: module):
            torch.manual_seed(0)
            results.append(unwrapped.compiled(mlp(wrap(mlp(nn.BatchNorm1d(8))))))
        return results

    assert_same(*on_ranks(job, 1)[0])


def tiny_model(lib):
    layers = lib.module("nn.model_parallel.layers")
    lib.module("nn.model_parallel").initialize_model_parallel(1)
    assert lib.module("nn.model_parallel.initialize").model_parallel_is_initialized()
    torch.manual_seed(0)
    net = nn.Sequential(
        layers.VocabParallelEmbedding(8, 4), layers.ColumnParallelLinear(4, 6), layers.RowParallelLinear(6, 8)
    )
    logits = net(torch.arange(8))
    tokens = torch.multinomial(logits.softmax(-1), 1)
    lib.module("nn.model_parallel").vocab_parallel_cross_entropy(logits, torch.arange(8)).sum().backward()
    return tokens, gradients(net)


def test_one_rank_needs_no_process_group():
    assert_same(on_ranks(lambda: tiny_model(HelperLibrary()), 1, init_group=False), on_fairscale(tiny_model, 1))


def test_several_ranks_do():
    def job():
        with pytest.raises(AssertionError, match="init_process_group"):
            helpers().initialize_model_parallel(2)

    on_ranks(job, 1, init_group=False)
