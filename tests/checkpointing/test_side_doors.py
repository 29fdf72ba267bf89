"""A tensor that leaves through an argument had no gradient on fairscale, so getting one is announced."""

import types
import warnings

import pytest
import torch
from torch import nn

from tests.support.libraries import on_fs_compat


class Block(nn.Linear):
    def forward(self, x, extra, leave):
        output = super().forward(x)
        leave(extra, output.sum())
        return output


@pytest.mark.parametrize(
    ("extra", "leave", "warns"),
    [
        ([], list.append, True),
        (types.SimpleNamespace(), lambda extra, loss: setattr(extra, "loss", loss), True),
        ([], lambda extra, loss: extra.append(loss.detach()), False),
        ([torch.ones(2)], lambda extra, loss: None, False),
    ],
)
def test_only_a_new_tensor_with_a_graph_warns(extra, leave, warns):
    def job(lib):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lib.checkpoint_wrapper(Block(2, 2))(torch.ones(2), extra, leave)
        return ["one of the arguments" in str(warning.message) for warning in caught]

    assert on_fs_compat(job, 1) == [[True] * warns]
