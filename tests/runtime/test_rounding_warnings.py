"""Where fairscale rounded more than fs_compat does, there is a warning."""

import pytest
import torch

from tests.helpers.scenarios import Scenarios
from tests.runtime.models import Apply, batch, block

scenario = Scenarios()


def gradient_dtype(lib, **options):
    model = lib.FSDP(block(), mixed_precision=True, **options)
    model(batch(0)).sum().backward()
    return next(model.parameters()).grad.dtype


scenario["half"] = gradient_dtype
scenario["widened"] = lambda lib: gradient_dtype(lib, fp32_reduce_scatter=True)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", ["half", "widened"])
def test_gradients_warn_exactly_where_fairscales_had_another_dtype(name, world_size):
    differs = scenario.ours(name, world_size) != scenario.theirs(name, world_size)
    assert differs == ((name, world_size) == ("half", 1))
    assert ["widens them" in warning for warning in scenario.warned(name, world_size)] == [True] * differs


@scenario.without_oracle
def bfloat16_under_autocast(lib):
    model = lib.FSDP(Apply(lambda module, x: x), mixed_precision=True, compute_dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        return model(torch.tensor(2.0**20)).item()  # Too large for float16.


def test_inputs_are_cast_to_the_compute_dtype_with_a_warning():
    assert scenario.ours("bfloat16_under_autocast") == [2.0**20]
    [warning] = scenario.warned("bfloat16_under_autocast")
    assert "rounded a mixed-precision model's inputs" in warning
