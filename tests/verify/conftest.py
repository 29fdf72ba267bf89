import compileall
import contextlib
import os
from pathlib import Path

import pytest

import fs_compat
from codemods.cli import main
from codemods.cli import verify as command
from codemods.verify.environment import Environment
from codemods.verify.request import Request
from codemods.verify.verification import verify
from tests.verify.projects import migrate_by_hand

# These need environments of their own. Each file says how to make one.
_ON_REQUEST = {"test_old_torch.py": "VERIFY_OLD_PYTHON", "test_real_libraries.py": "VERIFY_LIBRARIES_PYTHON"}
collect_ignore = [file for file, variable in _ON_REQUEST.items() if not os.environ.get(variable)]


@pytest.fixture(scope="session")
def environment():
    """One interpreter for all tests, since importing torch costs more than a verification."""
    compileall.compile_dir(Path(fs_compat.__file__).parent, quiet=2)  # As pip would. Ranks write no bytecode.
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


@pytest.fixture
def started(environment):
    """The interpreters that `run` has at hand. A test file may put others in their place."""
    return [environment]


@pytest.fixture
def run(monkeypatch, started, capsys):
    """Call `main`, with interpreters that are running already. Gives the exit code, the output and the errors."""

    def find(python, outside, device, *_):
        (found,) = [each for each in started if (each.python, each.device) == (python, device)]
        return contextlib.nullcontext(found)

    def call(*arguments):
        return (main(["verify", *map(str, arguments)]), *capsys.readouterr())

    monkeypatch.setattr(command, "Environment", find)
    return call
