import pytest

from codemods.verify.environment import Environment
from codemods.verify.request import Request
from codemods.verify.verification import verify
from tests.verify.projects import migrate_by_hand


@pytest.fixture(scope="session")
def environment():
    """One interpreter for all tests, since importing torch costs more than a verification."""
    with Environment() as shared:
        yield shared


@pytest.fixture
def project(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def prove(environment, project):
    """Commit one set of files, replace them by another, and verify the working tree against the commit."""

    def run(original, rewritten, command=("train.py",), **options):
        migrate_by_hand(project, original, rewritten)
        return verify(Request(project, command, against="HEAD", **{"steps": 3, **options}), environment)

    return run
