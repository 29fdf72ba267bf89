"""Each set of options needs no more memory and modelled time than on fairscale, or than torch itself does."""

import pytest

from tests.gpu.costs import SCALARS, SETUPS, costs_by_hand, costs_of, target
from tests.gpu.harness import every_engine


@pytest.mark.parametrize("name", SETUPS)
@every_engine
@pytest.mark.parametrize("world_size", [1, 2])
def test_memory_and_time(name, engine, world_size):
    on_fairscale = costs_of(name, "fairscale", world_size)
    for cost, needed in costs_of(name, engine, world_size).items():
        if needed > target(cost, on_fairscale[cost]):
            floor = costs_by_hand(name, engine, world_size)[cost]
            assert needed <= floor + SCALARS, f"{cost}: {needed}, against fairscale's {on_fairscale[cost]}"
