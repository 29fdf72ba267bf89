"""The training habits of tests/runtime give fairscale's results on GPUs too."""

import pytest

from tests.gpu.harness import Cases, assert_like_fairscale, assert_peak_near_fairscale
from tests.runtime.test_same_as_fairscale import OPTIONS
from tests.runtime.test_same_as_fairscale import case as suite
from tests.support.equality import TOLERANCE

LEFT_OUT = [
    *OPTIONS,  # test_options.py has these.
    # Recurrent layers need kernels that the simulator lacks.
    "checkpointed_recurrent_layers",
    "hooks_on_parameters_and_references_to_them",
]
cases = {1: Cases(), 2: Cases()}
for name, habit in suite.cases.items():
    for world_size in cases:
        if name not in LEFT_OUT and world_size in habit.marks.get("ranks", [world_size]):
            cases[world_size](habit)


@pytest.mark.parametrize(
    ("name", "engine", "world_size"),
    [(name, *row) for row in [("fsdp1", 1), ("fsdp1", 2), ("fsdp2", 2)] for name in cases[row[1]].jobs],
)
def test_same_as_fairscale(name, engine, world_size):
    """One rank needs no engine."""
    dtype = suite.cases[name].marks.get("dtype")
    ours, theirs = (cases[world_size].outcomes(name, library, world_size) for library in [engine, "fairscale"])
    assert_like_fairscale(ours, theirs, TOLERANCE[dtype] if dtype else 0.0)
    assert_peak_near_fairscale(ours, theirs)
