"""The search for tensors that outlive a forward meets tensors that are not the forward's."""

import gc

import pytest
import torch

from fs_compat._torch.recomputation import is_activation_since


@pytest.mark.filterwarnings("ignore:Deallocating Tensor")
def test_a_tensor_that_torch_frees_during_the_search_is_passed_over():
    """A collective's thread does so, at any moment."""
    weight = torch.ones(1, requires_grad=True)
    weight.grad = gradient = torch.ones(1)
    address = id(gradient)
    del gradient
    [found] = [each for each in gc.get_objects() if id(each) == address]
    weight.grad = None
    assert not is_activation_since(found, 0)
