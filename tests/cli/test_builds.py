"""A package still builds after its dependencies are edited, and requires what its code imports."""

import email
import json
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.files.helpers import read_tree

URL = "git+https://example.com/fs%2Dcompat.git@v1"
CODE = {"pkg/__init__.py": "from fairscale.nn import checkpoint_wrapper\n"}
SETUPTOOLS, HATCHLING = "setuptools.build_meta", "hatchling.build"
LISTED = 'dependencies = ["fairscale>=0.4"]\n'
LINES = "open('requirements.txt').read().splitlines()"


def pyproject(backend, rest):
    return f'[build-system]\nrequires = []\nbuild-backend = "{backend}"\n[project]\nname = "pkg"\nversion = "1"\n{rest}'


def setup_py(required, before=""):
    call = f"setup(name='pkg', version='1', packages=['pkg'], install_requires={required})\n"
    return f"from setuptools import setup\n{before}\n{call}"


def wheel_requires(root):
    """Build with the installed backend, as pip does without isolation."""
    backend = HATCHLING if b"hatchling" in read_tree(root).get("pyproject.toml", b"") else SETUPTOOLS
    command = [sys.executable, "-c", f"import {backend} as backend; backend.build_wheel('dist')"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(root.glob("dist/*.whl"))) as wheel:
        metadata = email.message_from_bytes(wheel.read("pkg-1.dist-info/METADATA"))
    return {required.name: required.url for required in map(Requirement, metadata.get_all("Requires-Dist"))}


@pytest.fixture
def migrate(run):
    def codes(requirement=URL):
        out = run("--target", "compat", "--requirement", requirement, "--output-format", "json", ".").out
        return {finding["code"] for finding in json.loads(out)["findings"]}

    return codes


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": pyproject(HATCHLING, LISTED)},
        {"pyproject.toml": pyproject(HATCHLING, '[project.optional-dependencies]\nbig = ["fairscale"]')},
        {"pyproject.toml": pyproject(HATCHLING, f"{LISTED}[tool.hatch.metadata]\nallow-ambiguous-features = true\n")},
        {"pyproject.toml": pyproject(HATCHLING, f"{LISTED}[tool.hatch.metadata]\nallow-direct-references = true\n")},
        {"pyproject.toml": pyproject(HATCHLING, LISTED), "hatch.toml": "[metadata]\nallow-direct-references = true\n"},
        {"pyproject.toml": pyproject(SETUPTOOLS, LISTED)},
        {"setup.py": setup_py("['fairscale; os_name != \"nt\"']")},
        {"setup.py": setup_py(LINES), "requirements.txt": "fairscale==0.4.13\n"},
        {
            "setup.py": "import setuptools\nsetuptools.setup()\n",
            "setup.cfg": "[metadata]\nname = pkg\nversion = 1\n[options]\ninstall_requires = fairscale\n",
        },
    ],
)
def test_the_wheel_builds_with_a_url_and_the_user_hears_of_pypi(project, migrate, files):
    root = project(CODE | files)
    assert migrate() == {"FS038"}
    assert wheel_requires(root) == {"torch": None, "fs-compat": URL}


@pytest.mark.parametrize("backend", [SETUPTOOLS, HATCHLING])
def test_the_wheel_builds_without_fairscale(project, migrate, backend):
    root = project({"pkg/__init__.py": "import torch\n", "pyproject.toml": pyproject(backend, LISTED)})
    assert migrate() == set()
    assert "tool.hatch" not in (root / "pyproject.toml").read_text()
    assert wheel_requires(root) == {"torch": None}


@pytest.mark.parametrize(
    ("files", "requirement"),
    [
        (
            {"pyproject.toml": pyproject(HATCHLING, f"{LISTED}[tool.hatch.metadata]\nallow-direct-references = false")},
            URL,
        ),
        ({"pyproject.toml": pyproject(HATCHLING, LISTED), "hatch.toml": "[metadata]\n"}, URL),
        ({"pyproject.toml": pyproject(HATCHLING, '[tool.hatch.metadata.hooks.x]\nfiles = ["requirements.txt"]')}, URL),
        ({"setup.py": setup_py("open('requirements.txt').read().split()")}, URL),
        ({"setup.py": setup_py("listed", f"listed = {LINES}\nlisted.remove('fairscale')")}, URL),
        ({"setup.py": setup_py(LINES)}, "./vendor/fs-compat"),
        ({"setup.py": setup_py("['fairscale']")}, "fs-compat @ ./vendor/fs-compat"),
    ],
)
def test_an_edit_that_would_break_the_build_is_left_to_a_person(project, migrate, files, requirement):
    if "requirements.txt" in str(files):
        files = {**files, "requirements.txt": "fairscale\n"}
    root = project(CODE | files)
    assert migrate(requirement) == {"FS030"}
    assert {name: (root / name).read_bytes() for name in files} == {name: text.encode() for name, text in files.items()}


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "fairscale\n"},
        {"pyproject.toml": pyproject(HATCHLING, '[dependency-groups]\ndev = ["fairscale"]\n')},
        {"pyproject.toml": pyproject(SETUPTOOLS, f'classifiers = ["Private :: Do Not Upload"]\n{LISTED}')},
    ],
)
def test_pypi_is_not_mentioned_where_the_entry_is_never_published(project, migrate, files):
    root = project(CODE | files)
    assert migrate() == set()
    assert all(URL in (root / name).read_text() for name in files)
