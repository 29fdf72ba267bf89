from typing import NamedTuple

import pytest

from codemods.cli import main
from tests.files.helpers import write_tree


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into a project, which is the working folder."""
    root = tmp_path / "project"
    (root / ".git").mkdir(parents=True)
    monkeypatch.chdir(root)
    for variable in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("codemods.files.dependencies.update.installed_from", lambda: None)
    return lambda files: write_tree(root, files)


@pytest.fixture
def run(capfdbinary):
    def fs_migrate(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Result(code, *(stream.decode(errors="surrogateescape") for stream in capfdbinary.readouterr()))

    return fs_migrate
