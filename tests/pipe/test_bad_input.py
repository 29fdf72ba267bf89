"""Bad input raises fairscale's type of exception, with a message that names the cause."""

import pytest
import torch
from fairscale.nn.pipe.skip import skippable, stash
from torch import nn

from tests.pipe.models import Apply, blocks, pipe_of, rows, translator
from tests.support.libraries import Library

OURS = Library("fs_compat")


def small(lib, **options):
    return pipe_of(lib, blocks(1), [2, 2], **options)


def in_place_at_a_boundary(lib):
    pipe = pipe_of(lib, nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True)), [1, 1], checkpoint="always")
    pipe(rows(2, "cpu")).sum().backward()


def by_time(lib, partitions, model):
    lib.module("nn.pipe.balance").balance_by_time(partitions, model, rows(2, "cpu"), timeout=0, device="cpu")


def with_gradients():
    model = blocks(1)
    model(rows(2, "cpu")).sum().backward()
    return model


MISTAKES = {
    "needs `balance`": lambda lib: pipe_of(lib, blocks(1), None, ["cpu"]),
    "adds up to 3, but the module has 4 layers": lambda lib: pipe_of(lib, blocks(1), [1, 2]),
    "a partition without layers": lambda lib: pipe_of(lib, blocks(1), [4, 0]),
    "needs 2 devices, but there are 1": lambda lib: small(lib, devices=["cpu"]),
    "`chunks` must be at least 1, not 0": lambda lib: small(lib, chunks=0),
    "not 'sometimes'": lambda lib: small(lib, checkpoint="sometimes"),
    "nn.Sequential into partitions, not Linear": lambda lib: pipe_of(lib, nn.Linear(1, 1), [1]),
    "Layers 0 and 1 are the same Tanh": lambda lib: pipe_of(lib, nn.Sequential(*[nn.Tanh()] * 2), [1, 1]),
    "0.table.weight and 5.table.weight are one parameter": lambda lib: pipe_of(
        lib, translator(tied=True), [3, 3], ["cpu:0", "cpu:1"]
    ),
    "tuple of tensors, not list": lambda lib: small(lib)([rows(2, "cpu")]),
    "item 1 is NoneType": lambda lib: small(lib)((rows(2, "cpu"), None)),
    "output of Apply, where a partition ends": lambda lib: pipe_of(lib, nn.Sequential(Apply(len)), [1])(rows(2, "cpu")),
    "starts with ReLU changed its input in place": in_place_at_a_boundary,
    "adds up to 1": lambda lib: lib.module("nn.pipe.pipe").split_module(blocks(1), [1], ["cpu"]),
    "4 layers into 5 partitions": lambda lib: by_time(lib, 5, blocks(1)),
    "4 layers into 0 partitions": lambda lib: by_time(lib, 0, blocks(1)),
    "without gradients": lambda lib: by_time(lib, 2, with_gradients()),
    "cannot measure on cpu": lambda lib: lib.module("nn.pipe.balance").balance_by_size(
        2, blocks(1), rows(2, "cpu"), device="cpu"
    ),
}
MOVES = [
    lambda pipe: pipe.cuda(),
    lambda pipe: pipe.cpu(),
    lambda pipe: pipe.to("cpu"),
    lambda pipe: pipe.to(0),
    lambda pipe: pipe.to(torch.device("cpu"), torch.half),
    lambda pipe: pipe.to(device="cpu"),
    lambda pipe: pipe.to(torch.ones(1)),
]


def assert_raises_like_fairscale(mistake, words):
    with pytest.raises(Exception, match=words) as ours:
        mistake(OURS)
    with pytest.raises(Exception, match=r"\w") as theirs:
        mistake(Library("fairscale"))
    assert ours.typename == theirs.typename


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake(words):
    assert_raises_like_fairscale(MISTAKES[words], words)


@pytest.mark.parametrize("move", MOVES)
def test_moving(move):
    assert_raises_like_fairscale(lambda lib: move(small(lib)), "cannot be moved")


def test_a_balance_with_fractions():
    with pytest.raises(ValueError, match="whole layers"):
        pipe_of(OURS, blocks(1), [1.5, 2.5])


def test_inputs_of_which_fairscale_dropped_rows():
    batch = rows(8, "cpu"), rows(1, "cpu")
    theirs, ours = (pipe_of(lib, nn.Sequential(nn.Identity()), [1], chunks=4) for lib in [Library("fairscale"), OURS])
    assert len(theirs(batch)[0]) == 2
    with pytest.raises(ValueError, match=r"sizes \[8, 1\]"):
        ours(batch)


def test_a_skippable_layer():
    @skippable(stash=["skip"])
    class Stash(nn.Module):
        def forward(self, x):
            yield stash("skip", x)
            return x

    with pytest.raises(NotImplementedError, match=r"Layer 1\.0 \(Stash\) is @skippable"):
        pipe_of(OURS, nn.Sequential(nn.Tanh(), nn.Sequential(Stash())), [1, 1])


def test_an_error_in_a_layer_leaves_no_flag_raised():
    pipe = small(OURS, checkpoint="always")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        pipe(torch.ones(2, 5))
    assert not OURS.module("nn.pipe").is_checkpointing()
