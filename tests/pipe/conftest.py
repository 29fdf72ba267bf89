import gc
import warnings

import pytest
import torch

from fs_compat import _messages


@pytest.fixture(autouse=True, scope="module")
def _no_pipes_left():
    """One of fairscale's would hang any later fork that collected it."""
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def _one_thread():
    """Each of fairscale's workers would start a pool of threads, for tensors that are far too small."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def said(monkeypatch):
    """A function that gives the warnings of fs_compat since the test began."""
    monkeypatch.setattr(_messages, "_already_said", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(one.message) for one in caught if one.category is _messages.CompatibilityWarning]


@pytest.fixture
def no_warnings(said):
    yield
    assert said() == []
