"""The older path of `fair_dev.testing.testing`."""

from fs_compat.fair_dev.testing.testing import DummyProcessGroup

__all__ = ["DummyProcessGroup"]
