"""What fairscale refuses or gets wrong trains like the model without FSDP on GPUs too, with offload or without."""

import functools

import pytest
import torch

from fs_compat.nn import FullyShardedDataParallel
from tests.gpu.harness import checked, run_each, values_of
from tests.runtime.test_right_where_fairscale_is_not import suite
from tests.support.equality import TOLERANCE, assert_same
from tests.support.libraries import Library

# The engine, the number of ranks, and whether to offload. Each case also runs unflattened, and so on fully_shard.
RUNS = [("fsdp1", 1, False), ("fsdp1", 1, True), ("fsdp1", 2, False), ("fsdp1", 2, True)]


class OffloadedFSDP(FullyShardedDataParallel):
    def __init__(self, *args, **options):
        super().__init__(*args, move_params_to_cpu=True, **options)


class Offloading(Library):
    FSDP = OffloadedFSDP


def names_for(world_size, offload):
    left_out = ["under_torch_compile"]  # The simulator cannot.
    if offload:  # As on fairscale, that step changes shards which the forward may still be reading.
        left_out.append("forward_between_backward_and_step")
    fitting = [name for name, case in suite.cases.items() if world_size in case.marks.get("ranks", [world_size])]
    return [name for name in fitting if name not in left_out]


def run_case(lib, name, offload):
    return suite.cases[name](Offloading(lib.name) if offload else lib)


@functools.cache
def outcomes(engine, world_size, offload):
    names = names_for(world_size, offload)
    jobs = [functools.partial(run_case, name=name, offload=offload) for name in names]
    return dict(zip(names, run_each(jobs, engine, world_size), strict=True))


@pytest.mark.parametrize(
    ("name", "engine", "world_size", "offload"), [(name, *run) for run in RUNS for name in names_for(*run[1:])]
)
def test_same_as_without_fsdp(name, engine, world_size, offload):
    marks = suite.cases[name].marks
    for outcome in checked(outcomes(engine, world_size, offload)[name]):
        assert not outcome.races
        # Offloaded weights are saved on the CPU, and those of the model without FSDP are not.
        *sharded, plain = values_of(outcome.value) if offload else outcome.value
        assert_same(sharded, [plain] * len(sharded), TOLERANCE[marks.get("dtype", torch.float32)])
        assert offload or marks.get("warns", "") in "".join(outcome.warnings)
