"""No rewrite of a generated program differs from fairscale. FS_COMPAT_SEEDS=0:500 tries more of them."""

import contextlib
import os

import pytest

from tests.generated.generator import generate
from tests.support.before_and_after import rewrite
from tests.support.legacy_programs import TARGETS, Bench, each

SEEDS = range(*map(int, os.environ.get("FS_COMPAT_SEEDS", "0:16").split(":")))


@pytest.fixture(scope="module")
def benches(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Bench(tmp_path_factory.mktemp, ranks))) for ranks in (2, 3)]


@each([generate(seed) for seed in SEEDS])
def test_same_before_and_after(benches, program, target):
    benches[program.name.endswith(("3", "6", "9"))].check(program, target)


@pytest.mark.parametrize("target", TARGETS)
def test_at_least_half_end_on_plain_torch(tmp_path, target):
    seeds = sorted({*SEEDS, *range(40)})
    results = [
        rewrite(generate(seed).write(tmp_path / str(seed)), tmp_path / f"{seed}-rewritten", target) for seed in seeds
    ]
    on_torch = sum(not result.libraries for result in results)
    print(f"{on_torch} of {len(seeds)} end on plain torch")
    assert 2 * on_torch >= len(seeds)


def test_a_seed_always_gives_the_same_program_and_others_differ():
    assert generate(1) == generate(1)
    assert len({generate(seed).main for seed in range(40)}) == 40
