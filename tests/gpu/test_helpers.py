"""The helpers that a rewrite puts into a project pass the runtime's GPU tests."""

import functools

import pytest

from tests.gpu import test_checkpointing as checkpointing
from tests.gpu import test_model_parallel as model_parallel
from tests.gpu.harness import Cases, assert_like_fairscale
from tests.rewrite.standalone import HelperLibrary
from tests.support.equality import assert_same


def with_helpers(job, lib):
    return job(HelperLibrary())


def twin(cases):
    """The helpers have one form, which is reentrant."""
    jobs = Cases()
    for name, job in cases.jobs.items():
        if "-reentrant" not in name:
            jobs(functools.partial(with_helpers, job), name)
    return jobs


blocks, measures, unwrapped = map(twin, [checkpointing.cases, checkpointing.measures, checkpointing.unwrapped])
layers = twin(model_parallel.cases)


@pytest.mark.parametrize("name", blocks.jobs)
def test_checkpointing_matches_fairscale(name):
    assert_like_fairscale(blocks.outcomes(name, "fsdp1", 1), checkpointing.cases.outcomes(name, "fairscale", 1))


@pytest.mark.parametrize("name", measures.jobs)
def test_checkpointing_needs_no_more_memory_or_waiting(name):
    [ours], [theirs] = measures.outcomes(name, "fsdp1", 1), checkpointing.measures.outcomes(name, "fairscale", 1)
    assert not ours.races
    for new, old in zip(ours.value, theirs.value, strict=True):
        assert all(new[measure] <= old[measure] for measure in old), (new, old)


@pytest.mark.parametrize("name", unwrapped.jobs)
def test_checkpointing_matches_the_unwrapped_module(name):
    [outcome] = unwrapped.outcomes(name, "fsdp1", 1)
    assert not outcome.races
    assert_same(*outcome.value)


@pytest.mark.parametrize("name", layers.jobs)
def test_model_parallelism_matches_fairscale(name):
    ours, theirs = layers.outcomes(name, "fsdp1"), model_parallel.cases.outcomes(name, "fairscale")
    assert_like_fairscale(ours, theirs)
    assert max(outcome.peak for outcome in ours) <= max(outcome.peak for outcome in theirs)
