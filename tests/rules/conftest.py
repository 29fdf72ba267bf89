import contextlib

import pytest

from tests.support.legacy_programs import Bench


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with contextlib.closing(Bench(tmp_path_factory.mktemp)) as bench:
        yield bench
