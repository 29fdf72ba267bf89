"""Where fairscale's Pipe is wrong, this one is right, and says so once."""

import pytest
import torch
from torch import nn

from tests.pipe.models import MODES, Apply, Autocast, blocks, pipe_of, rows, train
from tests.support.equality import assert_same
from tests.support.libraries import Library

OURS, THEIRS = Library("fs_compat"), Library("fairscale")


def trained(lib, build, balance, mode, **options):
    """The run's record, and the buffers after it."""
    torch.manual_seed(0)
    pipe = pipe_of(lib, build(), balance, chunks=4, checkpoint=mode, **options)
    return train(pipe, sizes=[16, 11]), dict(pipe.named_buffers())


def gradients(pipe, output):
    output.square().sum().backward()
    return output, [parameter.grad for parameter in pipe.parameters()]


def assert_said_once(said, words):
    assert [words in message for message in said()] == [True]


@pytest.mark.parametrize("mode", ["always", "except_last"])
def test_statistics_move_once(mode, said):
    def build():
        return blocks(2, nn.BatchNorm1d)

    record, statistics = trained(OURS, build, [3, 5], mode)
    their_record, moved_twice = trained(THEIRS, build, [3, 5], mode)
    assert_same(record, their_record)
    assert not torch.equal(statistics["partitions.0.1.running_mean"], moved_twice["partitions.0.1.running_mean"])
    assert_said_once(said, "Running statistics")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_statistics_are_those_of_a_run_without_recomputation(mode, deferred, wrapped, said):
    def statistics(lib, mode, wrap):
        torch.manual_seed(0)
        model = nn.Sequential(*(wrap(blocks(1, nn.BatchNorm1d)) for _ in range(2)))
        pipe = pipe_of(lib, model, [1, 1], chunks=4, checkpoint=mode, deferred_batch_norm=deferred)
        pipe(rows(11, "cpu")).sum().backward()
        return dict(pipe.named_buffers())

    ours = statistics(OURS, mode, OURS.checkpoint_wrapper if wrapped else lambda block: block)
    assert_same(ours, statistics(THEIRS, "never", lambda block: block))
    assert bool(said()) == (wrapped or (mode != "never" and not deferred))


def test_frozen_statistics_and_a_forward_alone_need_no_warning(no_warnings):
    pipe = pipe_of(OURS, blocks(1, nn.BatchNorm1d), [2, 2], chunks=2)
    pipe(rows(4, "cpu"))
    pipe[1].eval()
    pipe(rows(4, "cpu")).sum().backward()


@pytest.mark.parametrize("mode", ["always", "except_last"])
def test_autocast_reaches_every_partition(mode, said):
    def run(lib, wrap):
        torch.manual_seed(0)
        pipe = pipe_of(lib, nn.Sequential(wrap(blocks(1)), wrap(blocks(1))), [1, 1], chunks=4, checkpoint=mode)
        with torch.autocast("cpu", torch.bfloat16):
            output = pipe(rows(8, "cpu"))
        return gradients(pipe, output)

    assert run(THEIRS, lambda block: block)[0].dtype == torch.float32
    assert_same(run(OURS, lambda block: block), run(THEIRS, lambda block: Autocast(block, "cpu")))
    assert_said_once(said, "autocast")


def test_autocast_for_another_kind_of_device_needs_no_warning(no_warnings):
    torch.set_autocast_enabled("cuda", True)
    try:
        pipe_of(OURS, blocks(1), [2, 2])(rows(2, "cpu"))
    finally:
        torch.set_autocast_enabled("cuda", False)


def complex_between():
    return Apply(lambda x, layer: torch.fft.fft(layer(x)), nn.Linear(6, 6)), Apply(
        lambda z, layer: layer(z.real), nn.Linear(6, 6)
    )


def mask_before_activation():
    return Apply(lambda x, layer: (torch.ones_like(x), layer(x)), nn.Linear(6, 6)), Apply(
        lambda pair, layer: layer(pair[0] * pair[1]), nn.Linear(6, 6)
    )


@pytest.mark.parametrize(("build", "words"), [(complex_between, "complex"), (mask_before_activation, "own gradient")])
def test_gradients_are_those_of_the_plain_module(build, words, said):
    def run(wrap):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(*build()))
        return gradients(model, model(rows(4, "cpu")))

    plain = run(lambda model: model)
    assert_same(run(lambda model: pipe_of(OURS, model, [1, 1], checkpoint="always")), plain)
    assert_said_once(said, words)
    theirs = run(lambda model: pipe_of(THEIRS, model, [1, 1], checkpoint="always"))
    with pytest.raises(AssertionError):
        assert_same(theirs, plain, tolerance=1e-3)
