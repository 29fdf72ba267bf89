"""On the CPU, Pipe gives fairscale's numbers bit for bit, and has nothing to warn of."""

import pytest
import torch
from torch import nn

from tests.pipe.models import MODES, blocks, pipe_of, sentences, train_and_evaluate, translator
from tests.support.equality import assert_same
from tests.support.libraries import Library

every_mode = pytest.mark.parametrize("mode", MODES)


def compare(job):
    results = []
    for library in ["fs_compat", "fairscale"]:
        torch.manual_seed(0)
        results.append((job(Library(library)), torch.get_rng_state()))
    assert_same(*results)
    return results[0][0]


@every_mode
@pytest.mark.parametrize(("balance", "chunks"), [([4, 4, 4], 4), ([1, 9, 2], 3), ([12], 4), ([6, 6], 1)])
def test_dropout(mode, balance, chunks):
    compare(lambda lib: train_and_evaluate(pipe_of(lib, blocks(), balance, chunks=chunks, checkpoint=mode)))


@every_mode
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}])
def test_deferred_batch_norm(mode, options):
    def job(lib):
        model = blocks(norm=lambda width: nn.BatchNorm1d(width, **options))
        return train_and_evaluate(pipe_of(lib, model, [5, 7], chunks=4, checkpoint=mode, deferred_batch_norm=True))

    compare(job)


@every_mode
@pytest.mark.parametrize("tied", [False, True])
def test_tuples_with_masks_and_tokens(mode, tied):
    def job(lib):
        return train_and_evaluate(pipe_of(lib, translator(tied), [1, 2, 2, 1], chunks=4, checkpoint=mode), sentences)

    compare(job)
