"""What a file or folder is, going by its name and its neighbours."""

import enum
import os
import re
from collections.abc import Collection

PROJECT_MARKERS = frozenset({".git", "pyproject.toml", "setup.py", "setup.cfg"})
JOURNAL_PREFIX, JOURNAL_SUFFIX = ".fs-migrate-", ".journal"
LEFTOVER = re.compile(r"\.fs-migrate-[0-9a-f]{12}(-\d+)?\.(journal|new|old)")

# Never a project's own code, and too ordinary to mention.
_TOOL_FOLDERS = frozenset(
    {".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
)
_ENVIRONMENTS = frozenset(
    {".venv", ".tox", ".nox", ".eggs", ".pixi", ".direnv", "site-packages", "dist-packages", "__pypackages__"}
    | {"node_modules"}
)
_PYTHON_SUFFIXES = (".py", ".pyi", ".pyw", ".ipynb")
_DEPENDENCIES = re.compile(
    r"(.*[-_.])?requirements?([-_.].*)?\.(txt|in)|requirements.*\.txt|pyproject\.toml|setup\.cfg"
    r"|(.*[-_.])?(environment|conda|env)([-_.].*)?\.ya?ml|(.*[-_.])?(reqs|deps|dependencies)([-_.].*)?\.(txt|in)"
)
_IN_REQUIREMENTS_FOLDER = re.compile(r"/(requirements[^/]*/([^/]+/){0,2}|reqs/|deps/)[^/]+\.(txt|in)$")
_MAX_JSON_BYTES = 1 << 20  # A larger file is data, not configuration.
_OTHER = re.compile(
    r".*\.(sh|bash|zsh|bat|ps1|sbatch|slurm|ya?ml|toml|cfg|ini|lock|mk|def|gin|jsonnet|dockerfile|Dockerfile)"
    r"|(Dockerfile|Containerfile|Makefile|Pipfile|Jenkinsfile|constraints).*"
)
_PYTHON_SHEBANG = re.compile(rb"(\xef\xbb\xbf)?#![^\r\n]*\b(python|pypy|uv run)")


class Role(enum.Enum):
    PYTHON = enum.auto()
    DEPENDENCIES = enum.auto()  # setup.py is PYTHON, and read for its dependencies as well.
    OTHER = enum.auto()  # Scripts and configuration, where fairscale is reported but never rewritten.
    DOCUMENT = enum.auto()  # Read only for lines that install fairscale.


def role_of(path: str, name: str, *, named: bool = False) -> Role | None:
    """The role of a regular file. Only `named` files are opened in spite of an unknown suffix."""
    if name.endswith(_PYTHON_SUFFIXES):
        return Role.PYTHON
    if _DEPENDENCIES.fullmatch(name) or _IN_REQUIREMENTS_FOLDER.search(path.replace(os.sep, "/")):
        return Role.DEPENDENCIES
    if _OTHER.fullmatch(name):
        return Role.OTHER
    if name.endswith((".md", ".rst")) and not name.upper().startswith(("CHANGE", "HISTORY", "NEWS")):
        return Role.DOCUMENT
    if "." in name and not named and not name.endswith(".json"):
        return None
    try:
        if name.endswith(".json"):
            return Role.OTHER if os.path.getsize(path) <= _MAX_JSON_BYTES else None
        with open(path, "rb", buffering=0) as file:
            start = file.read(200)
    except OSError:
        return None
    return Role.PYTHON if _PYTHON_SHEBANG.match(start) else Role.OTHER if start.startswith(b"#!") else None


def is_tool_folder(name: str) -> bool:
    return name in _TOOL_FOLDERS or name.endswith((".egg-info", ".dist-info"))


def foreign_folder(path: str, children: Collection[str], *, beside_project: bool) -> str | None:
    """What the folder is, if it holds no code of the project's own."""
    name = os.path.basename(path)
    if name in _ENVIRONMENTS or "pyvenv.cfg" in children or "conda-meta" in children:
        return "a virtual environment or installed packages"
    if "__init__.py" not in children:
        if name == "venv" and not any(child.endswith(".py") for child in children):
            return "a virtual environment or installed packages"
        built = any(child == "lib" or child.startswith(("lib.", "bdist.", "temp.")) for child in children)
        if name in ("build", "_build", "dist") and (built or beside_project):
            return "build output"
    return vendored_library(path)


def vendored_library(path: str) -> str | None:
    """A project's own `fairscale` subpackage, such as an integration, has neither `nn` nor `optim`."""
    name = os.path.basename(path)
    library = next(
        (library for library in ("fairscale", "fs_compat") if name.replace("-", "_").startswith(library)), ""
    )
    if not library:
        return None
    packages = [path] if name == library else []
    if os.path.isfile(os.path.join(path, "setup.py")):  # A whole checkout, with the library's own tests.
        packages.append(os.path.join(path, library))
    found = any(os.path.isdir(os.path.join(package, part)) for package in packages for part in ("nn", "optim"))
    return f"a vendored copy of {library}, whose local changes the migrated code will not have" if found else None
