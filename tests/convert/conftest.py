import copy

import pytest

from codemods.cli import main
from tests.convert.saving import contents, trained


@pytest.fixture(scope="session")
def _three_ranks():
    return trained(3)


@pytest.fixture
def saved(_three_ranks):
    """What three ranks of real fairscale would pass to `torch.save`."""
    return copy.deepcopy(_three_ranks[0])


@pytest.fixture
def full(_three_ranks):
    return copy.deepcopy(_three_ranks[1])


@pytest.fixture
def command(capsys):
    """Run `fs-migrate convert`, and return its exit status and all that it printed."""

    def run(*arguments):
        status = main(["convert", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def refused(command, tmp_path):
    def run(*arguments):
        before = contents(tmp_path)
        status, text = command(*arguments, *([] if "-o" in arguments else ["-o", tmp_path / "out.pt"]))
        assert (status, text.count("\n")) == (2, 1) and "could not be converted" not in text, text
        assert contents(tmp_path) == before
        return text

    return run
